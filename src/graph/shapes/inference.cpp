#include "graph/shapes/inference.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/failure.h"
#include "graph/model/normalize.h"
#include "graph/shapes/fold.h"
#include "graph/shapes/preconditions.h"
#include "graph/shapes/rules.h"
#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

constexpr std::int64_t kMaxExternalScales = 8;
constexpr int kFirstOpsetWithRules = 7;  // Before it, many operators define no shape rule.

TensorType stored_type(ElementType element, const google::protobuf::RepeatedField<std::int64_t>& dims) {
  TensorType type = TensorType::of(element, {dims.begin(), dims.end()});
  tensor_bytes(element, type.dims);  // Refuses negative and overflowing sizes.
  return type;
}

/// A Constant that is given as a number or a list, as a tensor.
std::optional<onnx::TensorProto> literal_constant(const onnx::AttributeProto& value) {
  if (value.name() == "value_int")
    return make_tensor("", onnx::TensorProto::INT64, {}, std::array<std::int64_t, 1>{value.i()});
  if (value.name() == "value_ints") return make_int64s("", {value.ints().begin(), value.ints().end()});
  if (value.name() == "value_float") return make_scalar("", onnx::TensorProto::FLOAT, value.f());
  if (value.name() != "value_floats") return std::nullopt;
  const std::vector<double> reals(value.floats().begin(), value.floats().end());
  return make_tensor("", onnx::TensorProto::FLOAT, std::array<std::int64_t, 1>{std::ssize(reals)}, reals);
}

TensorType constant_type(const onnx::AttributeProto& value) {
  if (value.has_sparse_tensor())
    return stored_type(value.sparse_tensor().values().data_type(), value.sparse_tensor().dims());
  if (value.name() == "value_strings") return TensorType::of(onnx::TensorProto::STRING, {value.strings_size()});
  return value.name() == "value_string" ? TensorType::of(onnx::TensorProto::STRING, {}) : TensorType();
}

bool holds_data(const onnx::TensorProto& tensor) {
  return !tensor.raw_data().empty() || tensor.float_data_size() > 0 || tensor.double_data_size() > 0 ||
         tensor.int32_data_size() > 0 || tensor.int64_data_size() > 0 || tensor.uint64_data_size() > 0;
}

