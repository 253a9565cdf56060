// Every solver against brute force, which costs each stage of each split afresh with the stage model.

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "pipefit/solve/chain.h"
#include "pipefit/solve/validate.h"
#include "pipefit/stage/range_table.h"
#include "pipefit/stage/recompute.h"
#include "support/random_models.h"

namespace pipefit::testing {
namespace {

struct Cost {
  Bytes memory = 0;
  double time = 0;
};

class BruteForce {
 public:
  BruteForce(const Problem& problem, const PlanOptions& options)
      : problem_(problem), options_(options), model_(problem.profile) {
    schedule_ = {.devices = options.devices, .micro_batches = options.micro_batches};
    if (options.training) schedule_.kind = options.training->schedule;
    if (schedule_.kind == ScheduleKind::interleaved) schedule_.chunks = options.training->chunks;
  }

  /// The best value of the objective among the splits that fit.
  double best() {
    double best = kNotAllowed;
    const std::size_t layers = problem_.layering.layers.size();
    for_each_split(layers, schedule_.stages(), [&](const Split& split) {
      std::vector<Cost> devices(options_.devices);
      for (int stage = 0; stage < schedule_.stages(); ++stage) {
        if (!problem_.may_start_stage.empty() && stage > 0 && !problem_.may_start_stage[split[stage]]) return;
        const Cost cost = stage_cost(stage, split[stage], end_of_stage(split, stage, layers));
        devices[stage % options_.devices].memory += cost.memory;
        devices[stage % options_.devices].time = std::max(devices[stage % options_.devices].time, cost.time);
      }
      double worst = 0;
      for (int device = 0; device < options_.devices; ++device) {
        if (devices[device].memory > capacity(device)) return;
        worst = std::max(worst, options_.objective == Objective::time ? devices[device].time
                                                                      : static_cast<double>(devices[device].memory));
      }
      best = std::min(best, worst);
    });
    return best;
  }

 private:
  [[nodiscard]] Bytes capacity(int device) const {
    return options_.memory.empty() ? kMaxBytes : options_.memory[device % options_.memory.size()];
  }

  Cost stage_cost(int stage, std::size_t begin, std::size_t end) {
    const auto [entry, added] = known_.try_emplace({stage, begin, end});
    if (!added) return entry->second;
    const std::vector<OperationId> operations = operations_of(problem_.layering, begin, end);
    const int waiting = in_flight(schedule_, stage);
    const Cost plain{model_.memory(operations, waiting).total,
                     model_.time(operations, Device{.link_bandwidth = options_.bandwidth})};
    const Recompute recompute = options_.training ? options_.training->recompute : Recompute::none;
    if (recompute == Recompute::none) return entry->second = plain;
    const RecomputeCosts costs = recompute_costs(model_, problem_.layering, operations);
    const unsigned all = (1U << costs.layers.size()) - 1;
    Cost chosen{kMaxBytes + 1, kNotAllowed};
    for (unsigned subset = recompute == Recompute::all ? all : 0; subset <= all; ++subset) {
      std::vector<LayerId> layers;
      double time = plain.time;
      for (std::size_t index = 0; index < costs.layers.size(); ++index) {
        if ((subset >> index & 1U) == 0) continue;
        layers.push_back(costs.layers[index].layer);
        for (const OperationId id : problem_.layering.layers[layers.back()].operations) {
          if (problem_.profile.operations[id].phase == Phase::forward)
            time += problem_.profile.operations[id].work.time;
        }
      }
      const Bytes memory = costs.memory(layers, waiting).total;
      if (recompute == Recompute::all || (memory <= capacity(stage) && time < chosen.time)) chosen = {memory, time};
    }
    return entry->second = chosen;
  }

