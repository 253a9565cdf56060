#include "backend/common/backward_pass.h"

#include <algorithm>

#include "pipefit/profile/data_flow.h"

namespace pipefit {
namespace {

/// Fills in what a reader that knows nothing of training leaves unmarked.
void mark_trainable_and_saved(Profile& profile) {
  const bool knows_trainable = std::ranges::any_of(profile.variables, &Variable::trainable);
  const bool knows_saved = std::ranges::any_of(profile.variables, &Variable::saved_for_backward);
  for (Variable& variable : profile.variables) {
    if (!knows_trainable && variable.role == Role::weights) {
      variable.trainable = variable.float_bits >= 16 && variable.elements > 1;
    }
    if (!knows_saved) variable.saved_for_backward = variable.role == Role::activations || variable.role == Role::input;
    if (variable.role == Role::cache) variable.bytes = 0;  // Training keeps no cache.
  }
  if (!knows_saved) {
    profile.coded_notes.push_back({"backward_pass_estimated"});
  }
}

class BackwardBuilder {
 public:
  explicit BackwardBuilder(Profile& profile) : profile_(profile), flow_(profile), gradient_(profile.variables.size()) {}

  Operation differentiate(OperationId id) {
    const Operation& forward = profile_.operations[id];
    const Work& work = forward.work;
    Operation backward{.name = forward.name + ":backward",
                       .scope = forward.scope,
                       .type = forward.type,
                       .phase = Phase::backward,
                       .forward = id,
                       .work = {2 * work.flops, 2 * work.bytes_moved, 2 * work.cycles, 2 * work.time}};
    for (const VariableId output : forward.outputs) {
      const bool unread = flow_.consumers(output).empty();
      if (unread && profile_.variables[output].saved_for_backward) backward.inputs.push_back(output);
      if (gradient_[output].valid()) {
        backward.inputs.push_back(gradient_[output]);
      } else if (profile_.variables[output].is_result) {
        pass_gradient(output, backward);  // The loss, which the profile lacks, would make it.
      }
    }
    for (const VariableId input : forward.inputs) {
      const Variable& variable = profile_.variables[input];
      if (variable.saved_for_backward || variable.role == Role::weights) backward.inputs.push_back(input);
      if (flow_.producer(input).valid()) pass_gradient(input, backward);
    }
    for (const VariableId touched : forward.touched) {
      if (profile_.variables[touched].role != Role::scratch || profile_.variables[touched].saved_for_backward) {
        backward.touched.push_back(touched);
      } else {
        backward.touched.push_back(profile_.variables.add(profile_.variables[touched]));
      }
    }
    return backward;
  }

 private:
  /// The last reader of a tensor makes its gradient, and the earlier ones add to it in place.
  void pass_gradient(VariableId id, Operation& backward) {
    const Variable& variable = profile_.variables[id];
    if (variable.float_bits == 0 || variable.role == Role::cache) return;
    if (gradient_[id].valid()) {
      backward.inputs.push_back(gradient_[id]);
      return;
    }
    gradient_[id] = profile_.variables.add({.name = variable.name + ":gradient",
                                            .scope = variable.scope,
                                            .shape = variable.shape,
                                            .bytes = variable.bytes,
                                            .elements = variable.elements,
                                            .float_bits = variable.float_bits});
    backward.outputs.push_back(gradient_[id]);
  }

  Profile& profile_;
  DataFlow flow_;
  IdVector<VariableId, VariableId> gradient_;
};

}  // namespace

void add_backward_pass(Profile& profile, Layering& layering) {
  mark_trainable_and_saved(profile);
  for (Variable& variable : profile.variables) {
    if (variable.saved_for_backward && variable.role == Role::scratch) variable.role = Role::activations;
  }
  BackwardBuilder builder(profile);
  for (std::size_t index = profile.operations.size(); index-- > 0;) {
    const LayerId layer = layering.layer_of[OperationId(index)];
    layering.layers[layer].operations.push_back(profile.operations.add(builder.differentiate(OperationId(index))));
    layering.layer_of.add(layer);
    layering.reason.add("estimated backward pass");
  }
}

}  // namespace pipefit
