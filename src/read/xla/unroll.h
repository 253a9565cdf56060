#pragma once

#include "pipefit/profile/profile.h"
#include "read/xla/scans.h"
#include "read/xla/seams.h"
#include "read/xla/spaces.h"

namespace pipefit::xla {

/// The operations and variables of a flow, with a copy of each scan's body for each layer.
///
/// A stacked array becomes one variable for each layer, and work on whole stacks outside the scan (filling them,
/// updating them) one operation for each layer. Live ranges stay the compiler's: a slice lives as long as its stack.
/// Each seam becomes an operation of no duration, just before its first reader.
[[nodiscard]] Profile unroll(const Module& module, const InstructionProperties& properties, const Flow& flow,
                             const PhasesAndRoles& meaning, const Scans& scans, const Seams& seams, Spaces& spaces);

}  // namespace pipefit::xla
