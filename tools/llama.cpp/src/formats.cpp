#include "formats.h"

#include <algorithm>
#include <string>

#include <ggml-backend.h>

#include "names.h"

namespace {

std::string name(ggml_type type) { return ggml_type_name(type); }

}  // namespace

void Formats::notice(const ggml_tensor *node) {
    const bool is_product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    const bool has_weight = weight_name(node->src[0]).find(".weight") != std::string::npos;
    if (has_weight && (is_product || node->op == GGML_OP_GET_ROWS)) {
        weights_.insert(node->src[0]->type);
    }
    if (is_product) {
        operands_.insert(node->src[0]->type);
        // These take the sum of each block of their input in f16.
        if (node->src[0]->type == GGML_TYPE_Q4_1 || node->src[0]->type == GGML_TYPE_Q5_1) {
            operands_.insert(GGML_TYPE_F16);
        }
        left_the_host_ |= node->buffer && !ggml_backend_buffer_is_host(node->buffer);
    }
    // The CPU looks GELU up in a table of f16.
    if ((node->op == GGML_OP_GLU && ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU) ||
        (node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU)) {
        operands_.insert(GGML_TYPE_F16);
    }
    // Flash attention works in f16 whatever the cache holds, and sums f16 values in f16.
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        operands_.insert({GGML_TYPE_F16, node->src[1]->type, node->src[2]->type});
        sums_attention_in_f16_ |= node->src[2]->type == GGML_TYPE_F16;
    }
}

bool Formats::is_quantised() const {
    return std::any_of(weights_.begin(), weights_.end(), ggml_is_quantized);
}

void Formats::declare(Trace &trace) const {
    std::string weights;
    for (ggml_type type : weights_) {
        weights += (weights.empty() ? "" : ",") + name(type);
    }
    trace.set("weight_types", weights);
    trace.set("kv_cache", keys_ == values_ ? name(keys_) : name(keys_) + "," + name(values_));

    trace.set("weight_dtype", weights_.size() == 1 && !is_quantised() ? weights : "");
    // ggml quantises a product's input too, to the type that its kernel for the weight takes.
    trace.set("activations", is_quantised() ? "ggml" : "");

    trace.set("attention_sums", sums_attention_in_f16_ ? "f16" : "");

    // The coarsest format in use. A GPU may multiply f32 as tf32, which is coarser than f16.
    const char *precision = operands_.count(GGML_TYPE_BF16)  ? "bf16"
                            : left_the_host_                 ? "tf32"
                            : operands_.count(GGML_TYPE_F16) ? "f16"
                                                             : "f32";
    trace.set("compute_dtype", precision);
}
