#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "options.h"
#include "pipefit/graph/split.h"
#include "plan/evaluate.h"

// For the commands that need the model itself, not just its profile.

namespace pipefit::app {

/// MODEL.onnx and --dim.
void add_onnx_options(CLI::App& command, ModelOptions& options);

/// --layer-regex and the plan options, with those of training left out of the help.
void add_forward_plan_options(CLI::App& command, Request& request);

/// An Error that says why, if the file is not an ONNX model.
graph::Model load_onnx(const std::string& path);

/// The plan for a forward pass. Training options are an Error.
PlanResult plan_forward_pass(const ModelOptions& options);

graph::ModelSplit split_as_planned(const graph::Model& model, const PlanResult& planned);

}  // namespace pipefit::app
