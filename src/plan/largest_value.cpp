#include "plan/largest_value.h"

#include <algorithm>

namespace pipefit {
namespace {

constexpr int kTriesBeforeBisecting = 12;
constexpr std::int64_t kBlindGrowth = 8;
constexpr std::int64_t kMostGrowth = 256;

struct Probe {
  double value = 0;
  std::optional<double> spare;
};

std::optional<double> value_with_nothing_spare(const Probe& before, const Probe& last) {
  if (!before.spare || !last.spare) return std::nullopt;
  const double slope = (*last.spare - *before.spare) / (last.value - before.value);
  return slope < 0 ? std::optional(last.value - (*last.spare / slope)) : std::nullopt;
}

}  // namespace

std::int64_t largest_that_fits(std::int64_t guess, std::int64_t ceiling, const SpareAt& spare_at) {
  std::int64_t fitting = 0;
  std::int64_t too_large = ceiling + 1;
  Probe before;
  std::int64_t value = std::clamp<std::int64_t>(guess, 1, ceiling);
  for (int tries = 1;; ++tries) {
    const Probe last{static_cast<double>(value), spare_at(value)};
    (last.spare && *last.spare >= 0 ? fitting : too_large) = value;
    if (too_large - fitting == 1) return fitting;

    const bool bracketed = too_large <= ceiling;
    const std::int64_t most = bracketed ? too_large - 1 : std::min(ceiling, fitting * kMostGrowth);
    const auto aim = tries < kTriesBeforeBisecting ? value_with_nothing_spare(before, last) : std::nullopt;
    if (aim && *aim >= static_cast<double>(fitting) && (!bracketed || *aim <= static_cast<double>(too_large))) {
      value = std::max(fitting + 1, static_cast<std::int64_t>(std::min(*aim, static_cast<double>(most))));
    } else {
      value = bracketed ? fitting + ((too_large - fitting) / 2) : std::min(ceiling, fitting * kBlindGrowth);
    }
    before = last;
  }
}

}  // namespace pipefit
