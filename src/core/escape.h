#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace pipefit {

enum class Escape : std::uint8_t {
  name,   ///< As \xNN for each byte. This is printable().
  lines,  ///< The same, but tabs and line ends stay.
  json,   ///< Likewise, but as \uNNNN, which means the same in a string of JSON or Python.
};

/// Spells out what could steer a terminal or mislead a reader: control characters, characters that reorder text, and
/// bytes that are not UTF-8.
std::string escaped(std::string_view text, Escape how);

}  // namespace pipefit
