#pragma once

#include <algorithm>
#include <chrono>

#include "core/task.h"

namespace pipefit::graph_search {

class Deadline {
 public:
  explicit Deadline(double seconds)
      : end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(Seconds(std::min(seconds, kLongest)))) {}

  [[nodiscard]] bool passed() const {
    search_.throw_if_cancelled();
    return Clock::now() >= end_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  static constexpr double kLongest = 1e8;  // More would overflow the clock's count.

  Clock::time_point end_;
  Task search_;
};

}  // namespace pipefit::graph_search
