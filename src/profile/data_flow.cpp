#include "pipefit/profile/data_flow.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "pipefit/core/error.h"
#include "profile/live_ranges.h"

namespace pipefit {
namespace {

/// Calls visit(variable, operation) once for each pair, in schedule order.
template <typename Visit>
void for_each_distinct_use(const Profile& profile, Visit visit) {
  IdVector<VariableId, OperationId> last_user(profile.variables.size());
  for (const OperationId id : profile.operations.ids()) {
    const Operation& operation = profile.operations[id];
    for (const auto* list : {&operation.inputs, &operation.touched}) {
      for (const VariableId variable : *list) {
        if (std::exchange(last_user[variable], id) != id) visit(variable, id);
      }
    }
  }
}

IdVector<VariableId, VariableId> find_storage_roots(const Profile& profile) {
  IdVector<VariableId, VariableId> roots(profile.variables.size());
  std::vector<VariableId> chain;
  for (const VariableId start : profile.variables.ids()) {
    VariableId current = start;
    for (chain.clear(); !roots[current].valid() && profile.variables[current].storage.valid();) {
      chain.push_back(current);
      current = profile.variables[current].storage;
      if (chain.size() > profile.variables.size()) {
        throw Error(profile.name + " has variables that share each other's storage in a cycle",
                    "the file is damaged: make it again");
      }
    }
    if (!roots[current].valid()) roots[current] = current;
    for (const VariableId link : chain) roots[link] = roots[current];
  }
  return roots;
}

}  // namespace

DataFlow::DataFlow(const Profile& profile)
    : producers_(profile.variables.size()),
      roots_(find_storage_roots(profile)),
      first_consumer_(profile.variables.size() + 1) {
  for (const OperationId id : profile.operations.ids()) {
    for (const VariableId output : profile.operations[id].outputs) {
      if (!producers_[output].valid()) producers_[output] = id;
    }
  }
  for_each_distinct_use(profile, [&](VariableId variable, OperationId) { ++first_consumer_[variable.index() + 1]; });
  std::partial_sum(first_consumer_.begin(), first_consumer_.end(), first_consumer_.begin());
  consumers_.resize(first_consumer_.back());
  std::vector<std::uint32_t> next = first_consumer_;
  for_each_distinct_use(profile,
                        [&](VariableId variable, OperationId id) { consumers_[next[variable.index()]++] = id; });
}

void set_live_ranges(Profile& profile, bool copies_results) {
  for (Variable& variable : profile.variables) {
    if (copies_results && variable.is_result && variable.storage.valid() &&
        profile.variables[variable.storage].role != Role::cache) {
      variable.storage = {};
    }
  }
  const DataFlow flow(profile);
  const auto step_count = static_cast<std::uint32_t>(profile.operations.size());
  for (const OperationId id : profile.operations.ids()) profile.operations[id].steps = {id.index(), id.index() + 1};
  for (Variable& variable : profile.variables) variable.live.clear();
  for (const VariableId id : profile.variables.ids()) {
    const auto consumers = flow.consumers(id);
    const OperationId producer = flow.producer(id);
    Variable& storage = profile.variables[flow.root(id)];
    if (!flow.producer(flow.root(id)).valid() && storage.role != Role::scratch) storage.always_live = true;
    if (storage.always_live || (!producer.valid() && consumers.empty())) continue;
    const std::uint32_t begin = (producer.valid() ? producer : consumers.front()).index();
    std::uint32_t end = std::max(begin, consumers.empty() ? 0 : consumers.back().index()) + 1;
    if (profile.variables[id].is_result) end = step_count;
    if (storage.live.empty()) storage.live.push_back({begin, end});
    storage.live[0] = {std::min(begin, storage.live[0].begin), std::max(end, storage.live[0].end)};
  }
}

}  // namespace pipefit
