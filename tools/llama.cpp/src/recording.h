// The recording of one sequence, from its first position on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <llama.h>

#include "formats.h"
#include "names.h"
#include "trace.h"

// What the program asked llama.cpp for.
struct Setup {
    const llama_model *model;
    std::string path;
    ggml_type keys, values;
};

// The tokens of one `llama_decode`, which are consecutive in one sequence.
struct Pass {
    int64_t first = 0;
    std::vector<llama_token> tokens;
    // Whether logits are wanted at each.
    std::vector<bool> outputs;
};

class Recording {
  public:
    explicit Recording(const Setup &setup);

    // Whether the pass goes on from where the last ended.
    bool follows(const Pass &pass) const { return pass.first == length(); }
    // Whether the logits were put to use, as those of a warm-up pass are not.
    bool is_generating() const { return is_generating_; }
    // Whether the last pass went past the limit on tokens or bytes.
    bool is_cut() const { return is_cut_; }

    void begin(Pass pass);
    // Sees every node before it is computed, and says whether `take` should see it afterwards.
    bool wants(const ggml_tensor *node);
    void take(const ggml_tensor *node);
    void end();
    // The token that was chosen from the last logits, and whether it had to be the likeliest.
    void choose(llama_token token, bool is_greedy);

    Trace trace;

  private:
    int64_t length() const { return static_cast<int64_t>(chosen_.size()); }
    std::vector<int64_t> positions(const Checkpoint &checkpoint, int64_t rows) const;
    void keep(const Checkpoint &checkpoint);
    void keep_within_bytes();

    std::string architecture_;
    int64_t head_width_;
    Detail detail_;
    Formats formats_;
    // The GGUF, and the hub id of what it was converted from.
    const std::string file_, source_;
    // The positions from here on are not recorded.
    int64_t limit_;
    int64_t bytes_left_;
    // For each position so far, or -1.
    std::vector<llama_token> chosen_;
    bool has_logits_ = false, is_generating_ = false, is_greedy_ = true, is_cut_ = false;

    Pass pass_;
    // llama.cpp cuts a pass into micro-batches, each with a graph. These are the current one's
    // tokens, counted within the pass.
    int64_t from_ = 0, to_ = 0;
    std::vector<Piece> pieces_;
};
