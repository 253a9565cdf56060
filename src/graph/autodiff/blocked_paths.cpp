// Paths on which a weight affects a result although no gradient flows back along them.

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "graph/autodiff/algebra.h"
#include "graph/autodiff/passes.h"
#include "graph/autodiff/rules.h"

namespace pipefit::graph::autodiff {
namespace {

constexpr auto kShapeReaders = std::to_array<std::string_view>(
    {"ConstantOfShape", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Shape", "Size"});

std::vector<std::string> operands_of(const onnx::NodeProto& node) {
  std::vector<std::string> operands;
  for (int input = 0; input < node.input_size(); ++input) {
    if (is_operand(node, input)) operands.push_back(node.input(input));
  }
  for (const std::string_view name : implicit_input_names(node)) operands.emplace_back(name);
  return operands;
}

}  // namespace

bool is_operand(const onnx::NodeProto& node, int input) {
  if (!has_input(node, input)) return false;
  if (const Rule* rule = find_rule(node)) return input < rule->inputs;
  if (!is_standard(node)) return true;
  if (node.op_type() == "CastLike" || node.op_type() == "Dropout") return input == 0;
  return std::ranges::count(kShapeReaders, node.op_type()) == 0;
}

NameSet computed_from(const Model& model, NameSet tensors) {
  if (tensors.empty()) return tensors;
  for (const onnx::NodeProto& node : model.graph().node()) {
    if (std::ranges::any_of(operands_of(node), [&](const std::string& name) { return tensors.contains(name); }))
      tensors.insert(node.output().begin(), node.output().end());
  }
  tensors.erase("");
  return tensors;
}

NameSet operands_behind(const Model& model, NameSet tensors) {
  for (int index = model.node_count() - 1; index >= 0; --index) {
    const onnx::NodeProto& node = model.node(index);
    if (std::ranges::none_of(node.output(), [&](const std::string& name) { return tensors.contains(name); })) continue;
    for (std::string& name : operands_of(node)) tensors.insert(std::move(name));
  }
  return tensors;
}

std::vector<AddedLoss> side_losses(const ShapedModel& source, NameSet weights) {
  const Model& model = source.model();
  const NameSet side = computed_from(model, std::move(weights));
  const auto floats = [&](TensorId id) { return id.valid() && is_floating(source.shapes()[id].element); };
  const auto ends_floats = [&](int node) {
    return is_operand(model.node(node), 0) && std::ranges::none_of(model.outputs(node), floats);
  };
  std::vector<AddedLoss> terms;
  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    const Tensor& tensor = model.tensors()[index];
    if (!floats(TensorId(index)) || !side.contains(std::string(tensor.name))) continue;
    if (tensor.is_output || std::ranges::any_of(tensor.consumers, ends_floats))
      terms.push_back({std::string(tensor.name)});
  }
  return terms;
}

void pass_straight_through(Site& site, int input) {
  int output = 0;
  while (!site.has_dy(output)) ++output;
  const Value x = site.x(input);
  const ElementType element = is_floating(x.element) ? gradient_element(x.element) : onnx::TensorProto::FLOAT;
  Value dy = cast(site.dy(output), element);
  if (site.y_dims(output) != site.x_dims(input)) dy = reduce("ReduceSum", dy, {}, false);
  site.give(input, dy * cast(x, element));
}

}  // namespace pipefit::graph::autodiff
