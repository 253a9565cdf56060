#pragma once

#include <vector>

#include "profile/heap/steps.h"

namespace pipefit::heap {

/// Orders a stage's steps as XLA does on a GPU, and decides afresh which donated arguments are copied.
///
/// An update overwrites its weight. Unless the update depends on all the weight's other readers, they all read a copy.
/// The schedule is chosen with those copies in place, and each is then dropped if the update came last after all:
///
///     scheduled    c = copy(w)   y = x c   dx = dy c   w = c - dw      the copy is dropped
///     scheduled    c = copy(w)   y = x c   w = c - dw  dx = dy c       the copy stays
[[nodiscard]] std::vector<Step> in_least_memory_order(const Profile& profile, const DataFlow& flow,
                                                      const OperationSet& set, std::vector<Step> steps);

}  // namespace pipefit::heap