  const Problem& problem_;
  const PlanOptions& options_;
  StageModel model_;
  Schedule schedule_;
  std::map<std::tuple<int, std::size_t, std::size_t>, Cost> known_;
};

/// Capacities near what the model needs, so that some problems fit and some do not.
void add_random_devices(std::mt19937& random, const Problem& problem, PlanOptions& options) {
  const Bytes needed = make_plan(problem, options).peak_memory;
  const int count = pick(random, 0, 2);
  options.memory.resize(count == 2 ? options.devices : count);
  for (Bytes& memory : options.memory) memory = needed * pick(random, 70, 150) / 100;
  options.bandwidth = pick(random, 0, 1) * pick(random, 5, 100);
}

/// Returns whether any split fits.
bool agrees_with_brute_force(const Problem& problem, const PlanOptions& options) {
  const Plan plan = make_plan(problem, options);
  const double best = BruteForce(problem, options).best();
  CHECK(find_plan_fault(problem, plan).value_or("") == "");
  CHECK(std::ssize(plan.devices) == options.devices);
  CHECK(plan.fits == (best != kNotAllowed));
  if (plan.fits) {
    CHECK(plan.optimal);
    CHECK(plan.bottleneck() == doctest::Approx(best).epsilon(1e-9));
  }
  return plan.fits;
}

void compare_on_random_problems(unsigned seed, int rounds, const std::optional<TrainingOptions>& training) {
  std::mt19937 random(seed);
  const int chunks = training && training->schedule == ScheduleKind::interleaved ? training->chunks : 1;
  const bool automatic = training && training->recompute == Recompute::automatic;
  int fitted = 0;
  for (int round = 0; round < rounds; ++round) {
    const int layers = pick(random, 2, 8);
    PlanOptions options{.devices = pick(random, 1, std::min(4, layers / chunks)), .training = training};
    options.micro_batches = options.devices * pick(random, 1, 3);
    Problem problem = random_problem(random, layers, training);
    if (options.devices * chunks < layers && round % 3 == 0) {
      problem.may_start_stage.assign(layers, true);
      problem.may_start_stage[pick(random, 1, layers - 1)] = false;
    }
    add_random_devices(random, problem, options);
    options.objective = automatic || round % 2 == 0 ? Objective::time : Objective::memory;
    CAPTURE(round);
    fitted += agrees_with_brute_force(problem, options) ? 1 : 0;
  }
  CHECK(fitted > rounds / 4);
  CHECK(fitted < rounds);
}

}  // namespace

TEST_CASE("the chain solver is exact for costs that are not monotone, from exact costs or from bounds") {
  std::mt19937 random(5);
  for (int round = 0; round < 400; ++round) {
    const auto layers = static_cast<std::size_t>(pick(random, 1, 8));
    const int stages = pick(random, 1, static_cast<int>(layers));
    std::vector<double> costs(static_cast<std::size_t>(9 * 9 * 9));
    for (double& cost : costs) cost = pick(random, 0, 6) == 0 ? kNotAllowed : pick(random, 0, 50);
    const StageCost cost = [&](int stage, std::size_t begin, std::size_t end) {
      return costs[(((begin * 9) + end) * 9) + stage];
    };
    const auto worst_of = [&](const Split& split) {
      double worst = 0;
      for (int stage = 0; stage < stages; ++stage)
        worst = std::max(worst, cost(stage, split[stage], end_of_stage(split, stage, layers)));
      return worst;
    };
    double best = kNotAllowed;
    for_each_split(layers, stages, [&](const Split& split) { best = std::min(best, worst_of(split)); });
    ChainProblem problem{
        .layers = layers, .stages = stages, .reach = [&](std::size_t) { return layers; }, .bound = cost};
    if (round % 2 == 0) {
      problem.cost = cost;
      problem.bound = [&](int stage, std::size_t begin, std::size_t end) {
        return std::min(cost(stage, begin, end), 10.0 * static_cast<double>(end % 5));
      };
    }
    const std::optional<Split> split = solve_chain(problem);
    CAPTURE(round);
    CHECK((split ? worst_of(*split) : kNotAllowed) == best);
  }
}

TEST_CASE("inference plans are optimal") { compare_on_random_problems(6, 300, std::nullopt); }

TEST_CASE("training plans are optimal") {
  compare_on_random_problems(7, 80, TrainingOptions{});
  compare_on_random_problems(8, 50, TrainingOptions{.schedule = ScheduleKind::gpipe});
}

TEST_CASE("plans that recompute every layer are optimal") {
  compare_on_random_problems(9, 100, TrainingOptions{.recompute = Recompute::all});
}

TEST_CASE("the split and the layers to recompute are optimal together") {
  compare_on_random_problems(
      10, 150,
      TrainingOptions{.optimizer = Optimizer::sgd, .schedule = ScheduleKind::gpipe, .recompute = Recompute::automatic});
}

TEST_CASE("interleaved plans are optimal for the sum on each device") {
  compare_on_random_problems(11, 100, TrainingOptions{.schedule = ScheduleKind::interleaved});
}

TEST_CASE("with no device count, the plan has the fewest devices that fit") {
  std::mt19937 random(12);
  for (int round = 0; round < 100; ++round) {
    const auto training = round % 2 == 0 ? std::nullopt : std::optional(TrainingOptions{});
    const int layers = pick(random, 1, 7);
    const Problem problem = random_problem(random, layers, training);
    PlanOptions options{.devices = 1, .micro_batches = 4, .training = training};
    options.memory = {make_plan(problem, options).peak_memory * pick(random, 40, 110) / 100};
    while (options.devices <= layers && BruteForce(problem, options).best() == kNotAllowed) ++options.devices;
    const int fewest = std::exchange(options.devices, 0);
    const Plan plan = make_plan(problem, options);
    CAPTURE(round);
    CHECK(plan.fits == (fewest <= layers));
    if (plan.fits) CHECK(std::ssize(plan.stages) == fewest);
  }
}

TEST_CASE("the optimal split is never fuller than the greedy one on as many devices") {
  std::mt19937 random(13);
  for (int round = 0; round < 150; ++round) {
    const Problem problem = random_problem(random, pick(random, 4, 9));
    PlanOptions options{.devices = pick(random, 1, 4)};
    options.memory = {make_plan(problem, options).peak_memory * pick(random, 90, 150) / 100};
    options.solver = Solver::greedy;
    const Plan greedy = make_plan(problem, options);
    options.solver = Solver::optimal;
    options.devices = static_cast<int>(greedy.stages.size());
    CAPTURE(round);
    CHECK(find_plan_fault(problem, greedy).value_or("") == "");
    CHECK(make_plan(problem, options).peak_memory <= greedy.peak_memory);
  }
}

}  // namespace pipefit::testing
