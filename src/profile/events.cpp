#include "profile/events.h"

#include <algorithm>
#include <boost/sort/spreadsort/integer_sort.hpp>

namespace pipefit {

void EventStream::sort() {
  const auto key = [](const MemoryEvent& event) {
    return (std::uint64_t{event.step} << 1U) | (event.allocates ? 1U : 0U);
  };
  boost::sort::spreadsort::integer_sort(
      events_.begin(), events_.end(), [&](const MemoryEvent& event, unsigned bits) { return key(event) >> bits; },
      [&](const MemoryEvent& left, const MemoryEvent& right) { return key(left) < key(right); });
}

MemoryPeak EventStream::peak() {
  MemoryPeak peak;
  sweep([&](const MemoryEvent& event, Bytes live) {
    if (live > peak.bytes) peak = {live, event.step};
  });
  return peak;
}

std::vector<Bytes> EventStream::by_step(std::size_t steps) {
  std::vector<Bytes> totals;
  Bytes before = 0;
  sweep([&](const MemoryEvent& event, Bytes live) {
    totals.resize(std::min<std::size_t>(event.step, steps), before);
    before = live;
  });
  totals.resize(steps);
  return totals;
}

}  // namespace pipefit
