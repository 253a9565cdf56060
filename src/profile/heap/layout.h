#pragma once

#include "pipefit/profile/heap_layout.h"

/// XLA's buffer assignment. pipefit/profile/heap_layout.h gives the rules, and says what a seam is.
namespace pipefit::heap {

/// The value of Profile::attributes[kScheduleAttribute] for a GPU program. A part of one is scheduled afresh, for the
/// least memory, so Operation::touched has the inputs that a result may overwrite if they die there.
inline constexpr const char* kLeastMemory = "least-memory";

inline bool is_scheduled_for_memory(const Profile& profile) {
  const auto found = profile.attributes.find(kScheduleAttribute);
  return found != profile.attributes.end() && found->second == kLeastMemory;
}

inline bool is_view(const Profile& profile, VariableId id) {
  return profile.variables[id].storage.valid() && profile.variables[id].live.empty();
}

inline bool is_seam_result(const Profile& profile, const DataFlow& flow, VariableId id) {
  return profile.variables[id].live.empty() && flow.producer(id).valid() &&
         profile.operations[flow.producer(id)].type == kSeamType;
}

/// Whether the variable is a seam, or a cut lets a seam absorb it.
bool may_fuse_away(const Profile& profile, const DataFlow& flow, VariableId id);

/// With `breadth_first`, a part of the program is scheduled afresh: what it receives is there from the start.
HeapLayout lay_out(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                   bool breadth_first, std::uint8_t space = 0);

}  // namespace pipefit::heap
