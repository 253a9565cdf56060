#include "cost/memory/allocator.h"

#include <tbb/parallel_for.h>

#include <algorithm>

#include "cost/memory/holding.h"
#include "profile/events.h"

namespace pipefit {

void charge(MemoryUse& use, Role role, Bytes bytes, Category category) {
  use.total = use.fullest_tile = checked_add(use.total, bytes);
  use.categories[category] += bytes;
  if (category == Category::variables) use.roles[role] += bytes;
}

MemoryUse with_waiting_stash(MemoryUse use, int in_flight) {
  charge(use, Role::activations, checked_multiply(in_flight - 1, use.stash));
  return use;
}

MemoryUse Allocator::memory(const StageModel& model, std::span<const OperationId> operations, int in_flight) const {
  const HeldVariables held(model, operations);
  const std::uint32_t peak = held.events().peak().step;
  MemoryUse use = model.overhead();
  use.resident = use.total;
  for (std::size_t entry = 0; entry < held.holdings.size(); ++entry) {
    const Holding& holding = held.holdings[entry];
    const Variable& variable = model.profile().variables[held.variables[entry].id];
    if (holding.resident) use.resident += holding.bytes;
    if (holding.stash) use.stash += holding.bytes;
    if (holding.resident || std::ranges::any_of(holding.held, [&](StepRange range) { return covers(range, peak); })) {
      charge(use, variable.role, holding.bytes, variable.category);
    }
  }
  return with_waiting_stash(use, in_flight);
}

std::vector<MemoryUse> Allocator::memory_of_each(const StageModel& model,
                                                 std::span<const std::vector<OperationId>> sets) const {
  std::vector<MemoryUse> uses(sets.size());
  tbb::parallel_for(std::size_t{0}, sets.size(),
                    [&](std::size_t index) { uses[index] = memory(model, sets[index], 1); });
  return uses;
}

const Allocator& ideal_allocator() {
  static const Allocator kIdeal;
  return kIdeal;
}

}  // namespace pipefit
