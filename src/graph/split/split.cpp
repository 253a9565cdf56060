#include "pipefit/graph/split.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "core/failure.h"
#include "pipefit/graph/extract.h"
#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

/// Declares tensors so that they hold at any dimensions. An axis is fixed if it is known with no dimension set. It
/// takes the name of a dimension if it follows that dimension and no other. Any other axis is left open.
class BoundaryTypes {
 public:
  BoundaryTypes(const Model& model, const Dimensions& dimensions)
      : model_(model), sized_(infer_shapes(model, dimensions)), unsized_(infer_partial_shapes(model)) {
    for (const std::string& name : dimension_names(model)) {
      if (!dimensions.contains(name)) continue;
      Dimensions changed = dimensions;
      const std::int64_t value = dimensions.at(name);
      for (const std::int64_t other : {value * 2, value / 2}) {
        changed[name] = other;
        if (std::optional<Shapes> shapes = try_dimensions(changed)) {
          probes_.push_back({name, value, other, std::move(*shapes)});
          break;
        }
      }
    }
  }

  [[nodiscard]] const TensorType& sized(TensorId id) const { return sized_[id]; }

  [[nodiscard]] std::optional<onnx::ValueInfoProto> declaration(TensorId id) const {
    const TensorType& type = sized_[id];
    onnx::ValueInfoProto value;
    value.set_name(std::string(model_.tensor(id).name));
    if (type.element == onnx::TensorProto::UNDEFINED) return std::nullopt;
    onnx::TypeProto& whole = *value.mutable_type();
    auto& tensor =
        *(type.is_sequence ? whole.mutable_sequence_type()->mutable_elem_type() : &whole)->mutable_tensor_type();
    tensor.set_elem_type(type.element);
    if (type.is_sequence || !type.ranked) return value;
    onnx::TensorShapeProto& shape = *tensor.mutable_shape();
    for (int axis = 0; axis < type.rank(); ++axis) describe_axis(id, axis, *shape.add_dim());
    return value;
  }

 private:
  struct Probe {
    std::string dimension;
    std::int64_t value;
    std::int64_t other_value;
    Shapes shapes;
  };

  [[nodiscard]] std::optional<Shapes> try_dimensions(const Dimensions& dimensions) const {
    try {
      return infer_shapes(model_, dimensions);
    } catch (const Error&) {
      return std::nullopt;  // The model does not take that size.
    }
  }

  void describe_axis(TensorId id, int axis, onnx::TensorShapeProto::Dimension& dim) const {
    const auto size_in = [&](const Shapes& shapes) {
      return shapes[id].rank() == sized_[id].rank() ? shapes[id].dims[axis] : kUnknownDim;
    };
    const std::int64_t size = size_in(sized_);
    if (size == kUnknownDim) return;
    const auto moves = [&](const Probe& probe) { return size_in(probe.shapes) != size; };
    const auto moved = std::ranges::count_if(probes_, moves);
    if (moved == 0 && size_in(unsized_) == size) dim.set_dim_value(size);
    if (moved != 1) return;
    const Probe& probe = *std::ranges::find_if(probes_, moves);
    if (size == probe.value && size_in(probe.shapes) == probe.other_value) dim.set_dim_param(probe.dimension);
  }

  const Model& model_;
  Shapes sized_;
  Shapes unsized_;
  std::vector<Probe> probes_;
};

std::vector<int> stage_of_each_node(const Model& model, const std::vector<std::vector<int>>& stage_nodes) {
  const auto mismatch = [&] { return failure("plan_is_not_of_nodes", {model.name()}); };
  std::vector<int> stage_of(model.node_count(), -1);
  for (int stage = 0; stage < std::ssize(stage_nodes); ++stage) {
    for (const int node : stage_nodes[stage]) {
      if (node < 0 || node >= model.node_count() || std::exchange(stage_of[node], stage) != -1) throw mismatch();
    }
  }
  if (stage_nodes.empty() || std::ranges::count(stage_of, -1) != 0) throw mismatch();
  return stage_of;
}

/// Nothing for a tensor that stays within one stage, or that each reader has a copy of.
std::optional<BoundaryTensor> find_route(const Model& model, const Tensor& tensor, const std::vector<int>& stage_of,
                                         int last_stage) {
  const bool computed = tensor.source == Tensor::Source::node;
  const bool copied =
      tensor.source == Tensor::Source::initializer || (computed && is_constant_node(model.node(tensor.producer)));
  BoundaryTensor route{.name = std::string(tensor.name), .is_output = tensor.is_output};
  if (computed) route.from = stage_of[tensor.producer];
  if (copied && !computed) route.from = last_stage;
  std::set<int> readers;
  for (const int consumer : tensor.consumers) {
    if (!copied && stage_of[consumer] != route.from) readers.insert(stage_of[consumer]);
  }
  // The last stage hands on an input that is also an output.
  if (tensor.is_output && route.from == BoundaryTensor::kModelInput) readers.insert(last_stage);
  if (readers.empty() && !tensor.is_output) return std::nullopt;
  route.to.assign(readers.begin(), readers.end());
  if (!readers.empty() && route.to.front() < route.from) {
    throw Error(fmt::format("stage {} reads '{}' from the later stage {}", route.to.front(), route.name, route.from),
                "plan this model again");
  }
  return route;
}

}  // namespace

ModelSplit split_model(const Model& model, const std::vector<std::vector<int>>& stage_nodes,
                       const Dimensions& dimensions) {
  const std::vector<int> stage_of = stage_of_each_node(model, stage_nodes);
  const int last_stage = static_cast<int>(stage_nodes.size()) - 1;
  const BoundaryTypes types(model, dimensions);
  ModelSplit split{.directory = model.directory(), .dimensions = dimensions};
  std::vector<ModelPart> parts(stage_nodes.size());
  onnx::ModelProto typed = model.proto();
  const auto declare = [&](TensorId id) {
    // A later value_info overrides an earlier one, which may be stale.
    if (const auto value = types.declaration(id)) *typed.mutable_graph()->add_value_info() = *value;
  };

  for (std::size_t index = 0; index < model.tensors().size(); ++index) {
    const TensorId id(index);
    std::optional<BoundaryTensor> route = find_route(model, model.tensor(id), stage_of, last_stage);
    if (!route) continue;
    route->type = types.sized(id);
    declare(id);
    if (route->from != BoundaryTensor::kModelInput && !route->is_output) {
      parts[route->from].outputs.push_back(route->name);
    }
    split.tensors.push_back(std::move(*route));
  }
  // The model's own outputs keep their order.
  for (const TensorId id : model.outputs()) {
    const Tensor& output = model.tensor(id);
    std::vector<std::string>& outputs = parts[output.producer >= 0 ? stage_of[output.producer] : last_stage].outputs;
    if (std::ranges::find(outputs, output.name) == outputs.end()) outputs.emplace_back(output.name);
  }
  for (std::size_t stage = 0; stage < parts.size(); ++stage) {
    ModelPart& part = parts[stage];
    part.nodes = stage_nodes[stage];
    // ONNX Runtime refuses a model with no output, even if nothing needs what it computes.
    if (part.outputs.empty() && !part.nodes.empty()) {
      const std::span results = model.outputs(part.nodes.back());
      if (const auto result = std::ranges::find_if(results, &TensorId::valid); result != results.end()) {
        declare(*result);
        part.outputs.emplace_back(model.tensor(*result).name);
      }
    }
    split.stages.push_back(extract_model(typed, part));
    split.stages.back().mutable_graph()->set_name(fmt::format("stage_{}", stage));
  }
  return split;
}

}  // namespace pipefit::graph
