#pragma once

#include "pipefit/profile/heap_layout.h"
#include "profile/traits.h"

/// XLA's buffer assignment. pipefit/profile/heap_layout.h gives the rules, and says what a seam is.
namespace pipefit::heap {

inline bool is_view(const Profile& profile, VariableId id) {
  return profile.variables[id].storage.valid() && profile.variables[id].live.empty();
}

inline bool is_seam_result(const Profile& profile, const DataFlow& flow, VariableId id) {
  return profile.variables[id].live.empty() && flow.producer(id).valid() &&
         profile.operations[flow.producer(id)].type == kSeamType;
}

/// Whether the variable is a seam, or a cut lets a seam absorb it.
bool may_fuse_away(const Profile& profile, const DataFlow& flow, VariableId id);

/// A part of the program is scheduled afresh in that order: what it receives is there from the start.
HeapLayout lay_out(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                   StageOrder order, std::uint8_t space = 0);

}  // namespace pipefit::heap
