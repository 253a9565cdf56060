
#include <cstddef>
#include <string>

#include "backend/onnxruntime/profiles.h"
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
  set_live_ranges(profile);
  return profile;
}

Profile training_profile(const graph::Model& model, const Dimensions& dimensions, const TrainingRequest& request) {
  graph::TrainingSetup setup{.freeze = request.freeze};
  if (!request.loss.empty()) setup.loss = graph::parse_loss(request.loss);
  const graph::TrainingGraph training =
      graph::make_training_graph(model, graph::infer_shapes(model, dimensions), setup);
  Profile profile = training_profile(training, model, dimensions);
  if (!setup.loss && training.loss.kind != graph::LossKind::graph) {
    profile.coded_notes.push_back({"loss_assumed", {graph::name_of(training.loss.kind), training.loss.output}});
  }
  return profile;
}

}  // namespace pipefit
