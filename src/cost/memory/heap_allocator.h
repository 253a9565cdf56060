#pragma once

#include <span>

#include "pipefit/profile/data_flow.h"
#include "pipefit/stage/memory_use.h"
#include "profile/traits.h"

namespace pipefit {

/// What XLA would allocate for `operations` compiled alone. MemoryUse::stash is left to the caller.
MemoryUse compiled_alone(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                         StageOrder order);

}  // namespace pipefit
