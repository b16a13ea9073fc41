#include "trace.h"

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string_view>

namespace fs = std::filesystem;

namespace {

std::string json(const std::string &text) {
    std::string out = "\"";
    for (unsigned char c : text) {
        if (c < 0x20 || c == '"' || c == '\\') {
            char escape[7];
            std::snprintf(escape, sizeof escape, "\\u%04x", c);
            out += escape;
        } else {
            out += static_cast<char>(c);
        }
    }
    return out + '"';
}

template <typename T> std::string_view bytes(const std::vector<T> &values) {
    return {reinterpret_cast<const char *>(values.data()), values.size() * sizeof(T)};
}

// The file appears whole or not at all. difftest passes over the hidden one.
void replace(const fs::path &path, const std::vector<std::string_view> &parts) {
    const fs::path partial = path.parent_path() / ".partial";
    std::ofstream file(partial, std::ios::binary);
    for (std::string_view part : parts) {
        file << part;
    }
    file.close();
    if (!file) {
        throw std::runtime_error("cannot write " + path.string());
    }
    fs::rename(partial, path);
}

// A safetensors file whose tensors have a batch of one.
class Tensors {
  public:
    void add(const std::string &name, const char *type, const std::string &shape,
             std::string_view data) {
        header_ += (header_.empty() ? "{" : ",") + json(name) + ":{\"dtype\":\"" + type +
                   "\",\"shape\":[1," + shape + "],\"data_offsets\":[" + std::to_string(size_) +
                   "," + std::to_string(size_ + data.size()) + "]}";
        size_ += data.size();
        data_.push_back(data);
    }

    void save(const fs::path &path) const {
        const std::string header = header_ + "}";
        const std::vector<uint64_t> length = {header.size()};
        std::vector<std::string_view> parts = {bytes(length), header};
        parts.insert(parts.end(), data_.begin(), data_.end());
        replace(path, parts);
    }

  private:
    std::string header_;
    std::vector<std::string_view> data_;
    size_t size_ = 0;
};

}  // namespace

Trace::Trace(fs::path folder) : folder_(fs::absolute(folder)) {
    fs::create_directories(folder_);
    if (!fs::create_directory(folder_ / "rank0")) {
        throw std::runtime_error((folder_ / "rank0").string() +
                                 " holds an earlier run: remove it, or set DIFFTEST_TRACE_DIR");
    }
    values_ = {{"difftest_trace", "1"}, {"world_size", "1"}, {"marks_done", "true"}};
}

void Trace::append(const std::string &key, const std::string &sentence) {
    auto &list = lists_[key];
    if (std::find(list.begin(), list.end(), sentence) == list.end()) {
        list.push_back(sentence);
    }
}

void Trace::save() const {
    std::string text;
    for (const auto &[key, value] : values_) {
        text += (text.empty() ? "{\n" : ",\n") + json(key) + ": " + json(value);
    }
    for (const auto &[key, list] : lists_) {
        std::string items;
        for (const std::string &item : list) {
            items += (items.empty() ? "" : ", ") + json(item);
        }
        text += ",\n" + json(key) + ": [" + items + "]";
    }
    replace(folder_ / "trace.json", {text, "\n}\n"});
}

void Trace::write(const std::vector<Piece> &pieces, const std::vector<int32_t> &tokens,
                  int64_t first) {
    Tensors file;
    file.add("input_ids@" + std::to_string(first), "I32", std::to_string(tokens.size()),
             bytes(tokens));
    for (const Piece &piece : pieces) {
        file.add(piece.name + "@" + std::to_string(piece.first), "F32",
                 std::to_string(piece.rows()) + "," + std::to_string(piece.width),
                 bytes(piece.values));
    }
    file.save(folder_ / "rank0" / (std::to_string(files_++) + ".safetensors"));
}

void Trace::write_chosen(const std::vector<int32_t> &tokens) const {
    Tensors file;
    file.add("output_ids", "I32", std::to_string(tokens.size()), bytes(tokens));
    file.save(folder_ / "rank0" / "chosen.safetensors");
}

void Trace::mark_done() const { replace(folder_ / "rank0.done", {}); }

void Trace::discard() const {
    fs::remove_all(folder_ / "rank0");
    fs::remove(folder_ / "trace.json");
}
