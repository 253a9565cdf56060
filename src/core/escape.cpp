#include "core/escape.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/nowide/utf/utf.hpp>

namespace pipefit {
namespace {

constexpr std::uint32_t kReplacementCharacter = 0xfffd;

bool is_safe_to_show(std::uint32_t code) {
  const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders_text = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return !is_control && !reorders_text;
}

}  // namespace

std::string escaped(std::string_view text, Escape how) {
  namespace utf = boost::nowide::utf;
  const auto stays = [how](char letter) {
    return (letter >= ' ' && letter <= '~') || (how != Escape::name && (letter == '\n' || letter == '\t'));
  };
  std::string shown;
  shown.reserve(text.size());
  while (true) {
    const auto* end = std::ranges::find_if_not(text, stays);
    shown.append(text.begin(), end);
    text = {end, text.end()};
    if (text.empty()) return shown;

    const std::uint32_t code = utf::utf_traits<char>::decode(end, text.end());
    const bool is_valid = utf::is_valid_codepoint(code);
    const std::string_view character = text.substr(0, is_valid ? end - text.begin() : 1);
    text.remove_prefix(character.size());
    if (is_valid && is_safe_to_show(code)) {
      shown += character;
    } else if (how == Escape::json) {
      shown += fmt::format("\\u{:04x}", is_valid ? code : kReplacementCharacter);
    } else {
      for (const char byte : character) shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    }
  }
}

}  // namespace pipefit
