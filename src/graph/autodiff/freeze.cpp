// Which weights a pattern freezes.

#include <algorithm>
#include <optional>

#include "graph/autodiff/passes.h"
#include "graph/model/scopes.h"
#include "pipefit/core/regex.h"
#include "pipefit/graph/fp8.h"

namespace pipefit::graph::autodiff {
namespace {

/// An exporter renames a weight that it transposes or folds: "val_9", "onnx::MatMul_31". Such a weight also answers to
/// the module that reads it, and one that several modules read must be frozen in each.
bool freezes(const Regex& pattern, const Model& model, const onnx::TensorProto& weight) {
  const auto matches = [&](const std::string& text) { return pattern.search(text).has_value(); };
  const bool by_name = matches(weight.name());
  const auto& readers = model.tensor(*model.find(weight.name())).consumers;
  if (!weight_scope(weight.name()).empty() || readers.empty()) return by_name;
  const bool is_exclusion = matches("");  // Such as "^(?!head)", for all but the head: no spelling may be excluded.
  return std::ranges::all_of(readers, [&](int reader) {
    std::string path = node_scope(model.node(reader));
    if (path.empty()) return by_name;
    std::ranges::replace(path, '/', '.');
    const bool by_path = matches(path + '.' + (weight.dims_size() > 1 ? "weight" : weight.name()));
    return is_exclusion ? by_name && by_path : by_name || by_path || matches(path);
  });
}

}  // namespace

Weights sort_weights(const Model& model, const std::string& freeze) {
  const std::optional<Regex> frozen = freeze.empty() ? std::nullopt : std::optional(Regex(freeze));
  Weights weights;
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    const bool holds_gradient = is_floating(tensor.data_type()) && element_bits(tensor.data_type()) >= 16;
    if (!holds_gradient || tensor.dims_size() == 0 || is_fp8_state(tensor)) continue;
    (frozen && freezes(*frozen, model, tensor) ? weights.frozen : weights.free).push_back(tensor.name());
  }
  return weights;
}

}  // namespace pipefit::graph::autodiff