/// Planning needs no weights, so a weight file that is absent or half downloaded is no error.
std::optional<onnx::TensorProto> fetch_if_present(const onnx::TensorProto& tensor,
                                                  const std::filesystem::path& directory) {
  try {
    return has_data(tensor, directory) ? std::optional(with_data(tensor, directory)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool inputs_resolved(const NodeView& node) {
  return std::ranges::all_of(node.inputs,
                             [](const Operand& input) { return input.type == nullptr || input.type->resolved(); });
}

/// ONNX's rule counts elements only when it has a -1 to solve for.
void check_reshape(const NodeView& node) {
  if (node.proto->op_type() != "Reshape" || node.outputs.empty()) return;
  if (node.input(0).resolved() && node.outputs[0].resolved() &&
      node.input(0).elements() != node.outputs[0].elements()) {
    throw ShapeMismatch(fmt::format("the target shape is {}", to_string(node.outputs[0])));
  }
}

Error node_error(const Model& model, const NodeView& node, std::string_view cause) {
  std::vector<std::string> inputs;
  for (const Operand& input : node.inputs) {
    if (input.type != nullptr) inputs.push_back(to_string(*input.type));
  }
  return failure("node_cannot_run",
                 {describe(*node.proto), inputs.empty() ? "no inputs" : fmt::format("{}", fmt::join(inputs, ", ")),
                  cause, dimension_names(model).empty() ? Note{"export_again"} : Note{"check_dimensions"}});
}

Shapes infer_from_inputs(const Model& model, const Dimensions& dimensions, const InputShapes& input_shapes) {
  InferenceSession session{.model = model, .declared = DeclaredShapes(dimensions), .schemas = {}};
  try {
    std::vector<TensorType> types = input_types(model, dimensions, input_shapes);
    std::vector<Operand> inputs;
    for (std::size_t i = 0; i < types.size(); ++i) {
      if (const auto* declared = model.tensor(model.inputs()[i]).declared)
        session.declared.complete(*declared, types[i]);
      static_cast<void>(types[i].bytes());  // Refuses sizes that overflow.
      inputs.push_back({&types[i], nullptr});
    }
    return GraphInference(session, model, nullptr, true).run(inputs);
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", model.name(), error.what()), error.next_step());
  }
}

}  // namespace

GraphInference::GraphInference(InferenceSession& session, const Graph& graph, const GraphInference* outer, bool certain)
    : session_(session), graph_(graph), outer_(outer), certain_(certain), deferred_(graph.tensors().size()) {
  shapes_.graph_ = &graph;
  shapes_.types_.resize(graph.tensors().size());
  shapes_.values_.resize(graph.tensors().size());
}

Operand GraphInference::operand(const Shapes& shapes, TensorId id) {
  return id == kNoTensor ? Operand() : Operand{&shapes[id], shapes.values_[id.index()]};
}

Shapes GraphInference::run(std::span<const Operand> inputs) && {
  start_tensors(inputs);
  NodeView node;
  for (int index = 0; index < graph_.node_count(); ++index) {
    view_inputs(index, node);
    if (node.proto->op_type() == "Constant" && is_standard(*node.proto)) {
      set_constant(index);
      continue;
    }
    try {
      infer_node(index, node);
    } catch (const ShapeMismatch& mismatch) {
      if (certain_ && inputs_resolved(node)) throw node_error(session_.model, node, mismatch.what());
      node.outputs.assign(node.outputs.size(), TensorType());
      finish_outputs(index, node);
    }
  }
  return std::move(shapes_);
}

void GraphInference::view_inputs(int index, NodeView& node) const {
  node.proto = &graph_.node(index);
  node.inputs.clear();
  for (const TensorId id : graph_.inputs(index)) node.inputs.push_back(operand(shapes_, id));
  node.outputs.assign(graph_.outputs(index).size(), TensorType());
}

void GraphInference::start_tensors(std::span<const Operand> inputs) {
  const auto bind = [&](TensorId id, const Operand& source) {
    if (source.type != nullptr) shapes_.types_[id.index()] = *source.type;
    shapes_.values_[id.index()] = source.value;
  };
  for (std::size_t i = 0; i < std::min(inputs.size(), graph_.inputs().size()); ++i) bind(graph_.inputs()[i], inputs[i]);
  for (std::size_t i = 0; i < graph_.tensors().size(); ++i) {
    const auto id = TensorId(i);
    const Tensor& tensor = graph_.tensor(id);
    if (tensor.initializer != nullptr) {
      set_stored(id, *tensor.initializer);
    } else if (tensor.sparse_initializer != nullptr) {
      shapes_.types_[i] =
          stored_type(tensor.sparse_initializer->values().data_type(), tensor.sparse_initializer->dims());
    } else if (tensor.source == Tensor::Source::outer_scope) {
      bind(id, operand(outer_->shapes_, outer_->graph_.find(tensor.name).value_or(kNoTensor)));
    }
  }
}

void GraphInference::set_stored(TensorId id, const onnx::TensorProto& stored) {
  const TensorType& type = shapes_.types_[id.index()] = stored_type(stored.data_type(), stored.dims());
  if (!is_plain_number(type.element) || type.elements() > kMaxShapeElements) return;
  if (stored.data_location() != onnx::TensorProto::EXTERNAL) {
    // A model stripped of its weights may keep their names and shapes only.
    if (type.elements() == 0 || holds_data(stored)) shapes_.values_[id.index()] = &stored;
    return;
  }
  // Some writers move every tensor out of the file. Fetch those that can only be shapes or scales.
  const bool may_shape = type.element == onnx::TensorProto::INT64 || type.elements() <= kMaxExternalScales;
  if (auto value = may_shape ? fetch_if_present(stored, session_.model.directory()) : std::nullopt) {
    set_value(id, std::move(*value));
  }
}

void GraphInference::set_value(TensorId id, onnx::TensorProto value) {
  shapes_.values_[id.index()] =
      shapes_.computed_.emplace_back(std::make_shared<const onnx::TensorProto>(std::move(value))).get();
}

void GraphInference::set_constant(int index) {
  const onnx::NodeProto& node = graph_.node(index);
  if (node.output_size() != 1 || node.attribute_size() == 0 || graph_.outputs(index)[0] == kNoTensor) return;
  const TensorId id = graph_.outputs(index)[0];
  const onnx::AttributeProto& value = node.attribute(0);
  if (value.has_t()) {
    set_stored(id, value.t());
  } else if (auto literal = literal_constant(value)) {
    shapes_.types_[id.index()] = stored_type(literal->data_type(), literal->dims());
    set_value(id, std::move(*literal));
  } else {
    shapes_.types_[id.index()] = constant_type(value);
  }
}

void GraphInference::infer_node(int index, NodeView& node) {
  const auto outputs = graph_.outputs(index);
  if (const auto subgraphs = graph_.subgraphs(index); !subgraphs.empty()) {
    ControlFlow flow = infer_control_flow(node, subgraphs, *this);
    for (std::size_t i = 0; i < std::min(outputs.size(), flow.values.size()); ++i) {
      if (outputs[i] != kNoTensor && flow.values[i] != nullptr) set_value(outputs[i], *flow.values[i]);
    }
    shapes_.runs_[index] = std::move(flow.runs);
    finish_outputs(index, node);
    return;
  }
  try {
    infer_operator(index, node);
  } catch (const Error& error) {
    throw ShapeMismatch(error.what());
  } catch (const std::out_of_range&) {
    throw ShapeMismatch("an index is out of range");
  }
  finish_outputs(index, node);
}

void GraphInference::infer_operator(int index, NodeView& node) {
  apply_rule(node);
  if (!std::ranges::all_of(node.outputs, &TensorType::resolved) && fold_large_inputs(index)) {
    view_inputs(index, node);
    apply_rule(node);
  }
  check_reshape(node);
  const bool from_constants = std::ranges::all_of(graph_.inputs(index), [&](TensorId id) {
    return id == kNoTensor || shapes_.values_[id.index()] != nullptr || deferred_[id.index()];
  });
  const auto outputs = graph_.outputs(index);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == kNoTensor) continue;
    static_cast<void>(node.outputs[i].bytes());  // Refuses sizes that overflow.
    if (auto value = is_shape_sized(node.outputs[i]) ? fold_output(node, i) : std::nullopt) {
      set_value(outputs[i], std::move(*value));
    } else {
      deferred_[outputs[i].index()] = from_constants;
    }
  }
}

