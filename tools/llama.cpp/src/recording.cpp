#include "recording.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include <ggml-backend.h>

namespace {

// As for difftest's --capture-tokens and --capture-mib, which set the variables.
constexpr int64_t DEFAULT_TOKENS = 1024;
constexpr int64_t DEFAULT_MEBIBYTES = 2048;

std::string variable(const char *name, const char *otherwise = "") {
    const char *value = std::getenv(name);
    return value && *value ? value : otherwise;
}

int64_t limit(const char *name, int64_t otherwise) {
    const std::string text = variable(name);
    if (text.empty()) {
        return otherwise;
    }
    char *end = nullptr;
    const int64_t value = std::strtoll(text.c_str(), &end, 10);
    if (*end || value < 1) {
        throw std::runtime_error(name + (" is " + text) + ": write a whole number above 0");
    }
    return std::min<int64_t>(value, INT32_MAX);
}

// A key of the GGUF, or nothing.
std::string key(const llama_model *model, const std::string &name) {
    char value[1024];
    return llama_model_meta_val_str(model, name.c_str(), value, sizeof value) < 0 ? "" : value;
}

// The hub id of what was converted. `general.base_model` will not do: it names the model that
// this one was tuned from, whose weights differ.
std::string source(const llama_model *model) {
    const std::string hub = "huggingface.co/";
    for (const char *name : {"general.source.repo_url", "general.source.url"}) {
        const std::string url = key(model, name);
        if (const size_t at = url.find("://" + hub); at != std::string::npos) {
            return url.substr(at + 3 + hub.size());
        }
    }
    return key(model, "general.source.huggingface.repository");
}

// Puts each head's even channels first and its odd ones last, as transformers has them.
void deinterleave(std::vector<float> &values, int64_t head_width) {
    const std::vector<float> given = values;
    for (size_t i = 0; i < given.size(); i++) {
        const size_t channel = i % head_width;
        values[i - channel + channel / 2 + channel % 2 * (head_width / 2)] = given[i];
    }
}

// A control vector is the one stored tensor that is added to a block's output.
bool adds_control_vector(const ggml_tensor *node) {
    if (node->op != GGML_OP_ADD || std::string(node->name).rfind("l_out-", 0) != 0) {
        return false;
    }
    const ggml_tensor *term = node->src[1];
    return term->op == GGML_OP_NONE && term->buffer &&
           ggml_backend_buffer_get_usage(term->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

int64_t size_of(const std::vector<Piece> &pieces) {
    int64_t bytes = 0;
    for (const Piece &piece : pieces) {
        bytes += piece.values.size() * sizeof(float);
    }
    return bytes;
}

}  // namespace

Recording::Recording(const Setup &setup)
    : trace(variable("DIFFTEST_TRACE_DIR", "difftest-trace")),
      architecture_(key(setup.model, "general.architecture")),
      head_width_(std::atoll(key(setup.model, architecture_ + ".attention.key_length").c_str())),
      detail_(knows_modules(architecture_) ? Detail::modules : Detail::blocks),
      formats_(setup.keys, setup.values),
      file_(setup.path),
      source_(source(setup.model)),
      limit_(limit("DIFFTEST_CAPTURE_TOKENS", DEFAULT_TOKENS)),
      bytes_left_(limit("DIFFTEST_CAPTURE_MIB", DEFAULT_MEBIBYTES) << 20) {
    if (head_width_ < 1) {
        head_width_ = llama_model_n_embd(setup.model) / std::max(llama_model_n_head(setup.model), 1);
    }
    trace.set("engine", std::string("llama.cpp, ggml ") + ggml_version() + " (" + ggml_commit() + ")");
    trace.set("run_id", variable("DIFFTEST_RUN_ID"));
    if (variable("DIFFTEST_KEEP_COMPILED", "0") != "0") {
        detail_ = Detail::logits;
        return;
    }
    trace.append("notes", "llama.cpp fuses no kernels across a recorded value, so a bug in a fused "
                          "kernel may not show. --keep-compiled records the logits alone.");
    if (detail_ == Detail::blocks) {
        trace.append("notes", "The recorder does not know the modules of the architecture " +
                                  architecture_ + ", so it recorded only blocks and logits.");
    }
}

void Recording::begin(Pass pass) {
    is_generating_ |= has_logits_;
    pass_ = std::move(pass);
    from_ = to_ = 0;
    pieces_.clear();
}

bool Recording::wants(const ggml_tensor *node) {
    const std::string weight = weight_name(node->src[0]);
    if (node->op == GGML_OP_GET_ROWS && weight == "token_embd.weight") {
        from_ = to_;
        to_ += node->ne[1];
    }
    if (adds_control_vector(node) || weight.find(".lora_") != std::string::npos) {
        throw std::runtime_error("an adapter or a control vector changes the model: run without it");
    }
    formats_.notice(node);
    return pass_.first + from_ < limit_ && !checkpoints(node, architecture_, detail_).empty();
}

void Recording::take(const ggml_tensor *node) {
    for (const Checkpoint &checkpoint : checkpoints(node, architecture_, detail_)) {
        keep(checkpoint);
    }
    keep_within_bytes();
}

// After the last block's attention, llama.cpp keeps only the rows whose logits are wanted.
std::vector<int64_t> Recording::positions(const Checkpoint &checkpoint, int64_t rows) const {
    std::vector<int64_t> found;
    for (int64_t i = from_; i < std::min<int64_t>(to_, pass_.tokens.size()); i++) {
        if (rows == to_ - from_ || pass_.outputs[i]) {
            found.push_back(pass_.first + i);
        }
    }
    if (static_cast<int64_t>(found.size()) != rows) {
        throw std::runtime_error(checkpoint.name + " has " + std::to_string(rows) +
                                 " rows, which is not one for each token or each output");
    }
    return found;
}

void Recording::keep(const Checkpoint &checkpoint) {
    const ggml_tensor *tensor = checkpoint.tensor;
    if (ggml_is_empty(tensor)) {
        return;
    }
    if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor)) {
        throw std::runtime_error(checkpoint.name + " is not a contiguous tensor of f32");
    }
    const int64_t width = tensor->ne[0] * (checkpoint.has_heads ? tensor->ne[1] : 1);
    const std::vector<int64_t> rows = positions(checkpoint, ggml_nelements(tensor) / width);
    const auto is_replaced = [&](const Piece &piece) {
        return piece.name == checkpoint.name && piece.first >= pass_.first + from_;
    };
    pieces_.erase(std::remove_if(pieces_.begin(), pieces_.end(), is_replaced), pieces_.end());

