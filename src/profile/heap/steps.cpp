#include "profile/heap/steps.h"

#include <cstdint>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "profile/heap/layout.h"
#include "profile/heap/least_memory.h"

namespace pipefit::heap {
namespace {

/// The operation's inputs, with each seam that the set computes replaced by what it is computed from.
std::vector<VariableId> stored_inputs(const Profile& profile, const DataFlow& flow, const OperationSet& set,
                                      const Operation& operation) {
  std::vector<VariableId> inputs;
  std::vector<VariableId> seams;
  const auto sort_out = [&](const std::vector<VariableId>& list) {
    for (const VariableId input : list) {
      if (!is_seam_result(profile, flow, input) || !set.contains(flow.producer(input))) {
        inputs.push_back(input);
      } else if (std::ranges::find(seams, input) == seams.end()) {
        seams.push_back(input);
      }
    }
  };
  inputs.reserve(operation.inputs.size() + operation.touched.size());
  sort_out(operation.inputs);
  sort_out(operation.touched);
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows.
  for (std::size_t next = 0; next < seams.size(); ++next)
    sort_out(profile.operations[flow.producer(seams[next])].inputs);
  return inputs;
}

/// A fusion that was stored for the sake of several readers joins the one that a cut leaves it.
void fuse_again(const Profile& profile, const DataFlow& flow, const OperationSet& set,
                const std::unordered_set<VariableId>& candidates, std::vector<Step>& steps) {
  std::unordered_map<VariableId, std::vector<std::size_t>> readers;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    for (const VariableId input : steps[index].inputs) {
      if (!candidates.contains(input)) continue;
      std::vector<std::size_t>& known = readers[input];
      if (known.empty() || known.back() != index) known.push_back(index);
    }
  }
  const auto is_fusion = [&](const Step& step) {
    const Operation& operation = profile.operations[step.operation];
    return (operation.type == "fusion" || operation.type == kSeamType) && operation.outputs.size() == 1;
  };
  for (Step& step : steps) {
    if (!is_fusion(step)) continue;
    const VariableId output = profile.operations[step.operation].outputs.front();
    const auto found = readers.find(output);
    if (found == readers.end() || found->second.size() != 1 || !is_fusion(steps[found->second.front()]) ||
        profile.variables[output].is_result || !set.contains_all(flow.consumers(output))) {
      continue;
    }
    std::vector<VariableId>& inputs = steps[found->second.front()].inputs;
    std::erase(inputs, output);
    inputs.insert(inputs.end(), step.inputs.begin(), step.inputs.end());
    step.operation = {};
  }
  std::erase_if(steps, [](const Step& step) { return !step.operation.valid(); });
}

/// Runs each step as soon as its inputs are there; ties keep the order of the whole program.
std::vector<Step> in_breadth_first_order(const DataFlow& flow, std::vector<Step> steps) {
  std::vector<std::uint32_t> waiting(steps.size());
  std::vector<std::vector<std::uint32_t>> readers(steps.size());
  std::vector<std::uint32_t> order;
  for (std::uint32_t index = 0; index < steps.size(); ++index) {
    const auto earlier = std::span(steps).first(index);
    for (const VariableId input : steps[index].inputs) {
      const auto producer = std::ranges::lower_bound(earlier, flow.producer(input), {}, &Step::operation);
      if (producer == earlier.end() || producer->operation != flow.producer(input)) continue;
      readers[producer - earlier.begin()].push_back(index);
      ++waiting[index];
    }
    if (waiting[index] == 0) order.push_back(index);
  }
  std::vector<Step> schedule;
  for (std::size_t next = 0; next < order.size(); ++next) {
    schedule.push_back(std::move(steps[order[next]]));
    for (const std::uint32_t reader : readers[order[next]]) {
      if (--waiting[reader] == 0) order.push_back(reader);
    }
  }
  return schedule;
}

}  // namespace

std::vector<Step> steps_of(const Profile& profile, const DataFlow& flow, const OperationSet& set, StageOrder order) {
  std::vector<Step> steps;
  std::unordered_set<VariableId> behind_cut;
  steps.reserve(set.operations().size());
  for (const OperationId id : set.operations()) {
    const Operation& operation = profile.operations[id];
    const bool makes_seam = operation.outputs.size() == 1 && is_seam_result(profile, flow, operation.outputs.front());
    if (makes_seam && set.contains_all(flow.consumers(operation.outputs.front()))) continue;
    steps.push_back({.operation = id, .inputs = stored_inputs(profile, flow, set, operation)});
    if (!makes_seam) continue;
    behind_cut.insert(steps.back().inputs.begin(), steps.back().inputs.end());
    if (profile.variables[operation.outputs.front()].storage.valid()) steps.back().inputs.clear();
  }
  if (set.is_whole() || order == StageOrder::as_whole) return steps;
  if (!behind_cut.empty()) fuse_again(profile, flow, set, behind_cut, steps);
  return order == StageOrder::breadth_first ? in_breadth_first_order(flow, std::move(steps))
                                            : in_least_memory_order(profile, flow, set, std::move(steps));
}

}  // namespace pipefit::heap
