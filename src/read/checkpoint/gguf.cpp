#include "read/checkpoint/gguf.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <unordered_set>
#include <utility>

#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"
#include "read/checkpoint/number_type.h"
#include "read/checkpoint/tensors_from_config.h"

namespace pipefit::checkpoint {
namespace {

constexpr Bytes kDefaultAlignment = 32;
constexpr std::uint64_t kMostGgufEntries = 1'000'000;
constexpr std::uint64_t kLongestGgufArray = 16'000'000;
constexpr std::size_t kLongestGgufName = 65535;
constexpr std::uint32_t kMostGgufAxes = 8;
constexpr int kDeepestGgufArray = 8;

enum class GgufValue : std::uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, text, array, u64, i64, f64 };

class GgufParser {
 public:
  explicit GgufParser(const File& file) : file_(file), mapped_(file.path), rest_(mapped_.bytes()) {}

  /// Adds the tensors, and returns the metadata.
  Json parse(std::vector<Tensor>& tensors) {
    read_version();
    const std::uint64_t tensor_count = count(kMostGgufEntries);
    Json metadata = Json::object();
    for (std::uint64_t left = count(kMostGgufEntries); left > 0; --left) {
      const std::string key = name();
      metadata[key] = value(number<GgufValue>(), 0);
    }
    std::vector<std::pair<std::uint64_t, Tensor>> placed;
    for (std::uint64_t left = tensor_count; left > 0; --left) {
      Tensor tensor = tensor_entry();
      placed.emplace_back(number<std::uint64_t>(), std::move(tensor));
    }
    std::ranges::stable_sort(placed, {}, [](const auto& entry) { return entry.first; });
    check_extents(placed, metadata.value("general.alignment", Json(kDefaultAlignment)));
    for (auto& [offset, tensor] : placed) tensors.push_back(std::move(tensor));
    return metadata;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const { throw Error(file_.name + ' ' + cause, kDownloadAgain); }

  std::string_view take(std::uint64_t length) {
    if (length > rest_.size()) refuse("is cut short inside its header");
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return taken;
  }

  template <typename Number>
  Number number() {
    std::array<char, sizeof(Number)> bytes{};
    std::memcpy(bytes.data(), take(bytes.size()).data(), bytes.size());
    if (swapped_) std::ranges::reverse(bytes);
    return std::bit_cast<Number>(bytes);
  }

  std::uint64_t count(std::uint64_t most) {
    const auto claimed = number<std::uint64_t>();
    if (claimed > most) refuse(fmt::format("claims a length of {} in its header (the limit is {})", claimed, most));
    return claimed;
  }

  std::string name() { return std::string(take(count(kLongestGgufName))); }

  void read_version() {
    require_whole_file(rest_, file_.name);
    if (take(4) != "GGUF") refuse("is not a GGUF file");
    auto version = number<std::uint32_t>();
    swapped_ = version != 0 && version % (1U << 24U) == 0;
    if (swapped_) version >>= 24U;
    if (version == 2 || version == 3) return;
    throw Error(fmt::format("{} is GGUF version {}, and only versions 2 and 3 are read", file_.name, version),
                "convert the model again with llama.cpp");
  }

  /// Null for what is too long to be a setting, such as a vocabulary.
  Json value(GgufValue type, int depth) {
    switch (type) {
      case GgufValue::u8:
        return number<std::uint8_t>();
      case GgufValue::i8:
        return number<std::int8_t>();
      case GgufValue::u16:
        return number<std::uint16_t>();
      case GgufValue::i16:
        return number<std::int16_t>();
      case GgufValue::u32:
        return number<std::uint32_t>();
      case GgufValue::i32:
        return number<std::int32_t>();
      case GgufValue::u64:
        return number<std::uint64_t>();
      case GgufValue::i64:
        return number<std::int64_t>();
      case GgufValue::f32:
        return number<float>();
      case GgufValue::f64:
        return number<double>();
      case GgufValue::boolean:
        return number<std::uint8_t>() != 0;
      case GgufValue::text: {
        const std::string_view text = take(number<std::uint64_t>());
        return depth == 0 && text.size() <= kLongestGgufName ? Json(text) : Json();
      }
      case GgufValue::array:
        return array(depth);
    }
    refuse(fmt::format("has metadata of the unknown type {}", static_cast<std::uint32_t>(type)));
  }

  Json array(int depth) {
    if (depth >= kDeepestGgufArray) refuse(fmt::format("has arrays nested more than {} deep", kDeepestGgufArray));
    const auto type = number<GgufValue>();
    const std::uint64_t length = count(kLongestGgufArray);
    Json elements;
    for (std::uint64_t index = 0; index < length; ++index) {
      Json element = value(type, depth + 1);
      if (depth == 0 && length <= kMostBlocks) elements.push_back(std::move(element));
    }
    return elements;
  }

  Tensor tensor_entry() {
    Tensor tensor{.name = name(), .elements = 1};
    const auto axes = number<std::uint32_t>();
    if (axes > kMostGgufAxes) refuse(fmt::format("gives {} {} axes", printable(tensor.name), axes));
    for (std::uint32_t axis = 0; axis < axes; ++axis) {
      const auto size = number<std::int64_t>();
      if (size < 0 || (size > 0 && tensor.elements > kMaxBytes / size)) {
        refuse(fmt::format("gives {} an impossible shape", printable(tensor.name)));
      }
      tensor.shape.insert(tensor.shape.begin(), size);
      tensor.elements *= size;
    }
    const auto id = number<std::uint32_t>();
    const NumberType* const type = find_ggml_type(id);
    tensor.type = type != nullptr ? std::string(type->name) : fmt::format("ggml{}", id);
    tensor.bytes = type != nullptr ? type->bytes_of(tensor.elements) : -1;
    if (type != nullptr && axes > 0 && tensor.shape.back() % type->group != 0) {
      refuse(fmt::format("gives {} rows of {}, which {} cannot store", printable(tensor.name), tensor.shape.back(),
                         type->name));
    }
    return tensor;
  }

  /// A tensor of a type that is newer than this reader takes all the room up to the next.
  void check_extents(std::vector<std::pair<std::uint64_t, Tensor>>& placed, const Json& alignment) const {
    if (!alignment.is_number_integer() || alignment < 1 ||
        alignment > std::ssize(mapped_.bytes()) + kDefaultAlignment) {
      refuse("has an impossible general.alignment");
    }
    const Bytes size = std::ssize(mapped_.bytes());
    const Bytes start = round_up(size - std::ssize(rest_), alignment.get<Bytes>());
    const auto data_bytes = static_cast<std::uint64_t>(std::max<Bytes>(0, size - start));
    for (std::size_t index = 0; index < placed.size(); ++index) {
      auto& [offset, tensor] = placed[index];
      const std::uint64_t next = index + 1 < placed.size() ? std::min(placed[index + 1].first, data_bytes) : data_bytes;
      const Bytes room = offset > next ? -1 : static_cast<Bytes>(next - offset);
      if (tensor.bytes < 0) tensor.bytes = std::max(room, divide_up(tensor.elements, 8));
      if (tensor.bytes <= room) continue;
      refuse(fmt::format("{}: {} needs {} bytes, and has room for {}",
                         next == data_bytes ? "is cut short" : "has an overlap", printable(tensor.name), tensor.bytes,
                         std::max<Bytes>(room, 0)));
    }
  }

  const File& file_;
  MappedFile mapped_;
  std::string_view rest_;
  bool swapped_ = false;
};

}  // namespace

GgufModel read_gguf(const std::vector<File>& shards) {
  require_shards(shards);
  const std::string& name = shards.front().name;
  GgufModel model;
  const Json metadata = GgufParser(shards.front()).parse(model.tensors);
  if (const Json parts = metadata.value("split.count", Json(0)); parts.is_number() && parts > shards.size()) {
    throw Error(fmt::format("{} is one of {} parts, and its name does not lead to the others", name, parts.dump()),
                "keep the parts together under their own names, such as model-00001-of-00003.gguf");
  }
  for (std::size_t index = 1; index < shards.size(); ++index) GgufParser(shards[index]).parse(model.tensors);
  std::unordered_set<std::string_view> names;
  for (const Tensor& tensor : model.tensors) {
    if (!names.insert(tensor.name).second) {
      throw Error(fmt::format("{} stores {} twice", name, printable(tensor.name)), kDownloadAgain);
    }
  }
  if (const Json all = metadata.value("split.tensors.count", Json()); all.is_number() && all != names.size()) {
    throw Error(fmt::format("{} promises {} tensors, but its parts hold {}", name, all.dump(), names.size()),
                kDownloadAgain);
  }
  model.config = Config::from_gguf(metadata, name);
  return model;
}

}  // namespace pipefit::checkpoint