    const size_t kept = std::lower_bound(rows.begin(), rows.end(), limit_) - rows.begin();
    for (size_t start = 0, end = 1; start < kept; end++) {
        if (end < kept && rows[end] == rows[end - 1] + 1) {
            continue;
        }
        std::vector<float> values((end - start) * width);
        ggml_backend_tensor_get(tensor, values.data(), start * width * sizeof(float),
                                values.size() * sizeof(float));
        if (checkpoint.is_interleaved) {
            if (width % head_width_ || head_width_ % 2) {
                throw std::runtime_error(checkpoint.name + " does not divide into heads");
            }
            deinterleave(values, head_width_);
        }
        pieces_.push_back({checkpoint.name, rows[start], width, std::move(values)});
        start = end;
    }
}

// Drops the pass's last positions from every checkpoint. Attention is causal, so the rest stand.
void Recording::keep_within_bytes() {
    while (size_of(pieces_) > bytes_left_) {
        limit_ = std::min(limit_, pass_.first + to_) - 1;
        for (Piece &piece : pieces_) {
            const int64_t rows = std::clamp<int64_t>(limit_ - piece.first, 0, piece.rows());
            piece.values.resize(rows * piece.width);
        }
    }
    const auto is_empty = [](const Piece &piece) { return piece.values.empty(); };
    pieces_.erase(std::remove_if(pieces_.begin(), pieces_.end(), is_empty), pieces_.end());
}

void Recording::end() {
    std::vector<llama_token> &tokens = pass_.tokens;
    if (to_ != static_cast<int64_t>(tokens.size())) {
        throw std::runtime_error("the graph did not look up each token's embedding once");
    }
    is_cut_ = pass_.first + to_ > limit_;
    tokens.resize(std::min(to_, limit_ - pass_.first));
    if (!tokens.empty()) {
        trace.write(pieces_, tokens, pass_.first);
        chosen_.resize(chosen_.size() + tokens.size(), -1);
    }
    bytes_left_ -= size_of(pieces_);
    pieces_.clear();
    has_logits_ = !is_cut_ && pass_.outputs.back();
    if (is_generating_) {
        trace.write_chosen(chosen_);
    }
    if (is_cut_) {
        trace.append("notes", "The recording stopped at its limit, after " +
                                  std::to_string(length()) + " tokens. --capture-tokens and "
                                  "--capture-mib raise it.");
    }
    formats_.declare(trace);
    // Against its source, a wrong conversion shows too. But only the file has quantised weights.
    trace.set("model", source_.empty() || formats_.is_quantised() ? file_ : source_);
    trace.save();
}

void Recording::choose(llama_token token, bool is_greedy) {
    if (!has_logits_) {
        return;
    }
    is_generating_ = true;
    is_greedy_ &= is_greedy;
    chosen_.back() = token;
    trace.write_chosen(chosen_);
    trace.set("decoding", is_greedy_ ? "greedy" : "sampled");
    trace.save();
}
