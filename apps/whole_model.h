#pragma once

#include <CLI/CLI.hpp>

#include "plan/evaluate.h"

// For the commands that show a whole model, not a plan.

namespace pipefit::app {

void add_training_options(CLI::App& command, Request& request);

/// The model as the request runs it. One that cannot be trained is shown as it is, with a warning.
Problem whole_model(const ParsedModel& model, const Request& request, bool needs_layers);

}  // namespace pipefit::app
