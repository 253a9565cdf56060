#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "commands.h"
#include "pipefit/runtime/inputs.h"
#include "pipefit/runtime/report.h"
#include "pipefit/runtime/session.h"
#include "runtime/planning.h"
#include "stage_split.h"

// What run, train and measure share.

namespace pipefit::app {

struct RuntimeArguments {
  std::vector<std::string> inputs;  ///< NAME=FILE.npy
  bool random_inputs = false;
  bool random_weights = false;
  std::uint64_t seed = 0;
  int stage_threads = 1;

  std::vector<std::string> providers;  ///< None, one for all stages, or one for each.
  bool optimize = false;
  bool enforce = false;
  std::string trace;
};

/// --input, --random-inputs, --random-weights, --seed and --stage-threads.
void add_data_options(CLI::App& command, RuntimeArguments& arguments);

/// Those, and --provider, --optimize, --enforce and --trace.
void add_runtime_options(CLI::App& command, RuntimeArguments& arguments);

/// Adds the dimensions of a micro-batch's inputs to those of --dim, which they override with a warning.
void take_dimensions(Dimensions& dimensions, const graph::Model& model, const NamedTensors& micro_batch);

/// Under MPI, asks for one stage on each rank unless the arguments already decide the stages.
void default_to_ranks(Deployment& deployment);

/// An Error if weights are absent and may not be invented. Under MPI each rank checks only its own, as it loads them.
WeightSource weight_source(const RuntimeArguments& arguments, const graph::Model& model);

/// One for each stage. An Error if a provider is missing.
std::vector<SessionOptions> session_options(const RuntimeArguments& arguments, const Plan& plan);

/// For run_stages: each stage's memory with --enforce, else no limits.
std::vector<std::optional<Bytes>> memory_limits(const RuntimeArguments& arguments, const Plan& plan);

/// Puts the plan's figures beside the measured ones, writes the report and the trace, and returns the exit code.
/// A rank with no report does nothing.
int finish_run(std::optional<RunReport> report, const PlanResult& planned, const RuntimeArguments& arguments,
               const OutputOptions& output);

/// The action, with its options checked and with the exit codes of OutOfMemory and Stopped. Ranks other than 0 log only
/// warnings.
Action guarded(const Request& request, Action action);

}  // namespace pipefit::app
