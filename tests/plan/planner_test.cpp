#include <doctest/doctest.h>

#include <algorithm>

#include "pipefit/solve/validate.h"
#include "plan/largest_value.h"
#include "support/files.h"
#include "support/random_models.h"

namespace pipefit::testing {
namespace {

std::vector<std::size_t> first_layers(const Plan& plan) {
  std::vector<std::size_t> layers(plan.stages.size());
  std::ranges::transform(plan.stages, layers.begin(), [](const Stage& stage) { return stage.first_layer.index(); });
  return layers;
}

bool advises(const PlanResult& result, std::string_view text) {
  return std::ranges::any_of(result.advice,
                             [&](const std::string& line) { return line.find(text) != std::string::npos; });
}

/// A stage of n layers takes 1000 n + 600 bytes.
Problem six_layers() { return like_layers(6, 1000, 400, 100); }

}  // namespace

TEST_CASE("greedy fills each device in turn, and may leave some unused") {
  const Plan plan = make_plan(six_layers(), {.devices = 3, .memory = {4600}, .solver = Solver::greedy});
  CHECK(first_layers(plan) == Split{0, 4});
  CHECK_FALSE(plan.optimal);
}

TEST_CASE("a small device takes fewer layers") {
  CHECK(first_layers(make_plan(six_layers(), {.memory = {1600, 9000}})) == Split{0, 1});
}

TEST_CASE("the usable fraction and then the reserve come off the memory") {
  PlanOptions options{.devices = 2, .memory = {8000}, .reserve = {400}, .usable_fraction = 0.5};
  CHECK(make_plan(six_layers(), options).fits);
  options.reserve = {401};
  CHECK_FALSE(make_plan(six_layers(), options).fits);
}

TEST_CASE("a plan that does not fit says which devices and memory would") {
  const PlanResult result = plan_and_compare(six_layers(), {.devices = 2, .memory = {2600}});
  CHECK_FALSE(result.plan.fits);
  CHECK(result.devices_needed == 3);
  CHECK(result.memory_needed == 3600);
  CHECK(advises(result, "--devices 3"));
}

TEST_CASE("a layer that is too large alone is named") {
  ModelMaker maker;
  maker.next_layer();
  const VariableId first = maker.operation({maker.input(4)}, 4);
  maker.next_layer();
  const PlanResult result =
      plan_and_compare(maker.finish(maker.operation({first, maker.weight(5000)}, 4)), {.memory = {1000}});
  CHECK_FALSE(result.devices_needed);
  CHECK(advises(result, "Layer '1' alone"));
}

TEST_CASE("a split of the user's own is shown beside the best and the even one") {
  const PlanResult result = plan_and_compare(six_layers(), {.split = {5, 1}});
  CHECK(result.plan.peak_memory == 5600);
  CHECK_FALSE(result.plan.optimal);
  REQUIRE(result.alternatives.size() >= 2);
  CHECK(result.alternatives[0].name == "best");
  CHECK(result.alternatives[0].plan.peak_memory == 3600);
  CHECK(result.alternatives[1].name == "even");
  CHECK(plan_and_compare(six_layers(), {.split = {3, 3}}).plan.optimal);
}

TEST_CASE("impossible requests are refused with the reason") {
  CHECK(fails_with("adds up to 5", [] { make_plan(six_layers(), {.split = {3, 2}}); }));
  CHECK(fails_with("at most 6", [] { make_plan(six_layers(), {.devices = 7}); }));
  CHECK(fails_with("2 values for 3 devices", [] { make_plan(six_layers(), {.devices = 3, .memory = {1, 2}}); }));
  CHECK(fails_with("no stated size", [] { make_plan(six_layers(), {.reserve = {1}}); }));
}

TEST_CASE("a sweep plans each device count that the model allows") {
  const std::vector<Plan> plans = sweep_devices(six_layers(), {}, {1, 3, 6, 7});
  REQUIRE(plans.size() == 3);
  CHECK(plans[0].peak_memory == 6600);
  CHECK(plans[1].peak_memory == 2600);
  CHECK(plans[2].peak_memory == 1600);
}

TEST_CASE("the largest batch that fits is found, with that of the even split") {
  const ProblemSource source = [](const Dimensions& dimensions) {
    const std::int64_t batch = dimensions.at("batch");
    Problem problem = like_layers(6, 1000, 4 * batch, batch);
    problem.profile.dimensions = dimensions;
    return problem;
  };
  // 1000 n + 6 batch on each device: the best split is 2 and 4, the even one 3 and 3.
  const PlanResult result = maximize(source, {.memory = {5000, 7000}}, "batch");
  CHECK(result.maximum->value == 500);
  CHECK(result.maximum->baseline == 333);
  CHECK(result.plan.fits);
  CHECK(maximize(source, {.devices = 2, .memory = {3005}}, "batch").maximum->value == 0);
}

TEST_CASE("the largest value is exact however memory grows, and quick where it is linear") {
  std::mt19937 random(15);
  for (int round = 0; round < 600; ++round) {
    const std::int64_t largest = pick(random, 0, 1 << pick(random, 0, 21));
    const std::int64_t ceiling = 1 << 20;
    int tries = 0;
    const auto spare_at = [&](std::int64_t value) -> std::optional<double> {
      ++tries;
      const auto gap = static_cast<double>(largest - value);
      if (round % 4 == 0) return (3 * gap) + 1;
      if (round % 4 == 1) return gap * static_cast<double>(largest + value);
      if (round % 4 == 2) return gap < 0 ? std::nullopt : std::optional(gap + 500);
      return pick(random, 1, 1000) * (gap < 0 ? -1 : 1);
    };
    CAPTURE(round);
    CHECK(largest_that_fits(pick(random, 1, 100), ceiling, spare_at) == std::min(largest, ceiling));
    CHECK(tries <= (round % 4 == 0 ? 8 : 45));
  }
}

TEST_CASE("the validator finds a wrong figure, a wrong verdict and a backward edge") {
  const Problem problem = six_layers();
  const Plan plan = make_plan(problem, {.devices = 2, .memory = {3600}});
  CHECK_FALSE(find_plan_fault(problem, plan));
  Plan changed = plan;
  --changed.stages[0].memory.total;
  CHECK(find_plan_fault(problem, changed));
  changed = plan;
  changed.devices[1].device.memory = 3599;
  CHECK(find_plan_fault(problem, changed));
  changed = plan;
  std::swap(changed.stages[0], changed.stages[1]);
  CHECK(find_plan_fault(problem, changed).value_or("").ends_with("reads from a later stage"));
}

}  // namespace pipefit::testing
