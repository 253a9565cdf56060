#include "cost/memory/holding.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <utility>

#include "cost/memory/allocator.h"
#include "pipefit/profile/heap_layout.h"

namespace pipefit {
namespace {

std::size_t pass_of(const StageModel& model, OperationId operation) {
  return model.allocator().is_compiled() ? 0 : static_cast<std::size_t>(model.profile().operations[operation].phase);
}

void widen(StepRange& range, StepRange other) {
  if (other.end == 0) return;
  range = range.end == 0 ? other : StepRange{std::min(range.begin, other.begin), std::max(range.end, other.end)};
}

/// A view that is handed on is copied out, unless it updates a cache in place or the compiler has bound it.
bool shares_storage(const StageModel& model, VariableId id, bool handed_on) {
  const auto& variables = model.profile().variables;
  if (!variables[id].storage.valid()) return false;
  return !handed_on || model.allocator().is_compiled() || variables[model.flow().root(id)].role == Role::cache;
}

Holding holding_in_order(const StageModel& model, const Timeline& timeline, VariableId id, const Uses& uses) {
  const Profile& profile = model.profile();
  const DataFlow& flow = model.flow();
  const Allocator& allocator = model.allocator();
  const Variable& variable = profile.variables[id];
  const OperationId producer = flow.producer(id);
  const bool produced = uses.produced != kNoPosition;
  const std::size_t consumers = flow.consumers(id).size();
  Holding holding{.bytes = variable.space == 0 && !variable.every_stage ? variable.bytes : 0,
                  .received = producer.valid() && !produced && uses.read(),
                  .sent = produced && uses.reader_count() < consumers};
  if (is_resident(variable, producer) && variable.role != Role::input) {
    holding.resident = true;
    // Lent bytes cannot be added to those of their borrowers.
    if (allocator.may_lend(model, id) || allocator.may_fuse_away(model, id)) holding.bytes = 0;
    return holding;
  }
  if (allocator.is_seam(model, id)) {
    // A seam is left to the allocator. If another fusion stores the same tensor, that copy crosses the cut instead.
    if (variable.storage.valid()) holding.received = holding.sent = false;
    holding.stash = uses.read_backward && profile.operations[producer].phase == Phase::forward &&
                    (!produced || variable.role == Role::activations);
    return holding;
  }
  if (!producer.valid() && variable.role == Role::scratch) {
    holding.held = uses.needed;
    return holding;
  }
  for (std::size_t pass = 0; pass < kPassCount; ++pass) {
    if (uses.needed[pass].end != 0) holding.held[pass] = timeline.passes[pass];
  }
  if (produced) {
    const std::size_t pass = pass_of(model, timeline.at[uses.produced]);
    const bool handed_on = variable.is_result || uses.readers[pass] < consumers;
    if (shares_storage(model, id, handed_on)) {
      holding.shares = true;
      holding.held = {};
      return holding;
    }
    holding.held[pass] = {uses.produced, handed_on ? timeline.passes[pass].end : uses.needed[pass].end};
  }
  if (allocator.may_fuse_away(model, id)) holding.held = {};
  holding.stash = uses.read_backward && (!producer.valid() || profile.operations[producer].phase == Phase::forward) &&
                  allocator.is_stashed_apart(variable);
  return holding;
}

}  // namespace

Timeline::Timeline(const StageModel& model, std::span<const OperationId> operations)
    : position(operations.size()), at(operations.size()) {
  std::array<std::uint32_t, kPassCount> sizes{};
  for (const OperationId id : operations) ++sizes[pass_of(model, id)];
  std::uint32_t begin = 0;
  for (std::size_t pass = 0; pass < kPassCount; ++pass) {
    passes[pass] = {begin, begin};
    begin += sizes[pass];
  }
  for (std::size_t index = 0; index < operations.size(); ++index) {
    position[index] = passes[pass_of(model, operations[index])].end++;
    at[position[index]] = operations[index];
  }
}

void Uses::merge(const Uses& other) {
  produced = std::min(produced, other.produced);
  read_backward = read_backward || other.read_backward;
  for (std::size_t pass = 0; pass < kPassCount; ++pass) {
    widen(needed[pass], other.needed[pass]);
    readers[pass] += other.readers[pass];
  }
}

std::vector<UsedVariable> collect_uses(const StageModel& model, std::span<const OperationId> operations,
                                       std::span<const std::uint32_t> positions) {
  const Profile& profile = model.profile();
  std::vector<UsedVariable> variables;
  std::vector<OperationId> last_reader;
  boost::unordered_flat_map<VariableId, std::uint32_t, std::hash<VariableId>> entry_of;
  entry_of.reserve(2 * operations.size());
  for (std::size_t index = 0; index < operations.size(); ++index) {
    const OperationId id = operations[index];
    const Operation& operation = profile.operations[id];
    const std::size_t pass = pass_of(model, id);
    const auto need = [&](VariableId variable) {
      const auto [found, added] = entry_of.try_emplace(variable, variables.size());
      if (added) {
        variables.push_back({.id = variable});
        last_reader.emplace_back();
      }
      widen(variables[found->second].uses.needed[pass], {positions[index], positions[index] + 1});
      return found->second;
    };
    for (const auto* list : {&operation.inputs, &operation.touched}) {
      for (const VariableId variable : *list) {
        const std::uint32_t entry = need(variable);
        if (std::exchange(last_reader[entry], id) != id) ++variables[entry].uses.readers[pass];
        if (operation.phase == Phase::backward) variables[entry].uses.read_backward = true;
      }
    }
    for (const VariableId variable : operation.outputs) {
      const VariableId storage = profile.variables[variable].storage;
      const std::uint32_t storage_entry = storage.valid() && operation.type != kSeamType ? need(storage) : kNoPosition;
      const std::uint32_t entry = need(variable);
      variables[entry].uses.produced = std::min(variables[entry].uses.produced, positions[index]);
      if (storage_entry < entry) variables[entry].storage = storage_entry;
    }
  }
  return variables;
}

Holding holding_of(const StageModel& model, const Timeline& timeline, VariableId id, const Uses& uses) {
  Holding holding = holding_in_order(model, timeline, id, uses);
  const bool is_temporary = uses.produced != kNoPosition && !holding.sent && !model.profile().variables[id].is_result;
  if (is_temporary && !model.allocator().keeps_order()) holding.held = {};
  return holding;
}

HeldVariables::HeldVariables(const StageModel& model, std::span<const OperationId> operations)
    : timeline(model, operations),
      variables(collect_uses(model, operations, timeline.position)),
      holdings(variables.size()) {
  for (std::size_t entry = variables.size(); entry-- > 0;) {
    const UsedVariable& variable = variables[entry];
    holdings[entry] = holding_in_order(model, timeline, variable.id, variable.uses);
    if (holdings[entry].shares && variable.storage != kNoPosition) {
      variables[variable.storage].uses.merge(variable.uses.through_view());
    }
  }
}

EventStream HeldVariables::events() const {
  EventStream stream;
  for (std::uint32_t entry = 0; entry < holdings.size(); ++entry) {
    for (const StepRange range : holdings[entry].held) stream.hold(range, holdings[entry].bytes, entry);
  }
  return stream;
}

}  // namespace pipefit
