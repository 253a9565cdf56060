#pragma once

#include "pipefit/profile/profile.h"

namespace pipefit {

/// Gives operation i step i, and each variable its interval in a run of the whole program. Inputs and state are always
/// live, and results live to the end. A runtime that allocates on demand copies out a result that is a view.
void set_live_ranges(Profile& profile, bool copies_results = true);

}  // namespace pipefit
