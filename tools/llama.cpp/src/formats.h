// The number formats that a run computes in, as its graph shows them.
#pragma once

#include <set>

#include <ggml.h>

#include "trace.h"

class Formats {
  public:
    Formats(ggml_type keys, ggml_type values) : keys_(keys), values_(values) {}

    void notice(const ggml_tensor *node);
    // Whether any weight that was noticed is.
    bool is_quantised() const;
    void declare(Trace &trace) const;

  private:
    ggml_type keys_, values_;
    std::set<ggml_type> weights_;
    // What the inputs of products, attention and activations are rounded to.
    std::set<ggml_type> operands_;
    bool left_the_host_ = false, sums_attention_in_f16_ = false;
};
