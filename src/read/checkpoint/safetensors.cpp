#include "read/checkpoint/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <tbb/parallel_for.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <cstring>
#include <exception>
#include <iterator>
#include <map>
#include <utility>

#include "core/text_file.h"
#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"
#include "read/checkpoint/config.h"
#include "read/checkpoint/number_type.h"

namespace pipefit::checkpoint {
namespace {

constexpr std::uint64_t kLargestHeader = 100'000'000;  // The format's own limit.
constexpr int kDeepestHeader = 32;

[[noreturn]] void refuse_file(const File& file, const std::string& cause) {
  throw Error(fmt::format("{} {}", file.name, cause), kDownloadAgain);
}

/// Follows JSON as it is parsed: a tree of 100,000 tensors would cost more than all the rest of a plan.
class JsonEvents : public Json::json_sax_t {
 public:
  explicit JsonEvents(const File& file) : file_(file) {}

  bool null() override { return on_other(); }
  bool boolean(bool /*value*/) override { return on_other(); }
  bool number_integer(std::int64_t /*value*/) override { return on_other(); }
  bool number_unsigned(std::uint64_t /*value*/) override { return on_other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return on_other(); }
  bool binary(Json::binary_t& /*value*/) override { return on_other(); }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    refuse_file(file_, "holds JSON that is not valid: " + json_fault(error));
  }

 protected:
  virtual bool on_other() { return true; }
  [[nodiscard]] int depth() const { return depth_; }
  [[nodiscard]] const File& file() const { return file_; }

 private:
  bool descend() {
    if (++depth_ > kDeepestHeader) refuse_file(file_, fmt::format("is nested more than {} deep", kDeepestHeader));
    return true;
  }

  const File& file_;
  int depth_ = 0;
};

struct HeaderEntry {
  Tensor tensor;
  std::vector<Bytes> offsets;
};

class HeaderEvents : public JsonEvents {
 public:
  using JsonEvents::JsonEvents;
  std::vector<HeaderEntry> entries;

  bool key(std::string& text) override {
    if (depth() == 1) {
      in_tensor_ = text != "__metadata__";
      if (in_tensor_) entries.push_back({.tensor = {.name = text}});
      field_.clear();
    } else if (depth() == 2 && in_tensor_) {
      field_ = text;
    }
    return true;
  }

  bool string(std::string& text) override {
    if (field_ == "dtype") entries.back().tensor.type = text;
    return on_other();
  }

  bool number_unsigned(std::uint64_t value) override {
    if (value > static_cast<std::uint64_t>(kMaxBytes)) return on_other();
    if (field_ == "shape") entries.back().tensor.shape.push_back(static_cast<std::int64_t>(value));
    if (field_ == "data_offsets") entries.back().offsets.push_back(static_cast<Bytes>(value));
    return true;
  }

 private:
  bool on_other() override {
    if (field_ != "shape" && field_ != "data_offsets") return true;
    refuse_file(file(), fmt::format("gives {} an impossible {}", printable(entries.back().tensor.name), field_));
  }

  bool in_tensor_ = false;
  std::string field_;
};

class IndexEvents : public JsonEvents {
 public:
  using JsonEvents::JsonEvents;
  std::map<std::string, std::vector<std::string>> tensors_by_shard;

  bool key(std::string& text) override {
    if (depth() == 1) in_map_ = text == "weight_map";
    tensor_ = text;
    return true;
  }

  bool string(std::string& text) override {
    if (in_map_ && depth() == 2) tensors_by_shard[text].push_back(std::move(tensor_));
    return true;
  }

