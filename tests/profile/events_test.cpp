#include "profile/events.h"

#include <doctest/doctest.h>

#include <algorithm>

#include "support/random_models.h"

namespace pipefit::testing {

TEST_CASE("the sweep gives what adding up each step gives") {
  std::mt19937 random(1);
  for (int round = 0; round < 60; ++round) {
    std::vector<Bytes> live(pick(random, 1, 200));
    EventStream events;
    for (int buffer = pick(random, 0, round < 50 ? 20 : 3000); buffer > 0; --buffer) {
      const int begin = pick(random, 0, static_cast<int>(live.size()));
      const int end = pick(random, begin, static_cast<int>(live.size()));
      const Bytes bytes = pick(random, 0, 9);
      events.hold({static_cast<std::uint32_t>(begin), static_cast<std::uint32_t>(end)}, bytes);
      for (int step = begin; step < end; ++step) live[step] += bytes;
    }
    CHECK(events.by_step(live.size()) == live);
    CHECK(events.peak().bytes == std::ranges::max(live));
    CHECK(events.peak().step == std::ranges::max_element(live) - live.begin());
  }
}

}  // namespace pipefit::testing
