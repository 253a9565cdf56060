#include "pipefit/core/bytes.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "core/failure.h"
#include "pipefit/core/text.h"

namespace pipefit {
namespace {

constexpr std::string_view kSizeExamples = "write it like 638976, 624KiB, 24GB or 23.5GiB";

/// Bytes in one `unit`, which is in lower case; 0 for an unknown unit.
long double unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const auto power = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  if (power == std::string_view::npos) return 0;
  if (rest == "b") return std::pow(1000.0L, power + 1);
  if (rest == "ib" || rest == "i") return std::pow(1024.0L, power + 1);
  return 0;
}

std::string format_scaled(Bytes bytes, bool upwards) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  if (std::abs(value) < 1024) return fmt::format("{} B", bytes);
  std::size_t unit = 0;
  value /= 1024;
  while (std::abs(value) >= 1023.5) {
    value /= 1024;
    ++unit;
  }
  const int decimals = (std::abs(value) < 99.95 ? 1 : 0) + (std::abs(value) < 9.995 ? 1 : 0);
  if (upwards) value = std::ceil(value * std::pow(10, decimals)) / std::pow(10, decimals);
  return fmt::format("{:.{}f} {}", value, decimals, kUnits.at(unit));
}

}  // namespace

void throw_size_overflow() { throw failure("size_overflow"); }

Bytes parse_size(std::string_view text) {
  const std::string lower = to_lower(trim(text));
  std::size_t digits = lower.size();
  while (digits > 0 && lower[digits - 1] >= 'a' && lower[digits - 1] <= 'z') --digits;
  const std::string unit = lower.substr(digits);
  const std::string_view number_text = trim(std::string_view(lower).substr(0, digits));
  const auto number = parse_number(number_text);
  if (number && unit.size() == 1 && unit_bytes(unit + "b") > 0) {
    throw Error(fmt::format("the size '{}' is ambiguous", text),
                fmt::format("write {0}{1}B (powers of 1000) or {0}{1}iB (powers of 1024)", number_text,
                            static_cast<char>(unit[0] - 'a' + 'A')));
  }
  const long double scale = unit_bytes(unit);
  if (!number || *number < 0 || scale == 0 || (scale == 1 && *number != std::floor(*number))) {
    throw Error(fmt::format("'{}' is not a size", text), std::string(kSizeExamples));
  }
  const long double bytes = *number * scale;
  if (bytes > static_cast<long double>(kMaxBytes)) {
    throw Error(fmt::format("the size '{}' is above the limit of {}", text, format_bytes(kMaxBytes)),
                std::string(kSizeExamples));
  }
  return std::llround(bytes);
}

std::string format_bytes(Bytes bytes) { return format_scaled(bytes, false); }

std::string format_bytes_up(Bytes bytes) { return format_scaled(bytes, true); }

}  // namespace pipefit
