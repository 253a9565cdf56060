#include "pipefit/core/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <charconv>
#include <cmath>

#include "core/escape.h"

namespace pipefit {
namespace {

constexpr std::uint64_t kFnvPrime = 0x100000001b3;

template <typename Number>
std::optional<Number> parse_whole(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  Number value{};
  const char* const begin = std::to_address(text.begin());
  const auto [stop, error] = std::from_chars(begin, begin + text.size(), value);
  if (error != std::errc{} || stop != begin + text.size()) return std::nullopt;
  return value;
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    pieces.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  pieces.push_back(text);
  return pieces;
}

std::optional<std::int64_t> parse_integer(std::string_view text) { return parse_whole<std::int64_t>(text); }

std::optional<double> parse_number(std::string_view text) {
  const auto number = parse_whole<double>(text);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

std::string list_some(std::span<const std::string> names, std::size_t limit) {
  if (names.size() <= limit) return fmt::format("{}", fmt::join(names, ", "));
  return fmt::format("{} and {} more", fmt::join(names.first(limit), ", "), names.size() - limit);
}

std::string count_of(std::int64_t count, std::string_view noun) {
  if (count == 1) return fmt::format("1 {}", noun);
  return fmt::format("{} {}{}", count, noun, noun.ends_with("ch") || noun.ends_with('s') ? "es" : "s");
}

std::string printable(std::string_view text) { return escaped(text, Escape::name); }

StableHash& StableHash::add(std::string_view text) {
  for (const char letter : text) state_ = (state_ ^ static_cast<unsigned char>(letter)) * kFnvPrime;
  return add(static_cast<std::int64_t>(text.size()));
}

StableHash& StableHash::add(std::int64_t number) {
  for (unsigned shift = 0; shift < 64; shift += 8) {
    state_ = (state_ ^ ((static_cast<std::uint64_t>(number) >> shift) & 0xffU)) * kFnvPrime;
  }
  return *this;
}

std::string StableHash::hex() const { return fmt::format("{:016x}", state_); }

}  // namespace pipefit
