#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "core/command_files.h"
#include "pipefit/core/error.h"
#include "pipefit/runtime/pipeline.h"
#include "running.h"

namespace pipefit::app {
namespace {

struct RunCommand {
  ModelOptions model;
  RuntimeArguments runtime;
  std::string output_folder;
  OutputOptions output;
};

/// Wholly random micro-batches repeat after this many, so that a long run needs no more memory.
constexpr int kDistinctRandomBatches = 16;

int run_model(RunCommand& run) {
  Deployment& deployment = run.model.request.deployment;
  declare_output(run.runtime.trace);
  const graph::Model model = load_onnx(run.model.path);
  PipelineOptions options{.weights = weight_source(run.runtime, model),
                          .micro_batches = std::max(with_saved_options(run.model.request).deployment.micro_batches, 1),
                          .output_folder = run.output_folder};
  const NamedTensors given = read_inputs(model.graph(), run.runtime.inputs, run.runtime.random_inputs);
  std::vector<NamedTensors> batches(std::min(options.micro_batches, kDistinctRandomBatches));
  if (!given.empty()) {
    batches = divide_batch(model.graph(), given, options.micro_batches);
    options.micro_batches = static_cast<int>(batches.size());
    if (dimensions_of(model.graph(), batches.front()).contains(deployment.maximize)) {
      throw Error(fmt::format("the inputs fix {}, so it cannot be maximised", deployment.maximize),
                  "use --random-inputs in place of --input");
    }
    take_dimensions(deployment.dimensions, model, batches.front());
  }

  default_to_ranks(deployment);
  deployment.micro_batches = options.micro_batches;
  const PlanResult planned = plan_forward_pass(run.model);
  options.sessions = session_options(run.runtime, planned.plan);
  options.limits = memory_limits(run.runtime, planned.plan);
  const Dimensions& dimensions = planned.problem.profile.dimensions;
  add_random_inputs(batches, model, dimensions, run.runtime.seed);
  const std::vector<std::string> notes = in_words({}, differences_from_plan(model, dimensions, options.sessions));

  keep_freed_memory();
  std::optional<RunReport> report = run_pipeline(split_as_planned(model, planned), batches, options);
  if (report) report->notes = notes;
  return finish_run(std::move(report), planned, run.runtime, run.output);
}

}  // namespace

Action define_run(CLI::App& command) {
  auto run = std::make_shared<RunCommand>();
  add_onnx_options(command, run->model);
  add_forward_plan_options(command, run->model.request);
  add_runtime_options(command, run->runtime);
  command.add_option("--output-dir", run->output_folder, "Write NAME.npy here for each output of the model")
      ->type_name("DIR")
      ->group("Output");
  add_output_options(command, run->output);
  add_examples(command, {"run model.onnx --devices 2 --micro-batches 8 --input input_ids=ids.npy --output-dir out",
                         "run model.onnx --plan plan.json --random-inputs --random-weights --trace trace.json"});
  return guarded(run->model.request, [run] { return run_model(*run); });
}

}  // namespace pipefit::app
