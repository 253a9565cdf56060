#include <doctest/doctest.h>

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "pipefit/solve/graph_split.h"
#include "support/workload.h"

namespace pipefit::testing {
namespace {

using OperationSets = std::vector<std::vector<OperationId>>;

constexpr double kDoesNotFit = std::numeric_limits<double>::infinity();

struct SmallModel {
  Profile profile{.name = "model", .format = "onnx"};
  std::vector<std::pair<int, int>> edges;

  [[nodiscard]] Layering one_layer() const {
    Layering layering;
    layering.layer_of.assign(profile.operations.size(), layering.layers.add({.operations = all_operations(profile)}));
    return layering;
  }
};

/// Every operation depends on the input. Some share a weight, and some results are views.
SmallModel random_model(std::mt19937& random, Allocation allocation) {
  SmallModel model;
  Profile& profile = model.profile;
  profile.allocation = allocation;
  const auto size = [&] { return static_cast<Bytes>(64 * (1 + (random() % 20))); };
  const VariableId input = profile.variables.add({.role = Role::input, .bytes = size()});
  VariableId weight = profile.variables.add({.role = Role::weights, .bytes = size()});
  const auto count = static_cast<int>(3 + (random() % 4));
  for (int id = 0; id < count; ++id) {
    Operation operation{.work = {.flops = static_cast<double>(size())}};
    for (int from = 0; from < id; ++from) {
      if (random() % 5 >= 2) continue;
      operation.inputs.push_back(profile.operations[OperationId(from)].outputs.front());
      model.edges.emplace_back(from, id);
    }
    if (operation.inputs.empty()) operation.inputs.push_back(input);
    Variable output{.bytes = size(), .is_result = id + 1 == count};
    if (random() % 5 == 0) {
      output.storage = operation.inputs.front();
      output.bytes = profile.variables[output.storage].bytes;
    }
    if (random() % 4 != 0) weight = profile.variables.add({.role = Role::weights, .bytes = size()});
    operation.inputs.push_back(weight);
    operation.outputs.push_back(profile.variables.add(output));
    profile.operations.add(operation);
  }
  derive_liveness(profile);
  return model;
}

double bottleneck_of(const StageModel& model, const GraphSplitRequest& request, const OperationSets& stages) {
  double bottleneck = 0;
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    if (stages[stage].empty()) return kDoesNotFit;
    const Device& device = request.devices[stage];
    const Bytes used =
        model.memory(stages[stage], request.in_flight.empty() ? 1 : request.in_flight[stage]).fullest_tile;
    if (used > device.memory.value_or(used)) return kDoesNotFit;
    bottleneck = std::max(bottleneck, request.objective == Objective::time ? model.time(stages[stage], device)
                                                                           : static_cast<double>(used));
  }
  return bottleneck;
}

OperationSets sets_of(const GraphSplit& split) {
  OperationSets sets;
  for (const GraphStage& stage : split.stages) sets.push_back(stage.operations);
  return sets;
}

GraphSplitRequest random_request(std::mt19937& random) {
  GraphSplitRequest request{.objective = random() % 2 == 0 ? Objective::time : Objective::memory};
  for (std::size_t count = 2 + (random() % 2); count > 0; --count) {
    const auto speed = static_cast<double>(1 + (random() % 2));
    request.devices.push_back({.flops = speed, .float32_flops = speed, .memory_bandwidth = 1e9, .link_bandwidth = 4});
    if (random() % 2 == 0) request.devices.back().memory = static_cast<Bytes>(2000 + (random() % 4000));
  }
  return request;
}

/// Adds a backward pass and training state. Stage s of n has n - s micro-batches in flight.
void train(SmallModel& small, GraphSplitRequest& request) {
  for (Variable& variable : small.profile.variables) {
    variable.float_bits = 32;
    variable.elements = variable.bytes / 4;
  }
  Layering layering = small.one_layer();
  add_training(small.profile, layering, {.optimizer = Optimizer::sgd});
  for (Device& device : request.devices) {
    request.in_flight.push_back(static_cast<int>(request.devices.size() - request.in_flight.size()));
    if (device.memory) *device.memory *= 3;
  }
}

TEST_CASE(
    "cuts between operations reach the optimum of brute force, on mixed devices, for both objectives and in training") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    SmallModel small = random_model(random, trial % 4 == 0 ? Allocation::heap : Allocation::on_demand);
    GraphSplitRequest request = random_request(random);
    const std::size_t forward_operations = small.profile.operations.size();
    if (trial % 3 == 0) train(small, request);
    const StageModel model(small.profile);
    double best = kDoesNotFit;
    const auto try_assignment = [&](const std::vector<int>& stage_of) {
      OperationSets sets(request.devices.size());
      for (const OperationId id : small.profile.operations.ids()) {
        const OperationId forward = small.profile.operations[id].forward;
        sets[stage_of[(forward.valid() ? forward : id).index()]].push_back(id);
      }
      best = std::min(best, bottleneck_of(model, request, sets));
    };
    for_each_assignment(forward_operations, static_cast<int>(request.devices.size()), small.edges, try_assignment);
    const GraphSplit split = split_graph(model, small.one_layer(), request);
    REQUIRE(split.stages.size() == request.devices.size());
    const double found = bottleneck_of(model, request, sets_of(split));
    if (best == kDoesNotFit) continue;
    CHECK(found == doctest::Approx(best));
    CHECK(split.optimal);
  }
}

