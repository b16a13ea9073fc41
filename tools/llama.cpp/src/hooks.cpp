// Under LD_PRELOAD, these functions stand in for llama.cpp's own, and call them. They record the
// first sequence that the program generates. A recording that fails stops, and the program goes on.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <dlfcn.h>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>

#include "recording.h"

#define ORIGINAL(function) reinterpret_cast<decltype(&function)>(dlsym(RTLD_NEXT, #function))

namespace {

struct Context {
    Setup setup;
    // The program's own callback, and its data.
    ggml_backend_sched_eval_callback callback;
    void *data;
    bool callback_asked = false;
    bool is_recorded = false;  // in the current pass
    bool is_warming_up = false;
};

struct State {
    std::recursive_mutex mutex;
    std::map<const llama_model *, std::string> paths;
    std::map<const llama_context *, std::unique_ptr<Context>> contexts;
    // The first context to decode is the main model's, and any other a draft's.
    const llama_context *main = nullptr;
    llama_seq_id sequence = 0;
    std::optional<Recording> recording;
    // Whether the latest logits are those of the recorded sequence.
    bool is_current = false;
    bool has_ended = false;
};

// Never destroyed, since the program may free its contexts as it exits.
State &state = *new State;

void end(const std::string &note = "") {
    state.has_ended = true;
    if (state.recording) {
        if (!note.empty()) {
            state.recording->trace.append("notes", note);
        }
        state.recording->trace.save();
        state.recording->trace.mark_done();
    }
}

void fail(const std::string &reason) {
    state.has_ended = true;
    const std::string doubt = "The recording of llama.cpp stopped: " + reason + ".";
    std::fprintf(stderr, "difftest: %s\n", doubt.c_str());
    if (state.recording) {
        try {
            state.recording->trace.append("doubts", doubt);
            state.recording->trace.save();
        } catch (const std::exception &) {
            // The trace has no mark that it is done, which makes it inconclusive too.
        }
    }
}

template <typename Action> void guarded(Action action) {
    const std::lock_guard lock(state.mutex);
    try {
        if (!state.has_ended) {
            action();
        }
    } catch (const std::exception &error) {
        fail(error.what());
    }
}

bool observe(ggml_tensor *node, bool is_asking, void *data) {
    Context &context = *static_cast<Context *>(data);
    if (is_asking) {
        bool is_wanted = false;
        guarded([&] { is_wanted = context.is_recorded && state.recording->wants(node); });
        context.callback_asked = context.callback && context.callback(node, true, context.data);
        return is_wanted || context.callback_asked;
    }
    if (context.is_recorded) {
        guarded([&] { state.recording->take(node); });
    }
    return !context.callback_asked || context.callback(node, false, context.data);
}

std::set<llama_seq_id> sequences(const llama_batch &batch) {
    std::set<llama_seq_id> found;
    for (int32_t i = 0; i < batch.n_tokens; i++) {
        found.insert(batch.seq_id ? batch.seq_id[i][0] : 0);
    }
    return found;
}

// Nothing unless the batch is of consecutive tokens of one sequence.
std::optional<Pass> pass_of(llama_context *context, const llama_batch &batch) {
    const std::set<llama_seq_id> ids = sequences(batch);
    const llama_memory_t memory = llama_get_memory(context);
    if (ids.size() != 1 || !batch.token || !memory) {
        return std::nullopt;
    }
    Pass pass;
    pass.first = batch.pos ? batch.pos[0] : llama_memory_seq_pos_max(memory, *ids.begin()) + 1;
    for (int32_t i = 0; i < batch.n_tokens; i++) {
        if (batch.pos && batch.pos[i] != pass.first + i) {
            return std::nullopt;
        }
        pass.tokens.push_back(batch.token[i]);
        pass.outputs.push_back(batch.logits ? batch.logits[i] != 0 : i + 1 == batch.n_tokens);
    }
    return pass;
}

// Says whether the batch is to be recorded.
bool begin(llama_context *key, const Context &context, const llama_batch &batch) {
    std::optional<Recording> &recording = state.recording;
    const std::optional<Pass> pass = pass_of(key, batch);
    const bool is_ours = sequences(batch).count(state.sequence);
    if (recording && pass && is_ours && recording->follows(*pass)) {
        recording->begin(*pass);
        return true;
    }
    if (recording && recording->is_generating()) {
        if (is_ours) {
            end("The recording ended where the program left its first sequence, or batched it "
                "with another.");
        }
        return false;
    }
    // What came before was a warm-up, or a probe of the cache.
    if (recording) {
        recording->trace.discard();
    }
    recording.emplace(context.setup);
    if (llama_model_has_encoder(context.setup.model)) {
        throw std::runtime_error("only decoder-only models can be recorded");
    }
    if (!pass) {
        throw std::runtime_error("the first batch must hold the tokens of one prompt, and no image");
    }
    if (pass->first != 0) {
        throw std::runtime_error("the prompt's beginning came from a cache: run without one");
    }
    state.sequence = *sequences(batch).begin();
    recording->begin(*pass);
    return true;
}

// The names of a sampler's stages, without those that are switched off.
std::vector<std::string> stages(llama_sampler *sampler) {
    const std::string name = llama_sampler_name(sampler);
    if (name != "chain") {
        return name.rfind('?', 0) == 0 ? std::vector<std::string>{} : std::vector{name};
    }
    std::vector<std::string> names;
    for (int i = 0; i < llama_sampler_chain_n(sampler); i++) {
        const std::vector<std::string> more = stages(llama_sampler_chain_get(sampler, i));
        names.insert(names.end(), more.begin(), more.end());
    }
    return names;
}

// Whether the sampler had to choose the largest logit: no stage reorders the candidates, and
// either the last takes the best or only one was left, as at a temperature of 0.
bool is_greedy(llama_sampler *sampler, const llama_token_data_array *candidates) {
    static const std::set<std::string> keep_order = {"top-k", "top-p",    "min-p", "temp",
                                                     "dist",  "temp-ext", "greedy"};
    const std::vector<std::string> names = stages(sampler);
    const auto keeps_order = [](const std::string &name) { return keep_order.count(name); };
    if (names.empty() || !std::all_of(names.begin(), names.end(), keeps_order)) {
        return false;
    }
    const auto is_left = [](const llama_token_data &token) { return token.logit > -INFINITY; };
    return names.back() == "greedy" ||
           (candidates &&
            std::count_if(candidates->data, candidates->data + candidates->size, is_left) == 1);
}

// Samplers call each other, and only the outermost call makes the choice.
thread_local int sampler_depth = 0;

struct InSampler {
    InSampler() { sampler_depth++; }
    ~InSampler() { sampler_depth--; }
};

void choose(llama_token token, llama_sampler *sampler, const llama_token_data_array *candidates) {
    guarded([&] {
        if (sampler_depth == 1 && state.is_current) {
            state.recording->choose(token, is_greedy(sampler, candidates));
        }
    });
}

__attribute__((destructor)) void at_exit() {
    guarded([] { end(); });
}

}  // namespace

