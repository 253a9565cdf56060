#include "graph/model/scopes.h"

#include <algorithm>
#include <optional>

#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"

namespace pipefit {
namespace {

/// Removes the first piece and its separator. Unlike `split` it allocates nothing, which counts for every node.
std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view piece = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), piece.size() + 1));
  return piece;
}

/// Joins the attributes of a path that has slashes, dots or both.
std::string attribute_path(std::string_view path) {
  std::string scope;
  scope.reserve(path.size());
  for (std::string_view parent; !path.empty();) {
    const std::string_view module = take_until(path, '/');
    std::string_view own = module;
    // TorchScript repeats a Sequential's name in its children: "/layer1/layer1.0/conv".
    if (!parent.empty() && own.starts_with(parent) && own.substr(parent.size()).starts_with('.')) {
      own.remove_prefix(parent.size());
    }
    parent = module;
    while (!own.empty()) {
      const std::string_view attribute = take_until(own, '.');
      // Dynamo records "layers[:n]" as an attribute.
      if (attribute.empty() || attribute.starts_with("slice(")) continue;
      if (!scope.empty()) scope += '/';
      scope += attribute;
    }
  }
  return scope;
}

/// What comes before the last `separator`; empty if there is none.
std::string_view before_last(std::string_view text, std::string_view separator) {
  const std::size_t end = text.rfind(separator);
  return end == std::string_view::npos ? std::string_view() : text.substr(0, end);
}

std::string_view after_last(std::string_view text, std::string_view separator) {
  const std::size_t start = text.rfind(separator);
  return start == std::string_view::npos ? text : text.substr(start + separator.size());
}

/// Both keys list the full name of each enclosing module, and end with the operation.
std::optional<std::string_view> dynamo_module(const onnx::NodeProto& node) {
  // ['', 'model', 'model.h.5', 'matmul_10']
  if (const auto scopes = graph::find_metadata(node.metadata_props(), "pkg.torch.onnx.name_scopes")) {
    return after_last(before_last(*scopes, "', '"), "'");
  }
  // : Root/model: GPT2Model/model.h.5: GPT2Block/matmul_10: aten.matmul.default
  if (const auto path = graph::find_metadata(node.metadata_props(), "namespace")) {
    if (path->find(": ") == std::string_view::npos) return path;
    const std::string_view module = after_last(before_last(*path, "/"), "/");
    return module.substr(0, module.find(':'));
  }
  return std::nullopt;
}

std::string_view module_in_name(std::string_view name, std::string_view type) {
  name = name.substr(0, name.find(';'));  // TensorFlow joins the names of the nodes that it fused.
  if (name.find('/') != std::string_view::npos) return before_last(name, "/");
  const std::string_view module = before_last(name, ".");
  if (!parse_integer(after_last(name, "."))) return module;
  // "layers.3" is a module, but "p2o.Add.3" only counts the nodes of a type.
  return to_lower(after_last(module, ".")) == to_lower(type) || module.empty() ? std::string_view() : name;
}

}  // namespace

std::string node_scope(const onnx::NodeProto& node) {
  if (const auto module = dynamo_module(node)) {
    // What the exporter records for a node that no module made.
    return module->starts_with("_empty_nn_module_stack") ? std::string() : attribute_path(*module);
  }
  if (!node.name().empty()) return attribute_path(module_in_name(node.name(), node.op_type()));
  // Outputs such as "input.3" are numbered values, not paths.
  if (node.output_size() == 0 || parse_integer(after_last(node.output(0), "."))) return {};
  return attribute_path(module_in_name(node.output(0), node.op_type()));
}

std::string weight_scope(std::string_view name) {
  const std::size_t end = name.find_last_of("/.");
  return end == std::string_view::npos ? std::string() : attribute_path(name.substr(0, end));
}

std::string node_source(const onnx::NodeProto& node) {
  constexpr std::string_view kLine = "\", line ";
  const std::string_view trace = graph::find_metadata(node.metadata_props(), "pkg.torch.onnx.stack_trace").value_or("");
  const std::string_view file = after_last(after_last(before_last(trace, kLine), "\""), "/");
  const std::string_view line = after_last(trace, kLine);
  if (file.empty()) return {};
  return std::string(file) + ":" + std::string(line.substr(0, line.find_first_not_of("0123456789")));
}

}  // namespace pipefit
