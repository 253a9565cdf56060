#include "backend/xla/parameters.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "backend/common/cuts.h"
#include "pipefit/core/text.h"
#include "pipefit/profile/data_flow.h"

namespace pipefit::backend {
namespace {

/// An array that the function closed over, or an argument with no path, has its instruction's name: "constant.3".
bool is_named_argument(const Variable& variable) {
  const std::string& name = variable.name;
  return name.find('/') != std::string::npos || (name.find('.') == std::string::npos && !name.starts_with("constant"));
}

/// One layer's slice of a stack has the name "path[3]" and the shape "f32[8,64]/8". It is listed as "path[3/8]".
std::string entry_of(const Variable& weight) {
  std::string path = weight.name.substr(0, weight.name.find('['));
  const std::size_t slash = weight.shape.rfind('/');
  if (path == weight.name || slash == std::string::npos) return path;
  return fmt::format("{}{}]", weight.name.substr(0, weight.name.size() - 1), weight.shape.substr(slash));
}

Parameter parameter_of(std::string_view entry) {
  const std::size_t open = entry.find('[');
  Parameter parameter{.path = std::string(entry.substr(0, open))};
  if (open == std::string_view::npos) return parameter;
  const std::vector<std::string_view> numbers = split(entry.substr(open + 1, entry.size() - open - 2), '/');
  parameter.first = parse_integer(numbers.front()).value_or(0);
  parameter.end = parameter.first + 1;
  parameter.iterations = parse_integer(numbers.back()).value_or(0);
  return parameter;
}

/// The layer that has the module in which a weight is declared, if one does.
LayerId declaring_layer(const std::map<std::string, LayerId>& layer_of_module, std::string scope) {
  std::ranges::replace(scope, '/', '.');
  for (std::size_t end = scope.size(); end != std::string::npos; end = scope.rfind('.')) {
    scope.resize(end);
    if (const auto found = layer_of_module.find(scope); found != layer_of_module.end()) return found->second;
  }
  return {};
}

}  // namespace

void list_parameters(Problem& problem) {
  const Profile& profile = problem.profile;
  Layering& layering = problem.layering;
  std::map<std::string, LayerId> layer_of_module;
  for (const LayerId id : layering.layers.ids()) {
    for (std::string& module : layering.layers[id].modules) layer_of_module.emplace(std::move(module), id);
    layering.layers[id].modules.clear();
  }
  const DataFlow flow(profile);
  bool has_any = false;
  for (const VariableId id : profile.variables.ids()) {
    const Variable& weight = profile.variables[id];
    if (weight.role != Role::weights || flow.producer(id).valid() || !is_named_argument(weight)) continue;
    // The compiler may have fused a module's use of its weight into the work of another layer.
    std::set<LayerId> layers = {declaring_layer(layer_of_module, weight.scope)};
    for (const OperationId reader : flow.consumers(id)) {
      if (profile.operations[reader].phase == Phase::forward) layers.insert(layering.layer_of[reader]);
    }
    layers.erase(LayerId());
    // If only gradients are wanted, nothing but its update reads the last bias.
    if (layers.empty() && !flow.consumers(id).empty()) layers.insert(layering.layer_of[flow.consumers(id).front()]);
    for (const LayerId layer : layers) layering.layers[layer].modules.push_back(entry_of(weight));
    has_any = has_any || !layers.empty();
  }
  if (!has_any) refuse(problem, "no_parameter_paths");
}

std::vector<Parameter> parameters_of(const Problem& problem, LayerId first, LayerId last) {
  std::map<std::string, Parameter> by_path;
  for (std::size_t layer = first.index(); layer <= last.index(); ++layer) {
    for (const std::string& entry : problem.layering.layers[LayerId(layer)].modules) {
      const Parameter part = parameter_of(entry);
      Parameter& whole = by_path.try_emplace(part.path, part).first->second;
      whole.first = std::min(whole.first, part.first);
      whole.end = std::max(whole.end, part.end);
    }
  }
  std::vector<Parameter> parameters;
  parameters.reserve(by_path.size());
  for (auto& [path, parameter] : by_path) parameters.push_back(std::move(parameter));
  return parameters;
}

}  // namespace pipefit::backend
