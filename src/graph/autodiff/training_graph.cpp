#include "pipefit/graph/training_graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/failure.h"
#include "graph/autodiff/backward.h"
#include "graph/autodiff/passes.h"
#include "pipefit/core/regex.h"
#include "pipefit/graph/fp8.h"

namespace pipefit::graph {
namespace {

using autodiff::NameSet;

/// The floating initialisers that are not scalars, in the model's order.
struct Weights {
  std::vector<std::string> free;
  std::vector<std::string> frozen;
};

Weights sort_weights(const Model& model, const std::string& freeze) {
  const std::optional<Regex> frozen = freeze.empty() ? std::nullopt : std::optional(Regex(freeze));
  Weights weights;
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    const bool holds_gradient = is_floating(tensor.data_type()) && element_bits(tensor.data_type()) >= 16;
    if (!holds_gradient || tensor.dims_size() == 0 || is_fp8_state(tensor)) continue;
    (frozen && frozen->search(tensor.name()) ? weights.frozen : weights.free).push_back(tensor.name());
  }
  return weights;
}

/// What `fetch` names, divided into the tensors wanted for their values and those wanted for their gradients.
struct Fetches {
  std::vector<std::string> values;
  std::vector<std::string> gradients;
};

Fetches sort_fetches(const ShapedModel& source, const std::vector<std::string>& names) {
  Fetches fetches;
  for (const std::string& name : names) {
    const bool is_gradient = name.starts_with(kGradientPrefix);
    std::string tensor = is_gradient ? name.substr(kGradientPrefix.size()) : name;
    const auto id = source.model().find(tensor);
    if (!id) {
      throw failure("fetch_not_found", {name, source.model().name(), tensor});
    }
    if (is_gradient && !is_floating(source.shapes()[*id].element)) {
      throw Error(fmt::format("cannot fetch {}: {} is {}, which has no gradient", name, tensor,
                              to_string(source.shapes()[*id])));
    }
    (is_gradient ? fetches.gradients : fetches.values).push_back(std::move(tensor));
  }
  return fetches;
}

ShapedModel with_loss(const Model& model, const Shapes& shapes, const TrainingSetup& setup, Loss& loss) {
  const std::string output = loss_output(model, setup.output);
  ShapedModel fixed = autodiff::fix_shapes(model, shapes);
  loss.kind = setup.loss.value_or(default_loss(model, output));
  if (loss.kind == LossKind::graph) {
    loss.tensor = autodiff::find_loss(fixed);
    return fixed;
  }
  loss.output = output;
  return autodiff::attach_loss(fixed, setup.target, loss);
}

}  // namespace

TrainingGraph make_training_graph(const Model& model, const Shapes& shapes, const TrainingSetup& setup) {
  Loss loss;
  ShapedModel forward = with_loss(model, shapes, setup, loss);
  if (!setup.added.empty()) forward = autodiff::add_to_loss(forward, setup.added, loss);
  autodiff::study_batch_effects(forward, loss);
  const Fetches fetches = sort_fetches(forward, setup.fetch);
  auto [weights, frozen] = sort_weights(model, setup.freeze);

  std::vector<std::string> outputs{loss.tensor};
  if (setup.portable) {
    for (const onnx::ValueInfoProto& output : model.graph().output()) outputs.push_back(output.name());
  }
  outputs.insert(outputs.end(), fetches.values.begin(), fetches.values.end());
  const NameSet requested(fetches.gradients.begin(), fetches.gradients.end());
  NameSet sources = requested;
  sources.insert(weights.begin(), weights.end());
  std::vector<Parameter> state;
  forward = autodiff::lower(std::move(forward), {outputs, sources, !setup.portable}, state);
  for (const Parameter& parameter : state) sources.erase(parameter.name);

  autodiff::BackwardPass backward(forward, !setup.portable, sources, requested);
  backward.differentiate(loss.tensor);
  std::vector<Parameter> parameters;
  std::vector<std::string> unreached;
  for (const std::string& name : weights) {
    if (!sources.contains(name)) continue;
    if (!backward.reaches(name)) {
      unreached.push_back(name);
      continue;
    }
    parameters.push_back(backward.parameter(name, Parameter::Kind::weight));
  }
  if (parameters.empty() && requested.empty()) {
    throw failure("nothing_to_train",
                  {model.name(), setup.freeze.empty() ? Note{"export_initialisers"} : Note{"narrow_freeze"}});
  }
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    if (!is_fp8_state(tensor) || !backward.reaches(tensor.name())) continue;
    state.push_back(backward.parameter(tensor.name(), Parameter::Kind::fp8_state));
  }
  for (const Parameter& update : state) {
    // A module that runs twice updates its state from two places.
    const auto known = std::ranges::find(parameters, update.name, &Parameter::name);
    if (known == parameters.end()) {
      parameters.push_back(update);
    } else {
      known->parts.insert(known->parts.end(), update.parts.begin(), update.parts.end());
    }
  }
  for (const Parameter& parameter : parameters)
    outputs.insert(outputs.end(), parameter.parts.begin(), parameter.parts.end());
  for (const std::string& tensor : fetches.gradients) {
    if (!backward.reaches(tensor)) {
      throw Error(
          fmt::format("cannot fetch {}{}: no gradient of the loss reaches that tensor", kGradientPrefix, tensor));
    }
    outputs.push_back(backward.whole_gradient(tensor));
  }
  std::vector<int> partners;
  ShapedModel whole(backward.finish(outputs, partners), model);
  return {std::move(whole),  forward.model().node_count(), std::move(partners), std::move(loss), std::move(parameters),
          std::move(frozen), std::move(unreached)};
}

onnx::ModelProto to_onnx(const TrainingGraph& graph) {
  const Model& model = graph.shaped.model();
  onnx::ModelProto proto = model.proto();
  const auto declaration = [&](std::string_view name) {
    const TensorType& type = graph.shaped.shapes().at(name);
    onnx::ValueInfoProto info = make_value_info(std::string(name), type.element, type.dims);
    if (!type.ranked) info.mutable_type()->mutable_tensor_type()->clear_shape();
    return info;
  };
  for (onnx::ValueInfoProto& output : *proto.mutable_graph()->mutable_output()) output = declaration(output.name());
  proto.mutable_graph()->clear_value_info();
  for (const Tensor& tensor : model.tensors()) {
    const TensorType& type = graph.shaped.shapes().at(tensor.name);
    const bool is_declarable = !type.is_sequence && type.element != onnx::TensorProto::UNDEFINED;
    if (tensor.producer >= 0 && !tensor.is_output && is_declarable)
      *proto.mutable_graph()->add_value_info() = declaration(tensor.name);
  }
  return proto;
}

}  // namespace pipefit::graph
