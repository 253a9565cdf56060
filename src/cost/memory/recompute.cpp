#include "pipefit/stage/recompute.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "cost/memory/allocator.h"
#include "cost/memory/holding.h"

namespace pipefit {
namespace {

constexpr auto kForward = static_cast<std::size_t>(Phase::forward);
constexpr auto kBackward = static_cast<std::size_t>(Phase::backward);

/// Whether a forward tensor is read by a layer other than the one that makes it.
bool enters_a_layer(const StageModel& model, const Layering& layering, VariableId id) {
  const OperationId producer = model.flow().producer(id);
  if (!producer.valid()) return model.profile().variables[id].role != Role::scratch;
  return model.profile().operations[producer].phase == Phase::forward &&
         std::ranges::any_of(model.flow().consumers(id), [&](OperationId consumer) {
           return layering.layer_of[consumer] != layering.layer_of[producer];
         });
}

/// For each variable, the end of its use by the forward operations that run again; 0 if they do not use it.
std::vector<std::uint32_t> rerun_uses(const StageModel& model, const HeldVariables& held,
                                      const std::vector<bool>& inner) {
  const auto& [timeline, variables, holdings] = held;
  std::unordered_map<VariableId, std::size_t> entry_of;
  for (std::size_t entry = 0; entry < variables.size(); ++entry) entry_of[variables[entry].id] = entry;
  std::vector<std::uint32_t> until(variables.size());
  for (std::uint32_t end = timeline.passes[kForward].end; end > 0; --end) {
    const Operation& operation = model.profile().operations[timeline.at[end - 1]];
    const auto is_wanted = [&](VariableId id) {
      const std::size_t entry = entry_of.at(id);
      return inner[entry] && (holdings[entry].stash || until[entry] > 0);
    };
    if (!model.rules().reruns_whole_layer && std::ranges::none_of(operation.outputs, is_wanted)) continue;
    for (const auto* list : {&operation.outputs, &operation.inputs, &operation.touched}) {
      for (const VariableId id : *list) {
        const std::size_t entry = entry_of.at(id);
        if (list == &operation.outputs && !inner[entry]) continue;
        until[entry] = std::max(until[entry], end);
        const std::uint32_t storage = variables[entry].storage;
        if (inner[entry] && holdings[entry].shares && storage != kNoPosition)
          until[storage] = std::max(until[storage], until[entry]);
      }
    }
  }
  return until;
}

/// One layer while the timeline is walked.
struct RemadeLayer {
  Bytes saved = 0;
  Bytes remade = 0;  ///< The saved tensors that exist at this position, if the layer is recomputed.
  Bytes rerun_peak = 0;
  Bytes working = 0;
  bool backward_began = false;
};

}  // namespace

MemoryUse RecomputeCosts::memory(std::span<const LayerId> recomputed, int in_flight) const {
  if (recomputed.empty()) return with_waiting_stash(plain, in_flight);
  MemoryUse use = resident;
  use.resident = use.total;
  use.stash = stash;
  Bytes most_working = working;
  for (const LayerCost& cost : layers) {
    if (!std::ranges::binary_search(recomputed, cost.layer)) continue;
    use.stash -= cost.saved;
    most_working = std::max(most_working, cost.working);
  }
  charge(use, Role::activations, checked_add(checked_multiply(in_flight, use.stash), most_working));
  return use;
}

RecomputeCosts recompute_costs(const StageModel& model, const Layering& layering,
                               std::span<const OperationId> operations) {
  const Profile& profile = model.profile();
  const HeldVariables held(model, operations);
  const auto& [timeline, variables, holdings] = held;

  RecomputeCosts costs{.plain = model.memory(operations), .resident = model.overhead()};
  std::vector<bool> inner(variables.size());
  for (std::size_t entry = 0; entry < variables.size(); ++entry) {
    const auto& [id, uses, storage] = variables[entry];
    inner[entry] = uses.produced < timeline.passes[kForward].end && !enters_a_layer(model, layering, id) &&
                   !profile.variables[id].is_result;
  }
  const std::vector<std::uint32_t> rerun_until = rerun_uses(model, held, inner);

  EventStream unstashed;
  EventStream passing;      // The saved tensors, while the first forward pass needs them.
  EventStream temporaries;  // Of the second.
  std::vector<Bytes> made_at(operations.size());
  std::vector<Bytes> freed_after(operations.size());
  for (std::size_t entry = 0; entry < holdings.size(); ++entry) {
    const Holding& holding = holdings[entry];
    const auto& [id, uses, storage] = variables[entry];
    const Role role = profile.variables[id].role;
    if (holding.resident) {
      charge(costs.resident, role, holding.bytes);
    } else if (holding.stash || (rerun_until[entry] > 0 && enters_a_layer(model, layering, id))) {
      costs.stash += holding.bytes;
      if (!inner[entry]) continue;
      passing.hold(uses.needed[kForward], holding.bytes);
      made_at[uses.produced] += holding.bytes;
      freed_after[uses.needed[kBackward].end - 1] += holding.bytes;
    } else if (!holding.shares) {
      for (const StepRange range : holding.held) unstashed.hold(range, holding.bytes);
      if (rerun_until[entry] > 0) temporaries.hold({uses.needed[kForward].begin, rerun_until[entry]}, holding.bytes);
      const bool is_new = uses.produced != kNoPosition || role == Role::scratch;
      if (is_new && uses.needed[kForward].end == 0 && uses.needed[kBackward].end > 0)
        made_at[uses.needed[kBackward].begin] += holding.bytes;
    }
  }

  const std::vector<Bytes> live = unstashed.by_step(operations.size());
  const std::vector<Bytes> live_saved = passing.by_step(operations.size());
  const std::vector<Bytes> live_again = temporaries.by_step(operations.size());
  std::map<LayerId, RemadeLayer> layers;
  for (std::uint32_t position = 0; position < live.size(); ++position) {
    costs.working = std::max(costs.working, live[position]);
    RemadeLayer& layer = layers[layering.layer_of[timeline.at[position]]];
    if (position < timeline.passes[kForward].end) {
      layer.remade = layer.saved += made_at[position];
      layer.working = std::max(layer.working, live[position] + live_saved[position]);
      layer.rerun_peak = std::max(layer.rerun_peak, live_again[position] + layer.remade);
    } else if (position < timeline.passes[kBackward].end) {
      // The layer runs again before its first backward operation has made anything.
      const Bytes during_rerun = layer.backward_began ? 0 : live[position] - made_at[position] + layer.rerun_peak;
      layer.backward_began = true;
      layer.working = std::max({layer.working, during_rerun, live[position] + layer.remade});
      layer.remade -= freed_after[position];
    }
  }
  for (const auto& [id, layer] : layers) {
    if (layer.saved > 0) costs.layers.push_back({id, layer.saved, layer.working});
  }
  return costs;
}

}  // namespace pipefit
