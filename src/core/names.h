#pragma once

#include <cctype>
#include <functional>
#include <string>

#include "pipefit/core/text.h"

namespace pipefit {

/// For matching a name whatever its letter case and punctuation.
inline std::string letters_and_digits(std::string_view name) {
  std::string plain = to_lower(name);
  std::erase_if(plain, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  return plain;
}

/// "a, b, c", of the items that have a name.
std::string list_names(const auto& items, auto name_of) {
  std::string list;
  for (const auto& item : items) {
    const std::string_view name = std::invoke(name_of, item);
    if (!name.empty()) list.append(list.empty() ? "" : ", ").append(name);
  }
  return list;
}

}  // namespace pipefit