TEST_CASE("however soon the search stops, the split is no worse than the one given") {
  std::mt19937 random(5);
  for (int trial = 0; trial < 30; ++trial) {
    const SmallModel small = random_model(random, Allocation::on_demand);
    const StageModel model(small.profile);
    GraphSplitRequest request{.objective = Objective::memory, .devices = {{}, {}}};
    request.incumbent = sets_of(split_graph(model, small.one_layer(), request));
    const double best = bottleneck_of(model, request, request.incumbent);
    request.time_limit = 1e-9;
    const GraphSplit split = split_graph(model, small.one_layer(), request);
    CHECK(bottleneck_of(model, request, sets_of(split)) == best);
    CHECK(split.lower_bound.value_or(best) <= best);
  }
}

TEST_CASE("an operation that only prepares a weight stays with its reader") {
  SmallModel small;
  Profile& profile = small.profile;
  const VariableId input = profile.variables.add({.role = Role::input, .bytes = 1});
  const VariableId weight = profile.variables.add({.role = Role::weights, .bytes = 100});
  const VariableId transposed = profile.variables.add({.bytes = 100});
  const VariableId hidden = profile.variables.add({.bytes = 1});
  profile.operations.add({.inputs = {weight}, .outputs = {transposed}});
  profile.operations.add({.inputs = {input}, .outputs = {hidden}});
  profile.operations.add({.inputs = {hidden, transposed}});
  const GraphSplit split =
      split_graph(StageModel(profile), small.one_layer(), {.objective = Objective::memory, .devices = {{}, {}}});
  CHECK(sets_of(split) == OperationSets{{OperationId(1)}, {OperationId(0), OperationId(2)}});
  CHECK(fails_with("cannot be cut into 3 stages", [&] {
    split_graph(StageModel(profile), small.one_layer(), {.objective = Objective::memory, .devices = {{}, {}, {}}});
  }));
}

TEST_CASE("operations that only define constants do not stand in the way of a proof") {
  SmallModel small;
  Profile& profile = small.profile;
  VariableId hidden = profile.variables.add({.role = Role::input, .bytes = 1});
  for (int step = 0; step < 41; ++step) {
    profile.operations.add({.type = "Constant"});
    const VariableId shape = profile.variables.add({.bytes = 1});
    profile.operations.add({.inputs = {profile.variables.add({.bytes = 1, .always_live = true})}, .outputs = {shape}});
    const VariableId weight = profile.variables.add({.role = Role::weights, .bytes = 1000});
    const VariableId next = profile.variables.add({.bytes = 10});
    profile.operations.add({.inputs = {std::exchange(hidden, next), shape, weight}, .outputs = {next}});
  }
  CHECK(split_graph(StageModel(profile), small.one_layer(), {.objective = Objective::memory, .devices = {{}, {}, {}}})
            .optimal);
}

}  // namespace
}  // namespace pipefit::testing
