#include "backend/common/weight_placement.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "backend/common/cuts.h"
#include "backend/common/module_paths.h"
#include "pipefit/core/text.h"
#include "pipefit/profile/data_flow.h"

namespace pipefit::backend {
namespace {

using Weights = std::unordered_set<VariableId>;

// Exporters merge small equal constants, which ties no modules.
constexpr std::int64_t kLeastTiedElements = 256;

Weights embedding_weights(const Problem& problem) {
  Weights weights;
  for (std::size_t layer = 0; layer < leading_layers(problem); ++layer) {
    for (const OperationId id : problem.layering.layers[LayerId(layer)].operations) {
      for (const VariableId input : problem.profile.operations[id].inputs) {
        const Variable& variable = problem.profile.variables[input];
        if (variable.role == Role::weights && variable.elements >= kLeastTiedElements) weights.insert(input);
      }
    }
  }
  return weights;
}

/// The layer's modules that read a tied weight, as it is or after an operation that only transposes or casts it.
std::vector<std::string> tied_modules(const Problem& problem, const Layer& layer, Weights& tied) {
  std::vector<std::string> modules;
  const auto is_tied = [&](VariableId input) { return tied.contains(input); };
  for (const OperationId id : layer.operations) {
    const Operation& operation = problem.profile.operations[id];
    if (operation.phase != Phase::forward || std::ranges::none_of(operation.inputs, is_tied)) continue;
    if (std::ranges::all_of(operation.inputs, is_tied)) tied.insert(operation.outputs.begin(), operation.outputs.end());
    for (const std::string& module : layer.modules) {
      if (is_within(operation.scope, module) && std::ranges::find(modules, module) == modules.end())
        modules.push_back(module);
    }
  }
  return modules;
}

/// An operation of no module runs where its operands are, so it follows them.
void move_to_first_layer(Problem& problem, LayerId from, const std::vector<std::string>& modules, const Weights& tied) {
  Layering& layering = problem.layering;
  Layer& layer = layering.layers[from];
  IdVector<OperationId, LayerId> layer_of = layering.layer_of;
  std::unordered_set<VariableId> moved_values = tied;
  for (const OperationId id : layer.operations) {
    const Operation& operation = problem.profile.operations[id];
    const auto holds_it = [&](const std::string& module) { return is_within(operation.scope, module); };
    const bool follows =
        std::ranges::none_of(layer.modules, holds_it) && operation.phase != Phase::backward &&
        std::ranges::any_of(operation.inputs, [&](VariableId input) { return moved_values.contains(input); });
    const bool forward_has_moved = operation.forward.valid() && layer_of[operation.forward] == LayerId(0);
    if (!std::ranges::any_of(modules, holds_it) && !follows && !forward_has_moved) continue;
    layer_of[id] = LayerId(0);
    moved_values.insert(operation.outputs.begin(), operation.outputs.end());
  }
  for (const std::string& module : modules) {
    std::erase(layer.modules, module);
    layering.layers[LayerId(0)].modules.push_back(module);
  }
  if (layer.modules.empty()) problem.may_start_stage[from.index()] = false;
  move_operations(problem, layer_of, "tied to the embedding");
}

}  // namespace

void move_operations(Problem& problem, const IdVector<OperationId, LayerId>& layer_of, std::string_view reason) {
  Layering& layering = problem.layering;
  for (Layer& layer : layering.layers) layer.operations.clear();
  for (const OperationId id : layer_of.ids()) {
    if (layer_of[id] != layering.layer_of[id]) layering.reason[id] = reason;
    layering.layer_of[id] = layer_of[id];
    layering.layers[layer_of[id]].operations.push_back(id);
  }
  for (const LayerId id : layering.layers.ids()) {
    Layer& layer = layering.layers[id];
    if (!layer.operations.empty()) continue;
    layer.operations.push_back(problem.profile.operations.add({.name = layer.name, .type = "Identity"}));
    layering.layer_of.add(id);
    layering.reason.add("stands for a layer that runs elsewhere");
  }
}

void note_untied_weights(Problem& problem, const PlanOptions& options) {
  if (options.devices == 1) return;
  const Profile& profile = problem.profile;
  const auto& layers = problem.layering.layers;
  const DataFlow flow(profile);
  std::map<std::pair<LayerId, LayerId>, std::vector<std::string>> shared;  // By their first and last readers.
  for (const VariableId id : profile.variables.ids()) {
    const Variable& weight = profile.variables[id];
    // Exporters merge the equal biases and scales of a model that is not trained yet.
    if (!weight.trainable || weight.elements < kLeastMatrixElements) continue;
    std::set<LayerId> readers;
    for (const OperationId reader : flow.consumers(id)) {
      if (profile.operations[reader].phase == Phase::forward) readers.insert(problem.layering.layer_of[reader]);
    }
    if (readers.size() > 1) shared[{*readers.begin(), *readers.rbegin()}].push_back(printable(weight.name));
  }
  std::vector<std::string> ties;
  for (const auto& [readers, names] : shared) {
    const auto [first, last] = readers;
    const auto after = [&](LayerId id) { return problem.may_start_stage.begin() + id.index() + 1; };
    if (std::find(after(first), after(last), true) == after(last)) continue;
    ties.push_back(
        fmt::format("{} ({} to {})", list_some(names, 2), printable(layers[first].name), printable(layers[last].name)));
  }
  if (!ties.empty()) problem.coded_notes.push_back({"cut_unties_weights", {list_some(ties, 3)}});
}

void keep_embedding_on_host(Problem& problem) {
  Profile& profile = problem.profile;
  Bytes on_host = 0;
  std::unordered_set<VariableId> counted;
  for (std::size_t layer = 0; layer < leading_layers(problem); ++layer) {
    for (const OperationId id : problem.layering.layers[LayerId(layer)].operations) {
      std::erase_if(profile.operations[id].inputs, [&](VariableId input) {
        if (profile.variables[input].role != Role::weights) return false;
        if (counted.insert(input).second) on_host += profile.variables[input].bytes;
        return true;
      });
    }
  }
  if (on_host == 0) return;
  problem.coded_notes.push_back({"embedding_on_host", {problem.framework, on_host}});
}

void run_tied_modules_with_embedding(Problem& problem) {
  // A compiler's live intervals are those of the placement that it was given.
  if (rules_of(problem).cost.allocator->is_compiled()) return;
  Weights tied = embedding_weights(problem);
  const std::size_t leading = leading_layers(problem);
  std::vector<std::string> moved;
  for (const LayerId id : problem.layering.layers.ids()) {
    if (id.index() < leading || problem.layering.layers[id].block) continue;
    const std::vector<std::string> modules = tied_modules(problem, problem.layering.layers[id], tied);
    if (!modules.empty()) move_to_first_layer(problem, id, modules, tied);
    moved.insert(moved.end(), modules.begin(), modules.end());
  }
  if (moved.empty()) return;
  for (std::size_t layer = 1; layer < leading; ++layer) problem.may_start_stage[layer] = false;
  problem.coded_notes.push_back({"tied_modules_with_embedding", {problem.framework, printable(list_some(moved))}});
}

}  // namespace pipefit::backend