llama_model *llama_model_load_from_file(const char *path, llama_model_params params) {
    llama_model *model = ORIGINAL(llama_model_load_from_file)(path, params);
    guarded([&] { state.paths[model] = std::filesystem::absolute(path); });
    return model;
}

llama_context *llama_init_from_model(llama_model *model, llama_context_params params) {
    const std::lock_guard lock(state.mutex);
    const Setup setup = {model, state.paths[model], params.type_k, params.type_v};
    auto context = std::make_unique<Context>(Context{setup, params.cb_eval, params.cb_eval_user_data});
    params.cb_eval = observe;
    params.cb_eval_user_data = context.get();
    llama_context *made = ORIGINAL(llama_init_from_model)(model, params);
    if (made) {
        state.contexts[made] = std::move(context);
    }
    return made;
}

void llama_free(llama_context *context) {
    ORIGINAL(llama_free)(context);
    const std::lock_guard lock(state.mutex);
    state.contexts.erase(context);
    if (context && context == state.main) {
        state.main = nullptr;
        if (state.recording && state.recording->is_generating()) {
            guarded([] { end(); });
        }
    }
}

void llama_set_warmup(llama_context *context, bool is_warming_up) {
    ORIGINAL(llama_set_warmup)(context, is_warming_up);
    guarded([&] {
        if (state.contexts.count(context)) {
            state.contexts[context]->is_warming_up = is_warming_up;
        }
    });
}

int32_t llama_decode(llama_context *key, llama_batch batch) {
    Context *context = nullptr;
    guarded([&] {
        state.is_current = false;
        if (!state.contexts.count(key) || batch.n_tokens < 1 || (state.main && state.main != key)) {
            return;
        }
        state.main = key;
        context = state.contexts[key].get();
        context->is_recorded = !context->is_warming_up && begin(key, *context, batch);
    });
    const int32_t status = ORIGINAL(llama_decode)(key, batch);
    if (context && context->is_recorded) {
        context->is_recorded = false;
        guarded([&] {
            // The program may try again with a smaller batch.
            if (status == 1) {
                return;
            }
            if (status != 0) {
                throw std::runtime_error("llama_decode returned " + std::to_string(status));
            }
            state.recording->end();
            state.is_current = true;
            if (state.recording->is_cut()) {
                end();
            }
        });
    }
    return status;
}

void llama_sampler_apply(llama_sampler *sampler, llama_token_data_array *candidates) {
    const InSampler inside;
    ORIGINAL(llama_sampler_apply)(sampler, candidates);
    if (candidates->selected >= 0 && static_cast<size_t>(candidates->selected) < candidates->size) {
        choose(candidates->data[candidates->selected].id, sampler, candidates);
    }
}

llama_token llama_sampler_sample(llama_sampler *sampler, llama_context *context, int32_t index) {
    const InSampler inside;
    const llama_token token = ORIGINAL(llama_sampler_sample)(sampler, context, index);
    choose(token, sampler, nullptr);
    return token;
}
