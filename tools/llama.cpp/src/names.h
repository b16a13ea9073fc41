// Which nodes of llama.cpp's graph are checkpoints, and what transformers calls them.
#pragma once

#include <string>
#include <vector>

#include <ggml.h>

struct Checkpoint {
    std::string name;
    // The node or its input.
    const ggml_tensor *tensor;
    // The tensor is [position, head, channel], not [position, feature].
    bool has_heads = false;
    // The conversion to GGUF interleaved the two halves of each head.
    bool is_interleaved = false;
};

enum class Detail { logits, blocks, modules };

// Whether the modules inside this architecture's blocks are known.
bool knows_modules(const std::string &architecture);

// A weight's name in the GGUF, or nothing if the tensor is not one.
std::string weight_name(const ggml_tensor *tensor);

// Of two nodes with one name, such as a product and the same with its bias, the later counts.
std::vector<Checkpoint> checkpoints(const ggml_tensor *node, const std::string &architecture,
                                    Detail detail);
