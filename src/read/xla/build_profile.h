#pragma once

#include "profile/traits.h"
#include "read/xla/hlo_proto.h"

namespace pipefit::xla {

/// The profile of one module. With a buffer assignment its totals are the compiler's; without one
/// they come from assigning buffers as the compiler would. Throws Malformed.
[[nodiscard]] SizedModel build_profile(const Compiled& compiled);

}  // namespace pipefit::xla
