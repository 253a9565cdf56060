#include "pipefit/stage/stage_model.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <map>
#include <set>

#include "pipefit/stage/range_table.h"
#include "pipefit/stage/recompute.h"
#include "support/files.h"
#include "support/random_models.h"

namespace pipefit::testing {
namespace {

MemoryUse memory_of(const Problem& problem, std::size_t begin, std::size_t end, int in_flight = 1) {
  return StageModel(problem.profile).memory(operations_of(problem.layering, begin, end), in_flight);
}

/// Runs a forward stage as an interpreter would: at each step, adds up the buffers that something still refers to.
Bytes interpret(const Profile& profile, const std::vector<OperationId>& stage) {
  std::set<VariableId> leaves;
  for (const OperationId id : profile.operations.ids()) {
    if (std::ranges::find(stage, id) == stage.end())
      leaves.insert(profile.operations[id].inputs.begin(), profile.operations[id].inputs.end());
  }
  std::map<VariableId, VariableId> buffer_of;
  std::set<VariableId> pinned;
  for (const OperationId id : stage) {
    for (const VariableId input : profile.operations[id].inputs) {
      if (buffer_of.try_emplace(input, input).second) pinned.insert(input);
    }
    const VariableId output = profile.operations[id].outputs.front();
    const Variable& variable = profile.variables[output];
    if (variable.is_result) leaves.insert(output);
    buffer_of[output] = variable.storage.valid() && !leaves.contains(output) ? buffer_of.at(variable.storage) : output;
  }
  Bytes peak = 0;
  std::set<VariableId> made;
  for (std::size_t step = 0; step < stage.size(); ++step) {
    const VariableId output = profile.operations[stage[step]].outputs.front();
    made.insert(output);
    if (leaves.contains(output)) pinned.insert(output);
    std::set<VariableId> held = pinned;
    held.insert(buffer_of[output]);
    for (std::size_t later = step; later < stage.size(); ++later) {
      for (const VariableId input : profile.operations[stage[later]].inputs) {
        if (made.contains(input)) held.insert(buffer_of[input]);
      }
    }
    Bytes bytes = 0;
    for (const VariableId buffer : held) bytes += profile.variables[buffer].bytes;
    peak = std::max(peak, bytes);
  }
  return peak;
}

Bytes state_of_one_weight(TrainingOptions options) {
  const MemoryUse use = memory_of(like_layers(1, 4000, 8, 8, options), 0, 1);
  return use.roles[Role::weights] + use.roles[Role::gradients] + use.roles[Role::optimizer_state];
}

}  // namespace

TEST_CASE("a stage holds its weights, its input, and activations at their peak") {
  const Problem problem = like_layers(3, 1000, 400, 100);
  CHECK(memory_of(problem, 0, 1).total == 1000 + 100 + 400 + 100);
  CHECK(memory_of(problem, 0, 3).total == 3000 + 100 + 400 + 100);
  CHECK(memory_of(problem, 0, 3).roles[Role::weights] == 3000);
}

TEST_CASE("a tied weight counts once in a stage, and in each stage that reads it") {
  ModelMaker maker;
  const VariableId tied = maker.weight(1000);
  maker.next_layer();
  const VariableId first = maker.operation({maker.input(8), tied}, 8);
  maker.next_layer();
  const Problem problem = maker.finish(maker.operation({first, tied}, 8));
  CHECK(memory_of(problem, 0, 2).roles[Role::weights] == 1000);
  CHECK(memory_of(problem, 0, 1).roles[Role::weights] == 1000);
  CHECK(memory_of(problem, 1, 2).roles[Role::weights] == 1000);
}

TEST_CASE("a stage that starts a layer earlier can be smaller") {
  ModelMaker maker;
  maker.next_layer();
  const VariableId wide = maker.operation({maker.input(10)}, 500);
  maker.next_layer();
  const Problem problem = maker.finish(maker.operation({maker.operation({wide}, 10)}, 600));
  CHECK(memory_of(problem, 1, 2).total == 500 + 10 + 600);
  CHECK(memory_of(problem, 0, 2).total == 10 + 10 + 600);
}

TEST_CASE("a tensor that passes a stage by is neither held nor sent by it") {
  ModelMaker maker;
  maker.next_layer();
  const VariableId skip = maker.operation({maker.input(10)}, 700);
  const VariableId narrow = maker.operation({skip}, 20);
  maker.next_layer();
  const VariableId middle = maker.operation({narrow}, 30);
  maker.next_layer();
  const Problem problem = maker.finish(maker.operation({middle, skip}, 40));
  const StageModel model(problem.profile);
  CHECK(memory_of(problem, 1, 2).total == 50);
  CHECK(model.traffic(operations_of(problem.layering, 0, 1)).out == 720);
  CHECK(model.traffic(operations_of(problem.layering, 2, 3)).in == 730);
  CHECK(model.time(operations_of(problem.layering, 1, 2), Device{.link_bandwidth = 10}) == doctest::Approx(1 + 5));
}

TEST_CASE("the roofline takes the slower of arithmetic and memory traffic") {
  Problem problem = like_layers(1, 4, 4, 4);
  problem.profile.operations[OperationId(0)].work = {.flops = 600, .bytes_moved = 10};
  problem.profile.operations[OperationId(1)].work = {.flops = 100, .bytes_moved = 40};
  const StageModel model(problem.profile);
  const Device device{.flops = 1000, .float32_flops = 100, .memory_bandwidth = 10};
  CHECK(model.time(all_operations(problem.profile), device) == doctest::Approx(6 + 4));
  CHECK(model.time_origin() == Origin::estimated);
}

TEST_CASE("any set of operations costs what an interpreter would allocate") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const Problem problem = random_problem(random, pick(random, 1, 5));
    std::vector<OperationId> stage = all_operations(problem.profile);
    std::erase_if(stage, [&](OperationId id) { return id.index() > 0 && pick(random, 0, 3) == 0; });
    CAPTURE(round);
    CHECK(StageModel(problem.profile).memory(stage).total == interpret(problem.profile, stage));
  }
}

