#include "solve/graph/memory_lower_bound.h"

#include <algorithm>

#include "cost/memory/allocator.h"
#include "cost/memory/holding.h"

namespace pipefit::graph_search {

MemoryLowerBound::MemoryLowerBound(const StageModel& model)
    : resident(model.profile().operations.size()), stash(resident), working(resident) {
  const Profile& profile = model.profile();
  const Allocator& allocator = model.allocator();
  // A backward pass of its own holds the whole stash throughout. Its operands alone are then certain to add to that.
  own_stash = !allocator.is_compiled() && has_backward_pass(profile) ? 1 : 0;
  const auto runs_backward = [&](OperationId id) { return profile.operations[id].phase == Phase::backward; };
  bool lends = false;
  const Timeline no_timeline(model, {});
  for (const VariableId id : profile.variables.ids()) {
    const std::span<const OperationId> readers = model.flow().consumers(id);
    const Variable& variable = profile.variables[id];
    if (variable.storage.valid() || allocator.may_fuse_away(model, id)) continue;  // It may take no bytes.
    const auto backward_reader = std::ranges::find_if(readers, runs_backward);
    const Holding holding = holding_of(model, no_timeline, id, {.read_backward = backward_reader != readers.end()});
    const bool is_lent = holding.resident && holding.bytes == 0 && variable.space == 0 && !variable.every_stage;
    const double bytes = static_cast<double>(is_lent ? variable.bytes : holding.bytes) / profile.target.tiles;
    lends = lends || (is_lent && bytes > 0);
    if (holding.resident && !readers.empty()) resident[readers.front()] += bytes;
    if (holding.resident && readers.size() > 1) shared.push_back({bytes, readers});
    if (holding.resident || allocator.is_by_tile()) continue;
    if (holding.stash) stash[*backward_reader] += bytes;
    const auto count_as_operand = [&](OperationId user) {
      if (own_stash == 0 || (runs_backward(user) && !holding.stash)) working[user] += bytes;
    };
    const OperationId producer = model.flow().producer(id);
    if (producer.valid() && std::ranges::find(readers, producer) == readers.end()) count_as_operand(producer);
    std::ranges::for_each(readers, count_as_operand);
  }
  // XLA reserves a donated argument throughout, but may keep operands in it while it is idle.
  if (lends) std::ranges::fill(working, 0);
}

}  // namespace pipefit::graph_search
