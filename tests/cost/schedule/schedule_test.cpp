#include "pipefit/stage/schedule.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "support/random_models.h"

namespace pipefit::testing {
namespace {

Schedule random_schedule(std::mt19937& random) {
  Schedule schedule{.kind = static_cast<ScheduleKind>(pick(random, 1, 3)),
                    .devices = pick(random, 1, 6),
                    .micro_batches = pick(random, 1, 12)};
  if (schedule.kind == ScheduleKind::interleaved) {
    schedule.chunks = pick(random, 2, 4);
    schedule.micro_batches = schedule.devices * pick(random, 1, 4);
  }
  return schedule;
}

}  // namespace

TEST_CASE("1F1B holds one micro-batch for each later stage, and GPipe holds them all") {
  for (int stage = 0; stage < 4; ++stage) {
    CHECK(in_flight({ScheduleKind::one_f_one_b, 4, 8}, stage) == 4 - stage);
    CHECK(in_flight({ScheduleKind::one_f_one_b, 4, 2}, stage) == std::min(2, 4 - stage));
    CHECK(in_flight({ScheduleKind::gpipe, 4, 8}, stage) == 8);
    CHECK(in_flight({ScheduleKind::inference, 4, 8}, stage) == 1);
  }
}

TEST_CASE("equal stages give the published bubble, (p - 1) / (v m + p - 1)") {
  std::mt19937 random(3);
  for (int round = 0; round < 100; ++round) {
    const Schedule schedule = random_schedule(random);
    const std::vector<PassTimes> times(schedule.stages(), {1, 2});
    const double slots = (schedule.chunks * schedule.micro_batches) + schedule.devices - 1;
    const Simulation simulation = simulate(schedule, times);
    CAPTURE(round);
    CHECK(simulation.step_time == doctest::Approx(3 * slots));
    CHECK(simulation.bubble == doctest::Approx((schedule.devices - 1) / slots));
  }
}

TEST_CASE("an inference pipeline runs at the pace of its slowest stage") {
  const std::vector<PassTimes> times = {{1, 0}, {5, 0}, {2, 0}};
  CHECK(simulate({ScheduleKind::inference, 3, 10}, times).step_time == doctest::Approx(8 + (9 * 5)));
}

TEST_CASE("a simulated step obeys every dependency, and reaches the in-flight counts") {
  std::mt19937 random(4);
  for (int round = 0; round < 100; ++round) {
    const Schedule schedule = random_schedule(random);
    std::vector<PassTimes> times(schedule.stages());
    for (PassTimes& stage : times) stage = {1.0 * pick(random, 1, 9), 1.0 * pick(random, 1, 9)};
    std::vector<TimedPass> passes = simulate(schedule, times).passes;
    REQUIRE(std::ssize(passes) == 2 * schedule.stages() * schedule.micro_batches);
    std::ranges::stable_sort(passes, {}, &TimedPass::start);
    std::map<std::tuple<int, int, bool>, double> ended;
    std::vector<double> free_at(schedule.devices);
    std::vector<int> open(times.size());
    std::vector<int> most(times.size());
    bool in_order = true;
    for (const auto& [pass, device, start, end] : passes) {
      const auto done = [&, at = start, batch = pass.micro_batch](int stage, bool backward) {
        const auto found = ended.find({stage, batch, backward});
        return stage < 0 || stage == schedule.stages() || (found != ended.end() && found->second <= at);
      };
      in_order = in_order && start >= free_at[device] && device == pass.stage % schedule.devices &&
                 (pass.backward ? done(pass.stage, false) && done(pass.stage + 1, true) : done(pass.stage - 1, false));
      ended[{pass.stage, pass.micro_batch, pass.backward}] = free_at[device] = end;
      most[pass.stage] = std::max(most[pass.stage], open[pass.stage] += pass.backward ? -1 : 1);
    }
    CAPTURE(round);
    CHECK(in_order);
    for (int stage = 0; stage < schedule.stages(); ++stage) CHECK(most[stage] == in_flight(schedule, stage));
  }
}

}  // namespace pipefit::testing
