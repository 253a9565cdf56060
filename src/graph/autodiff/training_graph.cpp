#include "pipefit/graph/training_graph.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/failure.h"
#include "graph/autodiff/backward.h"
#include "graph/autodiff/passes.h"
#include "graph/autodiff/planned_graph.h"
#include "pipefit/graph/fp8.h"

namespace pipefit::graph {
namespace {

using autodiff::NameSet;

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
  } else {
    loss.output = output;
    fixed = autodiff::attach_loss(fixed, setup.target, loss);
  }
  if (!setup.added.empty()) fixed = autodiff::add_to_loss(fixed, setup.added, loss);
  return fixed;
}

/// Adds the floating tensors that are computed from `weights` to the sources, and returns those of every type.
NameSet assume_gradients(const ShapedModel& forward, const NameSet& weights, NameSet& sources) {
  NameSet assumed = autodiff::computed_from(forward.model(), weights);
  for (const std::string& name : assumed) {
    const auto id = forward.model().find(name);
    if (id && is_floating(forward.shapes()[*id].element)) sources.insert(name);
  }
  return assumed;
}

/// A module that runs twice updates its state from two places.
void append_state(const std::vector<Parameter>& state, std::vector<Parameter>& parameters) {
  std::unordered_map<std::string_view, std::size_t> place;
  for (const Parameter& update : state) {
    const auto [entry, is_new] = place.try_emplace(update.name, parameters.size());
    if (is_new) {
      parameters.push_back(update);
    } else {
      std::vector<std::string>& parts = parameters[entry->second].parts;
      parts.insert(parts.end(), update.parts.begin(), update.parts.end());
    }
  }
}

/// `forward` is the model with its loss. Every path from a weight in `assumed` passes a gradient.
TrainingGraph add_gradients(const Model& model, ShapedModel forward, Loss loss, const TrainingSetup& setup,
                            const NameSet& assumed) {
  autodiff::study_batch_effects(forward, loss);
  const Fetches fetches = sort_fetches(forward, setup.fetch);
  auto [weights, frozen] = autodiff::sort_weights(model, setup.freeze);

  std::vector<std::string> outputs{loss.tensor};
  if (setup.portable) {
    for (const onnx::ValueInfoProto& output : model.graph().output()) outputs.push_back(output.name());
  }
  outputs.insert(outputs.end(), fetches.values.begin(), fetches.values.end());
  const NameSet requested(fetches.gradients.begin(), fetches.gradients.end());
  NameSet sources = requested;
  sources.insert(weights.begin(), weights.end());
  assume_gradients(forward, assumed, sources);  // Lowering rewrites only the operators that need a gradient.
  std::vector<Parameter> state;
  forward = autodiff::lower(std::move(forward), {outputs, sources, !setup.portable}, state);
  NameSet on_assumed_paths = assume_gradients(forward, assumed, sources);
  for (const Parameter& parameter : state) sources.erase(parameter.name);

  autodiff::BackwardPass backward(forward, !setup.portable, sources, requested, std::move(on_assumed_paths));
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
  for (const onnx::TensorProto& tensor : model.graph().initializer()) {
    if (!is_fp8_state(tensor) || !backward.reaches(tensor.name())) continue;
    state.push_back(backward.parameter(tensor.name(), Parameter::Kind::fp8_state));
  }
  append_state(state, parameters);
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

TrainingGraph exact_graph(const Model& model, const Shapes& shapes, const TrainingSetup& setup) {
  Loss loss;
  ShapedModel forward = with_loss(model, shapes, setup, loss);
  return add_gradients(model, std::move(forward), std::move(loss), setup, {});
}

void require_gradients(const TrainingGraph& training, const Model& model, const TrainingSetup& setup) {
  if (std::ranges::count(training.parameters, Parameter::Kind::weight, &Parameter::kind) > 0) return;
  if (std::ranges::any_of(setup.fetch, [](const std::string& name) { return name.starts_with(kGradientPrefix); }))
    return;
  throw failure("nothing_to_train",
                {model.name(), setup.freeze.empty() ? Note{"export_initialisers"} : Note{"narrow_freeze"}});
}

void assume_unreached_train(const Model& model, const Shapes& shapes, const TrainingSetup& setup,
                            PlannedGraph& planned) {
  Loss loss;
  ShapedModel forward = with_loss(model, shapes, setup, loss);
  NameSet results{loss.tensor};
  const NameSet behind_loss = autodiff::operands_behind(forward.model(), results);
  for (const onnx::ValueInfoProto& output : model.graph().output()) results.insert(output.name());
  const NameSet behind_results = autodiff::operands_behind(forward.model(), std::move(results));
  NameSet aside;
  for (const std::string& name : planned.training.unreached) {
    if (!behind_results.contains(name)) continue;
    planned.assumed.push_back(name);
    if (!behind_loss.contains(name)) aside.insert(name);
  }
  if (planned.assumed.empty()) return;
  try {
    if (!aside.empty()) forward = autodiff::add_to_loss(forward, autodiff::side_losses(forward, aside), loss);
    TrainingGraph whole = add_gradients(model, std::move(forward), std::move(loss), setup,
                                        NameSet(planned.assumed.begin(), planned.assumed.end()));
    // A table that only gave shapes has been folded away.
    std::erase_if(planned.assumed, [&](const std::string& name) { return !whole.shaped.model().find(name); });
    const NameSet unreached(whole.unreached.begin(), whole.unreached.end());
    planned.trains_assumed =
        std::ranges::none_of(planned.assumed, [&](const std::string& name) { return unreached.contains(name); });
    if (planned.trains_assumed) planned.training = std::move(whole);
  } catch (const Error&) {
    planned.trains_assumed = false;
  }
}

}  // namespace

TrainingGraph make_training_graph(const Model& model, const Shapes& shapes, const TrainingSetup& setup) {
  TrainingGraph training = exact_graph(model, shapes, setup);
  require_gradients(training, model, setup);
  return training;
}

PlannedGraph make_planned_graph(const Model& model, const Shapes& shapes, const TrainingSetup& setup) {
  PlannedGraph planned{exact_graph(model, shapes, setup)};
  planned.own_loss = planned.training.loss.tensor;
  if (!planned.training.unreached.empty()) assume_unreached_train(model, shapes, setup, planned);
  if (planned.assumed.empty()) require_gradients(planned.training, model, setup);
  return planned;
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
