#pragma once

#include <string>

#include "pipefit/profile/profile.h"
#include "read/poplar/database.h"
#include "read/poplar/variables.h"

namespace pipefit::poplar {

/// Logs a warning, and keeps it as a note so that a saved profile repeats it.
void add_warning(Profile& profile, const Note& warning);

/// Reads the compiler's totals for each tile, and warns if the variables do not add up to them.
void read_and_check_totals(const Database& database, const MergedVariables& variables, Profile& profile);

/// Adds the code that no operation accounts for as variables that every stage needs, and notes on what a stage's
/// figure holds and what it leaves out.
void add_common_costs(const MergedVariables& variables, Profile& profile);

}  // namespace pipefit::poplar
