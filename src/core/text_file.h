#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "pipefit/core/bytes.h"

namespace pipefit {

struct TextFile {
  std::string name;       ///< For messages.
  std::string_view kind;  ///< Likewise: "a plan".
  Bytes most_bytes = 0;
  std::string next_step;  ///< If it is too large or damaged.
  std::string_view invalid = "is not valid JSON";
};

/// The bytes as text, without a byte order mark. Throws past the limit, and for UTF-16.
std::string_view read_text(std::string_view bytes, const TextFile& file);

/// The same as JSON, which may be nested `most_depth` deep; 0 for any depth.
nlohmann::json read_json(std::string_view bytes, const TextFile& file, int most_depth = 32);

/// A JSON parser's message without its error code.
std::string json_fault(const std::exception& error);

}  // namespace pipefit
