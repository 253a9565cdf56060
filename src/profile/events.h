#pragma once

#include <cstdint>
#include <vector>

#include "pipefit/profile/profile.h"

namespace pipefit {

struct MemoryEvent {
  std::uint32_t step = 0;
  bool allocates = false;  ///< Or else it frees.
  std::uint32_t buffer = 0;
  Bytes bytes = 0;
};

struct MemoryPeak {
  Bytes bytes = 0;
  std::uint32_t step = 0;  ///< The first with that many bytes live.
};

/// Lifetimes as allocate and free events. Within a step the frees come first, so no total on the way exceeds a step's.
class EventStream {
 public:
  /// `buffer` is the caller's name for it. An empty range adds nothing.
  void hold(StepRange steps, Bytes bytes, std::uint32_t buffer = 0) {
    if (steps.begin >= steps.end || bytes == 0) return;
    events_.push_back({steps.begin, true, buffer, bytes});
    events_.push_back({steps.end, false, buffer, bytes});
  }

  /// Calls visit(event, bytes live after it) for each event in order.
  template <typename Visit>
  void sweep(Visit visit) {
    sort();
    Bytes live = 0;
    for (const MemoryEvent& event : events_) {
      visit(event, live = checked_add(live, event.allocates ? event.bytes : -event.bytes));
    }
  }

  [[nodiscard]] MemoryPeak peak();

  /// The bytes live at each of the first `steps` steps.
  [[nodiscard]] std::vector<Bytes> by_step(std::size_t steps);

 private:
  void sort();

  std::vector<MemoryEvent> events_;
};

inline bool covers(StepRange range, std::uint32_t step) { return range.begin <= step && step < range.end; }

}  // namespace pipefit
