// A trace folder of one rank, in the format of docs/traces.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

// One checkpoint at consecutive positions.
struct Piece {
    std::string name;
    int64_t first;
    int64_t width;
    std::vector<float> values;  // [position, feature]

    int64_t rows() const { return static_cast<int64_t>(values.size()) / width; }
};

// Every method throws if it cannot write.
class Trace {
  public:
    // Makes `rank0` in the folder, which must not have one.
    explicit Trace(std::filesystem::path folder);

    // Metadata. `save` writes it.
    void set(const std::string &key, const std::string &value) { values_[key] = value; }
    void append(const std::string &key, const std::string &sentence);
    void save() const;

    void write(const std::vector<Piece> &pieces, const std::vector<int32_t> &tokens, int64_t first);
    // Replaces `output_ids`.
    void write_chosen(const std::vector<int32_t> &tokens) const;
    void mark_done() const;
    // Removes what was written.
    void discard() const;

  private:
    std::filesystem::path folder_;
    std::map<std::string, std::string> values_;
    std::map<std::string, std::vector<std::string>> lists_;
    int files_ = 0;
};
