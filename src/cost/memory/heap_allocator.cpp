#include "cost/memory/heap_allocator.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cost/memory/allocator.h"
#include "profile/events.h"
#include "profile/heap/layout.h"

namespace pipefit {
namespace {

/// The arguments, the results, and the temporaries at their fullest, by the compiler's live ranges.
BytesByRole roles_of_whole(const Profile& profile, const DataFlow& flow) {
  BytesByRole roles;
  std::vector<const Variable*> temporaries;
  EventStream events;
  for (const VariableId id : profile.variables.ids()) {
    const Variable& variable = profile.variables[id];
    const bool is_argument = !flow.producer(id).valid();
    if (variable.space != 0 || (!is_argument && (variable.live.empty() || !flow.producer(flow.root(id)).valid()))) {
      continue;
    }
    if (is_argument || variable.is_result) {
      roles[variable.role] += variable.bytes;
      continue;
    }
    temporaries.push_back(&variable);
    events.hold(variable.live.front(), variable.bytes);
  }
  const std::uint32_t fullest = events.peak().step;
  for (const Variable* variable : temporaries) {
    if (covers(variable->live.front(), fullest)) roles[variable->role] += variable->bytes;
  }
  return roles;
}

/// Makes the roles add up to `total`. What is missing is gaps; what is over is temporaries that lie in idle results.
BytesByRole adding_up_to(Bytes total, BytesByRole roles) {
  Bytes excess = std::accumulate(roles.values.begin(), roles.values.end(), -total);
  for (const Role role : {Role::scratch, Role::activations, Role::gradients, Role::output, Role::input, Role::cache,
                          Role::optimizer_state, Role::weights}) {
    const Bytes taken = std::min(excess, roles[role]);
    roles[role] -= taken;
    excess -= taken;
  }
  return roles;
}

/// Arguments and results are reserved, and temporaries are packed into one heap.
class HeapAllocator final : public Allocator {
 public:
  explicit HeapAllocator(StageOrder order) : order_(order) {}

  [[nodiscard]] MemoryUse memory(const StageModel& model, std::span<const OperationId> operations,
                                 int in_flight) const override {
    const MemoryUse held = Allocator::memory(model, operations, 1);
    MemoryUse use = compiled_alone(model.profile(), model.flow(), operations, order_);
    use.stash = held.stash;
    // State that the program returns stays too, though it is no argument.
    use.resident = std::max(held.resident, use.roles[Role::weights] + use.roles[Role::gradients] +
                                               use.roles[Role::optimizer_state] + use.roles[Role::cache]);
    return with_waiting_stash(use, in_flight);
  }

  [[nodiscard]] bool bound_is_exact(int /*in_flight*/) const override { return false; }
  [[nodiscard]] bool is_compiled() const override { return true; }
  [[nodiscard]] bool leaves_gaps() const override { return true; }
  [[nodiscard]] bool keeps_order() const override { return order_ != StageOrder::least_memory; }

  /// A donated argument is idle from its last reader to the result that takes its place: never, if that reader makes
  /// the result.
  [[nodiscard]] bool may_lend(const StageModel& model, VariableId id) const override {
    const Profile& profile = model.profile();
    if (profile.variables[id].always_live) return false;
    const auto overwrites = [&](VariableId output) {
      return profile.variables[output].storage == id && !profile.variables[output].live.empty();
    };
    const auto readers = model.flow().consumers(id);
    return readers.empty() || std::ranges::none_of(profile.operations[readers.back()].outputs, overwrites);
  }
  [[nodiscard]] bool is_seam(const StageModel& model, VariableId id) const override {
    return heap::is_seam_result(model.profile(), model.flow(), id);
  }
  [[nodiscard]] bool may_fuse_away(const StageModel& model, VariableId id) const override {
    // A seam that another fusion stores is not computed again, so nothing needs to hold its inputs.
    const auto is_stored_seam = [&](OperationId reader) {
      const Operation& operation = model.profile().operations[reader];
      return operation.type == kSeamType && !operation.outputs.empty() &&
             model.profile().variables[operation.outputs.front()].storage.valid();
    };
    return heap::may_fuse_away(model.profile(), model.flow(), id) ||
           std::ranges::any_of(model.flow().consumers(id), is_stored_seam);
  }
  /// What XLA keeps of a weight, such as a transposed copy, is scratch, and the same for every micro-batch.
  [[nodiscard]] bool is_stashed_apart(const Variable& variable) const override {
    return variable.role != Role::scratch;
  }

 private:
  StageOrder order_;
};

}  // namespace

const Allocator& heap_allocator(StageOrder order) {
  static const std::array kHeaps = {HeapAllocator(StageOrder::as_whole), HeapAllocator(StageOrder::breadth_first),
                                    HeapAllocator(StageOrder::least_memory)};
  return kHeaps.at(static_cast<std::size_t>(order));
}

MemoryUse compiled_alone(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                         StageOrder order) {
  MemoryUse use;
  // A stage with every operation is the program that the compiler saw, so its figure holds.
  if (operations.size() == profile.operations.size() && profile.reported_peak) {
    use.total = *profile.reported_peak;
    use.roles = adding_up_to(use.total, roles_of_whole(profile, flow));
  } else {
    const HeapLayout layout = heap::lay_out(profile, flow, operations, order);
    use.total = layout.total();
    use.roles = layout.roles;
  }
  use.fullest_tile = use.categories[Category::variables] = use.total;
  return use;
}

}  // namespace pipefit
