#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "pipefit/core/bytes.h"
#include "pipefit/core/text.h"

namespace pipefit::checkpoint {

/// What a header says of one tensor.
struct Tensor {
  std::string name;
  std::string type;                 ///< As NumberType::name, where it is one.
  std::vector<std::int64_t> shape;  ///< Outermost axis first.
  std::int64_t elements = 0;
  Bytes bytes = 0;
};

inline bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

/// Whether a module or weight belongs to a multimodal model's image or audio encoder, or to the projector after it.
inline bool is_in_tower(std::string_view path) {
  return has_any(to_lower(path), {"vision", "visual", "audio", "image", "projector"});
}

inline bool is_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, text) != words.end();
}

inline bool is_number(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char letter) { return letter >= '0' && letter <= '9'; });
}

/// "c" of "a.b.c".
inline std::string_view leaf_of(std::string_view path) { return path.substr(path.rfind('.') + 1); }

/// "a.b" of "a.b.c"; empty for "a".
inline std::string_view parent_of(std::string_view path) {
  const std::size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

}  // namespace pipefit::checkpoint
