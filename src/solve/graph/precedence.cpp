#include "solve/graph/precedence.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "solve/graph/memory_lower_bound.h"

namespace pipefit::graph_search {
namespace {

constexpr int kMostLeafRounds = 16;

bool runs_forward(const Profile& profile, OperationId id) { return profile.operations[id].phase == Phase::forward; }

template <typename Visit>
void for_each_edge(const StageModel& model, Visit visit) {
  for (const VariableId variable : model.profile().variables.ids()) {
    const OperationId producer = model.flow().producer(variable);
    if (!producer.valid()) continue;
    for (const OperationId consumer : model.flow().consumers(variable)) visit(producer, consumer);
  }
}

Precedence forward_edges_and_classes(const StageModel& model) {
  const Profile& profile = model.profile();
  Precedence precedence(profile.operations.size());
  for_each_edge(model, [&](OperationId from, OperationId to) {
    if (runs_forward(profile, from) && runs_forward(profile, to)) precedence.order(from, to);
  });
  std::unordered_map<std::int64_t, OperationId> first_of_class;
  for (const OperationId id : profile.operations.ids()) {
    const std::int64_t colocation = profile.operations[id].colocation;
    if (colocation >= 0) precedence.colocate(first_of_class.emplace(colocation, id).first->second, id);
  }
  return precedence;
}

/// For a backward or update operation: its forward one, else the nearest thing to that in its layer.
OperationId companion_of(const StageModel& model, const Layering& layering, OperationId id) {
  const Profile& profile = model.profile();
  if (profile.operations[id].forward.valid()) return profile.operations[id].forward;
  OperationId companion;
  for (const VariableId input : profile.operations[id].inputs) {
    const OperationId producer = model.flow().producer(input);
    if (!producer.valid() || layering.layer_of[producer] != layering.layer_of[id]) continue;
    if (!companion.valid() || runs_forward(profile, producer)) companion = producer;
  }
  return companion.valid() ? companion : layering.layers[layering.layer_of[id]].operations.front();
}

/// By operation: whether its results follow from weights and shapes alone.
IdVector<OperationId, std::uint8_t> find_preparations(const StageModel& model) {
  const Profile& profile = model.profile();
  IdVector<OperationId, std::uint8_t> prepares(profile.operations.size());
  // With no known input, everything would seem constant.
  if (std::ranges::find(profile.variables, Role::input, &Variable::role) == profile.variables.end()) return prepares;
  const auto is_prepared = [&](VariableId input) {
    const OperationId producer = model.flow().producer(input);
    if (producer.valid()) return prepares[producer] != 0;
    const Variable& variable = profile.variables[input];
    return variable.role == Role::weights ||
           (variable.always_live && variable.role == Role::activations);  // A constant.
  };
  for (const OperationId id : profile.operations.ids()) {
    const Operation& operation = profile.operations[id];
    const bool reads_shape = operation.type == "Shape" || operation.type == "Size";
    prepares[id] = reads_shape || std::ranges::all_of(operation.inputs, is_prepared) ? 1 : 0;
  }
  return prepares;
}

/// A forward one, if there is any.
OperationId first_reader(const StageModel& model, const Precedence& precedence, OperationId id) {
  const auto place = [&](OperationId reader) {
    return std::pair(!runs_forward(model.profile(), reader), precedence.ranks()[reader]);
  };
  OperationId first;
  for (const VariableId output : model.profile().operations[id].outputs) {
    for (const OperationId reader : model.flow().consumers(output)) {
      if (!first.valid() || place(reader) < place(first)) first = reader;
    }
  }
  return first;
}

/// If a forward operation only works for the backward pass: the last operation that it reads from.
OperationId source_of_residual(const StageModel& model, const Precedence& precedence, OperationId id) {
  const OperationId reader = first_reader(model, precedence, id);
  OperationId last;
  if (!reader.valid() || runs_forward(model.profile(), reader)) return last;
  if (model.profile().operations[reader].forward == id) return last;  // It ends the model, and is no mere residual.
  for (const VariableId input : model.profile().operations[id].inputs) {
    const OperationId producer = model.flow().producer(input);
    if (producer.valid() && (!last.valid() || precedence.ranks()[producer] > precedence.ranks()[last])) last = producer;
  }
  return last;
}

/// The next forward operation of its layer, or else the layer's first.
OperationId neighbour_in_layer(const Profile& profile, const Layering& layering, OperationId id) {
  const std::vector<OperationId>& operations = layering.layers[layering.layer_of[id]].operations;
  const auto next = std::ranges::upper_bound(operations, id);
  return next != operations.end() && runs_forward(profile, *next) ? *next : operations.front();
}

/// By unit: the one unit that it is tied to by order or by a tensor, if there is just one.
std::vector<Unit> only_neighbours(const StageModel& model, const UnitGraph& graph) {
  const auto none = static_cast<Unit>(graph.size());
  const Unit several = none + 1;
  std::vector<Unit> neighbour(graph.size(), none);
  const auto meet = [&](Unit one, Unit other) {
    if (one == other) return;
    neighbour[one] = neighbour[one] == none || neighbour[one] == other ? other : several;
    neighbour[other] = neighbour[other] == none || neighbour[other] == one ? one : several;
  };
  for (Unit unit = 0; unit < graph.size(); ++unit) {
    for (const Unit successor : graph.successors[unit]) meet(unit, successor);
  }
  for_each_edge(model, [&](OperationId from, OperationId to) { meet(graph.unit_of[from], graph.unit_of[to]); });
  return neighbour;
}

}  // namespace

Precedence placement_precedence(const StageModel& model) {
  const Profile& profile = model.profile();
  Precedence precedence = forward_edges_and_classes(model);
  std::unordered_set<std::int64_t> forward_classes;
  for (const Operation& operation : profile.operations) {
    if (operation.phase == Phase::forward && operation.colocation >= 0) forward_classes.insert(operation.colocation);
  }
  const auto is_alone = [&](OperationId id) { return !forward_classes.contains(profile.operations[id].colocation); };
  for_each_edge(model, [&](OperationId from, OperationId to) {
    const bool backward = !runs_forward(profile, from) && !runs_forward(profile, to);
    if (backward && (is_alone(from) || is_alone(to))) precedence.order(to, from);
  });
  return precedence;
}

Precedence model_precedence(const StageModel& model, const Layering& layering) {
  Precedence precedence = forward_edges_and_classes(model);
  const auto prepares = find_preparations(model);
  // Readers first: a preparation takes its reader's rank, so its own sources follow it to where it will run.
  for (std::size_t index = prepares.size(); index-- > 0;) {
    const OperationId id(index);
    precedence.set_rank(id, (std::uint64_t{layering.layer_of[id].index()} << 32U) | index);
    if (!runs_forward(model.profile(), id)) {
      precedence.colocate(id, companion_of(model, layering, id));
    } else if (prepares[id] != 0) {
      const OperationId reader = first_reader(model, precedence, id);
      if (reader.valid()) {
        precedence.colocate(id, reader);
        precedence.set_rank(id, precedence.ranks()[reader]);
      } else if (model.profile().operations[id].outputs.empty()) {
        // It only marks where a constant was defined. Left free, each would double the ideals.
        precedence.colocate(id, neighbour_in_layer(model.profile(), layering, id));
      }
    }
  }
  for (const OperationId id : prepares.ids()) {
    if (prepares[id] != 0 || !runs_forward(model.profile(), id)) continue;
    if (const OperationId source = source_of_residual(model, precedence, id); source.valid())
      precedence.colocate(id, source);
  }
  return precedence;
}

std::vector<OperationId> absorb_idle_leaves(const StageModel& model, bool whatever_their_size, Precedence& precedence,
                                            UnitGraph& graph) {
  const auto resident = MemoryLowerBound(model).resident;
  const auto is_idle = [&](OperationId id) {
    const Operation& operation = model.profile().operations[id];
    return operation.work.time == 0 && operation.work.host_time == 0 && !operation.host_only &&
           (whatever_their_size || resident[id] == 0);
  };
  std::vector<OperationId> absorbed;
  for (int round = 0; round < kMostLeafRounds; ++round) {
    const std::vector<Unit> neighbour = only_neighbours(model, graph);
    const std::size_t before = absorbed.size();
    for (Unit unit = 0; unit < graph.size(); ++unit) {
      const std::vector<OperationId>& members = graph.members[unit];
      if (neighbour[unit] >= graph.size() || !std::ranges::all_of(members, is_idle)) continue;
      precedence.colocate(members.front(), graph.members[neighbour[unit]].front());
      absorbed.insert(absorbed.end(), members.begin(), members.end());
    }
    if (absorbed.size() == before) break;
    graph = contract(precedence);
  }
  return absorbed;
}

}  // namespace pipefit::graph_search