 private:
  bool in_map_ = false;
  std::string tensor_;
};

/// Sets its size. A type that is newer than this reader takes the bytes that its offsets give.
void size_entry(const File& file, HeaderEntry& entry) {
  Tensor& tensor = entry.tensor;
  if (tensor.type.empty() || entry.offsets.size() != 2 || entry.offsets[0] > entry.offsets[1]) {
    refuse_file(file, fmt::format("gives {} no valid dtype and data_offsets", printable(tensor.name)));
  }
  tensor.bytes = entry.offsets[1] - entry.offsets[0];
  tensor.elements = 1;
  for (const std::int64_t size : tensor.shape) {
    tensor.elements = size != 0 && tensor.elements > kMaxBytes / size ? kMaxBytes : tensor.elements * size;
  }
  const NumberType* const type = find_type(tensor.type);
  if (type != nullptr ? type->bytes_of(tensor.elements) != tensor.bytes : tensor.elements > 8 * tensor.bytes) {
    refuse_file(file,
                fmt::format("gives {} {} bytes, which contradicts its type and shape, {}[{}]", printable(tensor.name),
                            tensor.bytes, printable(tensor.type), fmt::join(tensor.shape, ", ")));
  }
  tensor.type = type != nullptr ? std::string(type->name) : to_lower(tensor.type);
}

void check_layout(const File& file, std::vector<HeaderEntry>& entries, Bytes data_bytes) {
  if (!std::ranges::is_sorted(entries, {}, &HeaderEntry::offsets))
    std::ranges::sort(entries, {}, &HeaderEntry::offsets);
  Bytes end = 0;
  for (const HeaderEntry& entry : entries) {
    if (entry.offsets[0] != end) {
      refuse_file(file, fmt::format("has {} before {}", entry.offsets[0] < end ? "an overlap" : "a gap",
                                    printable(entry.tensor.name)));
    }
    end = entry.offsets[1];
  }
  if (end == data_bytes) return;
  refuse_file(file, fmt::format("is {}: its header describes {} bytes of tensors, but the file holds {}",
                                end > data_bytes ? "cut short" : "too long", end, data_bytes));
}

std::vector<Tensor> read_shard(const File& file) {
  const MappedFile mapped(file.path);
  const std::string_view bytes = mapped.bytes();
  require_whole_file(bytes, file.name);
  std::uint64_t length = 0;
  if (bytes.size() <= sizeof length || !opens_header(bytes.substr(sizeof length)))
    refuse_file(file, "is not a safetensors file");
  std::memcpy(&length, bytes.data(), sizeof length);
  if (length > std::min<std::uint64_t>(kLargestHeader, bytes.size() - sizeof length)) {
    refuse_file(file, fmt::format("claims a header of {} bytes, but has {} in all (the limit is {})", length,
                                  bytes.size(), kLargestHeader));
  }
  HeaderEvents header(file);
  Json::sax_parse(bytes.substr(sizeof length, length), &header);
  for (HeaderEntry& entry : header.entries) size_entry(file, entry);
  check_layout(file, header.entries, static_cast<Bytes>(bytes.size() - sizeof length - length));
  std::vector<Tensor> tensors;
  tensors.reserve(header.entries.size());
  for (HeaderEntry& entry : header.entries) tensors.push_back(std::move(entry.tensor));
  return tensors;
}

/// Of several faults, the first shard's is reported, whichever thread finds it.
std::vector<std::vector<Tensor>> read_shards(const std::vector<File>& shards) {
  require_shards(shards);
  std::vector<std::vector<Tensor>> contents(shards.size());
  std::vector<std::exception_ptr> faults(shards.size());
  tbb::parallel_for(std::size_t{0}, shards.size(), [&](std::size_t index) {
    try {
      contents[index] = read_shard(shards[index]);
    } catch (const Error&) {
      faults[index] = std::current_exception();
    }
  });
  for (const std::exception_ptr& fault : faults) {
    if (fault) std::rethrow_exception(fault);
  }
  return contents;
}

std::map<std::string, std::vector<std::string>> read_index(const File& file) {
  const MappedFile mapped(file.path);
  require_whole_file(mapped.bytes(), file.name);
  IndexEvents index(file);
  Json::sax_parse(mapped.bytes(), &index);
  if (index.tensors_by_shard.empty()) refuse_file(file, "has no weight_map");
  if (!index.tensors_by_shard.begin()->first.ends_with(".safetensors")) {
    throw Error(fmt::format("{} lists {}, which is not safetensors", file.name,
                            printable(index.tensors_by_shard.begin()->first)),
                "give the model's config.json, or its safetensors files");
  }
  return std::move(index.tensors_by_shard);
}

}  // namespace

std::vector<Tensor> read_safetensors(const ModelFiles& files) {
  std::vector<File> shards = files.shards;
  std::vector<std::vector<std::string>> promised;
  if (files.index) {
    for (auto& [shard, names] : read_index(*files.index)) {
      shards.push_back(files.index->sibling(shard));
      promised.push_back(std::move(names));
    }
  }
  std::vector<std::vector<Tensor>> contents = read_shards(shards);

  boost::unordered_flat_map<std::string_view, std::size_t, std::hash<std::string_view>> shard_of;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    for (const Tensor& tensor : contents[shard]) {
      const auto [entry, is_new] = shard_of.try_emplace(tensor.name, shard);
      if (is_new) continue;
      throw Error(fmt::format("{} is stored twice, in {} and in {}", printable(tensor.name), shards[entry->second].name,
                              shards[shard].name),
                  "give the path of one model's file or index");
    }
  }
  for (std::size_t shard = 0; shard < promised.size(); ++shard) {
    for (const std::string& name : promised[shard]) {
      if (shard_of.contains(name)) continue;
      refuse_file(shards[shard], fmt::format("lacks {}, which {} puts there", printable(name), files.index->name));
    }
  }
  std::vector<Tensor> tensors;
  tensors.reserve(shard_of.size());
  for (std::vector<Tensor>& content : contents) std::ranges::move(content, std::back_inserter(tensors));
  return tensors;
}

}  // namespace pipefit::checkpoint
