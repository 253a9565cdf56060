#pragma once

#include "commands.h"
#include "deployment/request.h"
#include "pipefit/solve/plan.h"

// What is only a warning, unless --strict makes it exit with 1.

namespace pipefit::app {

void add_strict_option(CLI::App& app);

/// Logs a warning, and counts it.
void doubt(std::string_view warning);

/// Counts what the profile's own notes warn of: a dimension that it lacks.
void review(const Profile& profile);

/// The exit code of a plan. It counts a verdict of "may fit".
int exit_code_of(const Problem& problem, const Plan& plan);

/// The action, followed by a warning for each option of the request that had no effect. The action keeps the request
/// alive.
Action checking_options(const Request& request, Action action);

/// `code`, or kDoesNotFit if it is kDone and --strict was given and anything was counted.
int strictly(int code);

}  // namespace pipefit::app
