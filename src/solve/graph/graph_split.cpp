#include "pipefit/solve/graph_split.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/failure.h"
#include "cost/memory/allocator.h"
#include "pipefit/core/text.h"
#include "solve/graph/precedence.h"
#include "solve/graph/search.h"

namespace pipefit {
namespace graph_search {
namespace {

constexpr double kWorkloadSeconds = 60;
constexpr double kModelSeconds = 3;  // A model's search seldom ends in a proof, and finds its best split early.
constexpr double kRounding = 1e-12;  // Between two orders of summing a stage.
constexpr double kLeastChainSeconds = 0.5;
constexpr std::size_t kMostChainCuts = 2048;
constexpr std::size_t kMostDeviceStates = 20'000;
constexpr std::size_t kStepsAroundCut = 3;

double cost_of_split(const StageModel& model, const GraphSplitRequest& request, std::span<const GraphStage> stages) {
  double cost = stages.empty() ? kImpossible : 0;
  for (const GraphStage& stage : stages) cost = std::max(cost, true_cost(model, request, stage));
  return cost;
}

void offer(const StageModel& model, const GraphSplitRequest& request, std::vector<GraphStage> stages, Bounds& bounds) {
  const double cost = cost_of_split(model, request, stages);
  if (!bounds.stages.empty() && cost >= bounds.upper) return;
  bounds.stages = std::move(stages);
  bounds.upper = cost;
}

/// A split to fall back on, however soon the search is stopped. Empty if there are too few units.
std::vector<GraphStage> plain_split(const GraphCosts& costs) {
  std::vector<Unit> units(costs.graph().size());
  std::iota(units.begin(), units.end(), 0);
  if (costs.hosts() > 0) return {costs.stage_of(units, costs.host_slot())};
  if (units.size() < costs.accelerators() && !costs.may_leave_devices_empty()) return {};
  const std::size_t count = std::min(units.size(), costs.accelerators());
  std::vector<GraphStage> stages;
  for (std::size_t slot = 0; slot < count; ++slot) {
    const std::size_t first = units.size() * slot / count;
    stages.push_back(
        costs.stage_of(std::span(units).subspan(first, (units.size() * (slot + 1) / count) - first), slot));
  }
  return stages;
}

std::vector<std::size_t> positions_around_cuts(const UnitGraph& graph, std::span<const GraphStage> stages,
                                               std::size_t stride) {
  std::vector<std::size_t> positions;
  std::size_t cut = 0;
  for (const GraphStage& stage : stages) {
    for (const OperationId id : stage.operations) cut += graph.members[graph.unit_of[id]].front() == id ? 1 : 0;
    for (std::size_t offset = 0; offset <= kStepsAroundCut * stride; offset += stride) {
      positions.insert(positions.end(), {cut - std::min(cut, offset), std::min(cut + offset, graph.size())});
    }
  }
  return positions;
}

std::vector<std::size_t> positions_throughout(const UnitGraph& graph) {
  std::vector<std::size_t> positions;
  const std::size_t stride = (graph.size() / kMostChainCuts) + 1;
  for (std::size_t position = 0; position < graph.size(); position += stride) positions.push_back(position);
  return positions;
}

/// The clocks of one call: the chain searches get a moment even under the shortest limit.
struct Deadlines {
  explicit Deadlines(double seconds) : chain(std::max(seconds, kLeastChainSeconds)), proof(seconds) {}
  Deadline chain;
  Deadline proof;
};

void search_workload(const GraphCosts& costs, const Deadlines& deadlines, bool proves, Bounds& bounds) {
  const double proven = bounds.lower;
  bounds.lower = std::max(bounds.lower, weight_bound(costs));
  search_chain(costs, positions_throughout(costs.graph()), deadlines.chain, bounds);
  search_ideals(costs, deadlines.proof, bounds);
  if (!proves) bounds.lower = proven;
}

Bounds solve_workload(const StageModel& model, const GraphSplitRequest& request, const Deadlines& deadlines,
                      Bounds bounds) {
  const MemoryLowerBound least_bytes(model);
  Precedence precedence = placement_precedence(model);
  UnitGraph graph = contract(precedence);
  const bool leaves_may_move = !request.use_every_device;
  if (leaves_may_move) absorb_idle_leaves(model, false, precedence, graph);
  const GraphCosts costs(model, request, graph, least_bytes);
  offer(model, request, plain_split(costs), bounds);

  // Leaves that take memory might not fit beside their neighbours. Without that memory the search gives a lower
  // bound, which is the optimum if its split fits after all; with it, the search gives a split that fits.
  UnitGraph trimmed = graph;
  const auto leaves = leaves_may_move && request.objective == Objective::time
                          ? absorb_idle_leaves(model, true, precedence, trimmed)
                          : std::vector<OperationId>{};
  if (!leaves.empty()) {
    MemoryLowerBound lighter = least_bytes;
    for (const OperationId leaf : leaves) lighter.resident[leaf] = 0;
    Bounds relaxed = bounds;
    search_workload(GraphCosts(model, request, trimmed, lighter), deadlines, true, relaxed);
    bounds.lower = relaxed.lower;
    if (cost_of_split(model, request, relaxed.stages) < kImpossible) return relaxed;
    search_workload(GraphCosts(model, request, trimmed, least_bytes), deadlines, false, bounds);
  }
  if (!bounds.closed()) search_workload(costs, deadlines, true, bounds);
  return bounds;
}

/// The best split of the units in their order. Moving the cuts in ever smaller steps is for a heap, where each stage
/// is costed on its own and a good split prunes the rest, and for more units than can all be tried.
void improve_in_order(const StageModel& model, const GraphCosts& costs, const Deadline& deadline, Bounds& bounds) {
  const UnitGraph& graph = costs.graph();
  const auto move_cuts = [&](std::size_t stride) {
    for (; stride > 0; stride /= 3)
      search_chain(costs, positions_around_cuts(graph, bounds.stages, stride), deadline, bounds);
  };
  if (model.allocator().is_compiled()) move_cuts(graph.size() / (costs.accelerators() * 2 * kStepsAroundCut));
  search_chain(costs, positions_throughout(graph), deadline, bounds);
  move_cuts(graph.size() / kMostChainCuts);
}

Bounds solve_model(const StageModel& model, const Layering& layering, const GraphSplitRequest& request,
                   const Deadlines& deadlines, Bounds bounds) {
  const UnitGraph graph = contract(model_precedence(model, layering));
  const MemoryLowerBound least_bytes(model);
  const GraphCosts summed(model, request, graph, least_bytes);
  const GraphCosts modelled(model, request, graph, least_bytes, GraphCosts::Check::stage_model);
  offer(model, request, plain_split(summed), bounds);
  bounds.lower = weight_bound(summed);

  // Sums never overstate a stage, so what they prove holds. Returns whether the stage model agrees with their split.
  const auto search_by_sums = [&](const auto& search) {
    Bounds relaxed = bounds;
    search(relaxed);
    bounds.lower = relaxed.lower;
    offer(model, request, std::move(relaxed.stages), bounds);
    const bool agrees = bounds.upper <= relaxed.upper * (1 + kRounding);
    if (agrees && relaxed.closed()) bounds.lower = bounds.upper;
    return agrees;
  };
  const bool sums_suffice = search_by_sums(
      [&](Bounds& relaxed) { search_chain(summed, positions_throughout(graph), deadlines.chain, relaxed); });
  if (!sums_suffice) improve_in_order(model, modelled, deadlines.chain, bounds);
  if (!search_by_sums([&](Bounds& relaxed) { search_ideals(summed, deadlines.proof, relaxed); })) {
    search_ideals(modelled, deadlines.proof, bounds);
  }
  if (modelled.bound_failed()) bounds.lower = std::min(bounds.lower, weight_bound(summed));
  return bounds;
}

Bounds solve_graph(const StageModel& model, const Layering& layering, const GraphSplitRequest& request,
                   const Deadlines& deadlines) {
  Bounds bounds;
  std::vector<GraphStage> incumbent;
  incumbent.reserve(request.incumbent.size());
  for (const auto& operations : request.incumbent) incumbent.push_back({operations, false, incumbent.size()});
  offer(model, request, std::move(incumbent), bounds);
  if (model.rules().additive) return solve_workload(model, request, deadlines, std::move(bounds));
  return solve_model(model, layering, request, deadlines, std::move(bounds));
}

void check_devices(const Profile& profile, const GraphSplitRequest& request) {
  if (request.devices.empty() && request.host_devices <= 0) {
    throw failure("no_devices", {profile.name});
  }
  const auto hosts = std::min(static_cast<std::size_t>(request.host_devices), profile.operations.size());
  if ((request.devices.size() + 1) * (hosts + 1) > kMostDeviceStates) {
    throw Error(fmt::format("{}: {} accelerators and {} CPUs are too many to search", profile.name,
                            request.devices.size(), request.host_devices),
                fmt::format("keep (accelerators + 1) x (CPUs + 1) within {}", kMostDeviceStates));
  }
  const auto needs_host = std::ranges::find_if(profile.operations, &Operation::host_only);
  if (request.host_devices <= 0 && needs_host != profile.operations.end()) {
    throw Error(fmt::format("{}: {} cannot run on an accelerator, and there is no CPU", profile.name,
                            printable(needs_host->name)),
                "set maxCPUs to 1 or more");
  }
}

}  // namespace
}  // namespace graph_search

GraphSplit split_graph(const StageModel& model, const Layering& layering, const GraphSplitRequest& request) {
  using namespace graph_search;
  const Profile& profile = model.profile();
  check_devices(profile, request);
  const double usual_seconds = model.rules().additive ? kWorkloadSeconds : kModelSeconds;
  const Deadlines deadlines(request.time_limit > 0 ? request.time_limit : usual_seconds);
  Bounds bounds = solve_graph(model, layering, request, deadlines);
  if (bounds.stages.empty()) {
    throw failure("too_few_units", {profile.name, request.devices.size()});
  }
  GraphSplit split{
      .stages = std::move(bounds.stages), .optimal = bounds.closed(), .out_of_time = deadlines.proof.passed()};
  if (!split.optimal) split.lower_bound = bounds.lower;
  if (bounds.upper < kImpossible) return split;

  // Nothing was found that fits. The least memory that would do is the most useful thing to show.
  GraphSplitRequest unlimited = request;
  unlimited.objective = Objective::memory;
  for (Device& device : unlimited.devices) device.memory.reset();
  Bounds smallest = solve_graph(model, layering, unlimited, deadlines);
  split = {.stages = std::move(smallest.stages), .out_of_time = deadlines.proof.passed()};
  if (request.objective == Objective::memory) {
    split.optimal = smallest.closed();
    if (!split.optimal) split.lower_bound = smallest.lower;
  } else if (!bounds.closed()) {
    split.lower_bound = bounds.lower;
  }
  return split;
}

}  // namespace pipefit
