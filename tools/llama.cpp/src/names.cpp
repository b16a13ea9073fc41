// Most nodes are known by the weight that they apply. Those names are fixed by the GGUF format,
// whereas llama.cpp gives one name to several nodes, and changes its names between releases.
#include "names.h"

#include <cstdio>
#include <map>

namespace {

using Modules = std::map<std::string, std::string>;

const Modules COMMON = {
    {"attn_norm", "input_layernorm"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"attn_output", "self_attn.o_proj"},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
};

const Modules GEMMA = {
    {"post_attention_norm", "post_attention_layernorm"},
    {"ffn_norm", "pre_feedforward_layernorm"},
    {"post_ffw_norm", "post_feedforward_layernorm"},
};

struct Architecture {
    // Where it differs from COMMON.
    Modules modules;
    bool interleaves_q_and_k = false;
};

const std::map<std::string, Architecture> ARCHITECTURES = {
    {"llama", {{}, true}},
    {"qwen2", {}},
    {"qwen3", {}},
    {"gemma2", {GEMMA}},
    {"gemma3", {GEMMA}},
    {"phi3", {{{"attn_qkv", "self_attn.qkv_proj"}, {"ffn_up", "mlp.gate_up_proj"}}}},
};

std::string module_of(const Architecture &architecture, const std::string &weight) {
    for (const Modules *modules : {&architecture.modules, &COMMON}) {
        if (auto found = modules->find(weight); found != modules->end()) {
            return found->second;
        }
    }
    return "";
}

std::string block(int index) { return "model.layers." + std::to_string(index); }

std::vector<Checkpoint> in_block(const ggml_tensor *node, const Architecture &architecture) {
    int index = 0;
    if (std::sscanf(node->name, "ffn_inp-%d", &index) == 1 ||
        std::sscanf(node->name, "sa_out-%d", &index) == 1) {
        const std::string norm = block(index) + "." + module_of(architecture, "ffn_norm");
        return node->op == GGML_OP_ADD ? std::vector<Checkpoint>{{norm + ".input", node}}
                                       : std::vector<Checkpoint>{};
    }

    const bool is_product = node->op == GGML_OP_MUL_MAT;
    if (!is_product && node->op != GGML_OP_MUL && node->op != GGML_OP_ADD) {
        return {};
    }
    char part[GGML_MAX_NAME];
    const std::string name = weight_name(node->src[is_product ? 0 : 1]);
    if (std::sscanf(name.c_str(), "blk.%d.%63[^.]", &index, part) != 2) {
        return {};
    }
    const std::string weight = part, module = module_of(architecture, weight);
    if (module.empty()) {
        return {};
    }
    const std::string path = block(index) + "." + module;
    const bool has_heads = weight == "attn_q_norm" || weight == "attn_k_norm";
    const bool is_rotated = has_heads || weight == "attn_q" || weight == "attn_k";
    std::vector<Checkpoint> found = {
        {path, node, has_heads, is_rotated && architecture.interleaves_q_and_k}};
    // A product is never computed in place, so its input is still there.
    if (is_product && (weight == "attn_output" || weight == "ffn_down")) {
        found.push_back({path + ".input", node->src[1]});
    }
    return found;
}

}  // namespace

bool knows_modules(const std::string &architecture) { return ARCHITECTURES.count(architecture); }

std::string weight_name(const ggml_tensor *tensor) {
    if (!tensor || tensor->op != GGML_OP_NONE) {
        return "";
    }
    // A copy on another device is called DEVICE#NAME#NUMBER.
    const std::string name = tensor->name;
    const size_t first = name.find('#'), last = name.rfind('#');
    return first == last ? name : name.substr(first + 1, last - first - 1);
}

std::vector<Checkpoint> checkpoints(const ggml_tensor *node, const std::string &architecture,
                                    Detail detail) {
    const std::string name = node->name;
    if (name == "result_output") {
        return {{"lm_head", node}};
    }
    if (detail == Detail::logits) {
        return {};
    }
    if (name == "result_norm") {
        return {{"model.norm", node}};
    }
    // Views of a node have its name and a suffix.
    if (int index = 0; std::sscanf(node->name, "l_out-%d", &index) == 1) {
        return name == "l_out-" + std::to_string(index)
                   ? std::vector<Checkpoint>{{block(index), node}}
                   : std::vector<Checkpoint>{};
    }
    if (detail == Detail::blocks) {
        return {};
    }
    // Gemma's embedding module scales its result.
    if (name == "inp_scaled" ||
        (node->op == GGML_OP_GET_ROWS && weight_name(node->src[0]) == "token_embd.weight")) {
        return {{"model.embed_tokens", node}};
    }
    return in_block(node, ARCHITECTURES.at(architecture));
}