TEST_CASE("a stage grown a layer at a time costs what the same operations cost as a set") {
  std::mt19937 random(2);
  for (int round = 0; round < 120; ++round) {
    const auto training =
        round % 2 == 0 ? std::nullopt : std::optional(TrainingOptions{.zero = round % 4, .data_parallel = 2});
    const Problem problem = random_problem(random, pick(random, 1, 6), training);
    const StageModel model(problem.profile);
    const RangeTable table(model, problem.layering, [](std::size_t, std::size_t, Bytes) { return true; });
    for (std::size_t begin = 0; begin < problem.layering.layers.size(); ++begin) {
      REQUIRE(table.reach(begin) == problem.layering.layers.size());
      for (std::size_t end = begin + 1; end <= table.reach(begin); ++end) {
        const std::vector<OperationId> operations = operations_of(problem.layering, begin, end);
        const MemoryUse use = model.memory(operations);
        CAPTURE(round);
        CHECK(table.at(begin, end).memory == use.total);
        CHECK(table.at(begin, end).stash == use.stash);
        CHECK(table.at(begin, end).untimed_transfer == model.traffic(operations).untimed);
      }
    }
  }
}

TEST_CASE("training state takes the well-known bytes for each parameter") {
  CHECK(state_of_one_weight({.optimizer = Optimizer::sgd}) == 8 * 1000);
  CHECK(state_of_one_weight({.optimizer = Optimizer::momentum}) == 12 * 1000);
  CHECK(state_of_one_weight({.optimizer = Optimizer::adam}) == 16 * 1000);
  CHECK(state_of_one_weight({.precision = Precision::bf16}) == 8 * 1000);
  CHECK(state_of_one_weight({.precision = Precision::mixed}) == (2 + 2 + 12) * 1000);
}

TEST_CASE("each ZeRO level divides one more kind of state") {
  const auto state = [](int level) {
    return state_of_one_weight({.precision = Precision::mixed, .zero = level, .data_parallel = 4});
  };
  CHECK(state(1) == 2000 + 2000 + 3000);
  CHECK(state(2) == 2000 + 500 + 3000);
  CHECK(state(3) == 500 + 500 + 3000);
}

TEST_CASE("each micro-batch in flight adds one stash") {
  const Problem problem = like_layers(4, 1000, 400, 100, TrainingOptions{});
  CHECK(memory_of(problem, 1, 3).stash == 2 * (100 + 400));
  CHECK(memory_of(problem, 1, 3, 4).total == memory_of(problem, 1, 3).total + (3 * 1000));
}

TEST_CASE("a recomputed layer stashes only its input") {
  const Problem problem = like_layers(4, 1000, 400, 100, TrainingOptions{});
  const StageModel model(problem.profile);
  const RecomputeCosts costs = recompute_costs(model, problem.layering, operations_of(problem.layering, 1, 3));
  const std::vector<LayerId> both = {LayerId(1), LayerId(2)};
  CHECK(costs.memory(std::span(both).first(1), 4).stash == 100 + 100 + 400);
  CHECK(costs.memory(both, 4).stash == 100 + 100);
  CHECK(costs.memory(both, 8).total - costs.memory(both, 4).total == 4 * 200);
  CHECK(costs.memory({}, 4) == memory_of(problem, 1, 3, 4));
}

TEST_CASE("a device preset is found however it is spelled") {
  CHECK(find_device("RTX 4090").name == "rtx-4090");
  CHECK(find_device("IPU_Mk2").memory == 638'976);
  CHECK(fails_with("h100", [] { find_device("h1000"); }));
}

}  // namespace pipefit::testing
