#pragma once

#include <string>
#include <vector>

#include "pipefit/profile/profile.h"
#include "read/xla/flow.h"

namespace pipefit::xla {

/// What a flow's nodes and values are to the model: their scopes, phases and roles.
struct PhasesAndRoles {
  // By node.
  std::vector<std::string> scopes;
  std::vector<Phase> phases;
  std::vector<NodeId> forward;  ///< For an update, the first forward node to use the weight that it serves; or kNone.
  // By value.
  std::vector<Role> roles;
  std::vector<ValueId> weights;  ///< The weight that it is, or is a copy of; or kNone.
  std::vector<std::string> parameter_scopes;

  bool has_backward = false;
};

/// Phases come from the marks that differentiation leaves in names, and from data flow where there are none. In a
/// training step, state that the forward pass reads is weights and other state is the optimiser's; only what the
/// backward pass reads of the forward pass counts as activations.
[[nodiscard]] PhasesAndRoles interpret(const Module& module, const InstructionProperties& properties, const Flow& flow);

}  // namespace pipefit::xla
