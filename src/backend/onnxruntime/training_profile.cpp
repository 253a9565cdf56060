#include <algorithm>
#include <cstddef>
#include <string>

#include "backend/onnxruntime/profiles.h"
#include "graph/autodiff/planned_graph.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/tensor_data.h"
#include "profile/live_ranges.h"

namespace pipefit {
namespace {

void mark_backward_operations(Profile& profile, const graph::TrainingGraph& training) {
  for (auto index = static_cast<std::size_t>(training.forward_nodes); index < training.partner.size(); ++index) {
    Operation& operation = profile.operations[OperationId(index)];
    operation.phase = Phase::backward;
    operation.forward = OperationId(static_cast<std::size_t>(training.partner[index]));
    operation.scope = profile.operations[operation.forward].scope;
    operation.source = profile.operations[operation.forward].source;
  }
}

/// A loss that was added belongs with the operation whose result it judges, so that the layers stay the model's own.
void mark_added_loss(Profile& profile, const graph::TrainingGraph& training, const graph::Model& model) {
  const graph::Model& whole = training.shaped.model();
  const auto output = whole.find(training.loss.output);
  if (!output || whole.tensor(*output).producer < 0) return;
  const int last = whole.tensor(*output).producer;
  for (int node = training.forward_nodes - 1; node > last && !model.find(whole.node(node).output(0)); --node) {
    profile.operations[OperationId(static_cast<std::size_t>(node))].forward =
        OperationId(static_cast<std::size_t>(last));
  }
}

/// What only other outputs need joins the operation whose result it reads. The layers then stay those of
/// `pipefit train`, which can follow the plan.
void mark_side_outputs(Profile& profile, const graph::PlannedGraph& planned) {
  const graph::Model& whole = planned.training.shaped.model();
  if (planned.own_loss == planned.training.loss.tensor) return;
  const int loss = whole.tensor(*whole.find(planned.own_loss)).producer;
  const auto producers = [&](int node) {
    std::vector<OperationId> found;
    for (const auto inputs : {whole.inputs(node), whole.implicit_inputs(node)}) {
      for (const graph::TensorId id : inputs) {
        if (id.valid() && whole.tensor(id).producer >= 0) found.emplace_back(whole.tensor(id).producer);
      }
    }
    return found;
  };
  IdVector<OperationId, bool> is_needed(profile.operations.size());
  is_needed[OperationId(loss)] = true;
  for (int node = loss; node >= 0; --node) {
    if (!is_needed[OperationId(node)]) continue;
    for (const OperationId source : producers(node)) is_needed[source] = true;
  }
  const auto host_of = [&](OperationId id) {
    return profile.operations[id].forward.valid() ? profile.operations[id].forward : id;
  };
  for (int node = 0; node < planned.training.forward_nodes; ++node) {
    if (is_needed[OperationId(node)]) continue;
    std::vector<OperationId> hosts = producers(node);
    if (hosts.empty()) hosts.emplace_back(loss);
    std::ranges::transform(hosts, hosts.begin(), host_of);
    profile.operations[OperationId(node)].forward = std::ranges::max(hosts);
  }
}

Bytes stored_bytes(const graph::Model& model, const std::vector<std::string>& weights) {
  Bytes bytes = 0;
  for (const std::string& name : weights)
    bytes = checked_add(bytes, graph::tensor_bytes(*model.tensor(*model.find(name)).initializer));
  return bytes;
}

void note_frozen(Profile& profile, const graph::TrainingGraph& training, const graph::Model& model) {
  if (training.frozen.empty()) return;
  Bytes trained = 0;
  for (const Variable& variable : profile.variables) trained += variable.trainable ? variable.bytes : 0;
  profile.coded_notes.push_back(
      {"weights_frozen", {training.frozen.size(), stored_bytes(model, training.frozen), trained}});
}

/// With no backward pass: one is estimated for it later.
Profile profile_to_estimate(const graph::PlannedGraph& planned, const graph::Model& model, const graph::Shapes& shapes,
                            const Dimensions& dimensions) {
  Profile profile = forward_profile(model, shapes);
  record_dimensions(model, dimensions, profile);
  for (const std::string& name : planned.training.frozen)
    profile.variables[VariableId(model.find(name)->index())].trainable = false;
  note_frozen(profile, planned.training, model);
  return profile;
}

void mark_parameters(Profile& profile, const graph::TrainingGraph& training) {
  const auto variable = [&](const std::string& name) -> Variable& {
    return profile.variables[VariableId(training.shaped.model().find(name)->index())];
  };
  for (Variable& each : profile.variables) each.trainable = false;
  for (const graph::Parameter& parameter : training.parameters) {
    if (parameter.kind != graph::Parameter::Kind::weight) continue;
    variable(parameter.name).trainable = true;
    // These are all the one gradient sum, which the stage model gives to each weight that trains.
    for (const auto* names : {&parameter.parts, &parameter.sums}) {
      for (const std::string& name : *names) {
        variable(name).role = Role::gradients;
        variable(name).bytes = 0;
      }
    }
  }
}

}  // namespace

Profile training_profile(const graph::TrainingGraph& training, const graph::Model& model,
                         const Dimensions& dimensions) {
  Profile profile = forward_profile(training.shaped.model(), training.shaped.shapes());
  profile.fingerprint = graph_fingerprint(model);
  record_dimensions(model, dimensions, profile);
  mark_added_loss(profile, training, model);
  mark_backward_operations(profile, training);
  mark_parameters(profile, training);
  note_frozen(profile, training, model);
  set_live_ranges(profile);
  return profile;
}

Profile training_profile(const graph::Model& model, const Dimensions& dimensions, const TrainingRequest& request) {
  graph::TrainingSetup setup{.freeze = request.freeze};
  if (!request.loss.empty()) setup.loss = graph::parse_loss(request.loss);
  const graph::Shapes shapes = graph::infer_shapes(model, dimensions);
  const graph::PlannedGraph planned = graph::make_planned_graph(model, shapes, setup);
  const graph::TrainingGraph& training = planned.training;
  Profile profile = planned.trains_assumed ? training_profile(training, model, dimensions)
                                           : profile_to_estimate(planned, model, shapes, dimensions);
  mark_side_outputs(profile, planned);
  std::vector<Note>& notes = profile.coded_notes;
  if (!setup.loss && training.loss.kind != graph::LossKind::graph) {
    notes.push_back({"loss_assumed", {graph::name_of(training.loss.kind), training.loss.output}});
  }
  if (!planned.assumed.empty()) {
    notes.push_back(
        {"weights_assumed_to_train",
         {planned.assumed.size(), stored_bytes(model, planned.assumed), printable(list_some(planned.assumed))}});
  }
  if (!request.freeze.empty() && training.frozen.empty())
    notes.push_back({"nothing_frozen", {printable(request.freeze)}});
  return profile;
}

}  // namespace pipefit