/// A size may pass through a tensor as long as the sequence, as in `positions[-1] + 1`. True if any was tried.
bool GraphInference::fold_large_inputs(int index) {
  std::vector<TensorId> wanted;
  const auto want_inputs = [&](int reader) {
    for (const TensorId id : graph_.inputs(reader)) {
      if (id == kNoTensor || !deferred_[id.index()]) continue;
      deferred_[id.index()] = false;
      wanted.push_back(id);
    }
  };
  want_inputs(index);
  for (std::size_t next = 0; next < wanted.size();) want_inputs(graph_.tensor(wanted[next++]).producer);

  std::ranges::sort(wanted);  // Into the order of their producers.
  NodeView node;
  for (const TensorId id : wanted) {
    if (shapes_[id].elements() > session_.fold_budget) continue;
    const int producer = graph_.tensor(id).producer;
    const auto outputs = graph_.outputs(producer);
    view_inputs(producer, node);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i] != kNoTensor) node.outputs[i] = shapes_[outputs[i]];
    }
    if (auto value = fold_output(node, static_cast<std::size_t>(std::ranges::find(outputs, id) - outputs.begin()))) {
      session_.fold_budget -= shapes_[id].elements();
      set_value(id, std::move(*value));
    }
  }
  return !wanted.empty();
}

void GraphInference::apply_rule(NodeView& node) {
  const std::string_view type = node.proto->op_type();
  const bool standard = is_standard(*node.proto);
  const std::string_view domain = standard ? std::string_view() : node.proto->domain();
  const int opset = session_.model.opset(domain);
  Schemas& schemas = session_.schemas;

  if (type == kIdentityLoss && !standard) {
    const bool reduces = get_string(*node.proto, "reduction", "mean") != "none";
    node.set(0, reduces ? TensorType::of(node.input(0).element, {}) : node.input(0));
    return;
  }
  ShapeRule rule = standard ? standard_rule(type) : nullptr;
  // ONNX Runtime keeps its first two layer normalisations in the standard domain.
  const bool early_norm = type == "SimplifiedLayerNormalization" || (type == "LayerNormalization" && opset < 17);
  if (domain == "com.microsoft" || (standard && early_norm)) rule = contrib_rule(type);
  if (standard || rule != nullptr) check_attributes(*node.proto);
  if (rule != nullptr) {
    rule(node, schemas);
    return;
  }
  const onnx::OpSchema* schema = schemas.find(domain, type, opset);
  if (schema != nullptr && standard && !schema->has_type_and_shape_inference_function() &&
      opset < kFirstOpsetWithRules) {
    schema = schemas.find(domain, type, kFirstOpsetWithRules);
  }
  if (schema != nullptr) apply_schema(*schema, node);
}

void GraphInference::finish_outputs(int index, NodeView& node) {
  const auto outputs = graph_.outputs(index);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == kNoTensor) continue;
    if (const auto* declared = graph_.tensor(outputs[i]).declared)
      session_.declared.complete(*declared, node.outputs[i]);
    shapes_.types_[outputs[i].index()] = std::move(node.outputs[i]);
  }
}

Shapes infer_shapes(const Model& model, const Dimensions& dimensions, const InputShapes& input_shapes) {
  require_dimensions(model, dimensions, input_shapes);
  return infer_from_inputs(model, dimensions, input_shapes);
}

Shapes infer_partial_shapes(const Model& model, const Dimensions& dimensions) {
  return infer_from_inputs(model, dimensions, {});
}

}  // namespace pipefit::graph
