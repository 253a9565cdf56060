#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "commands.h"
#include "doubts.h"
#include "options.h"
#include "output/emit/emitters.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/output/plan_views.h"
#include "plan/evaluate.h"

namespace pipefit::app {
namespace {

/// Whether a person sees the verdict in the output. CSV and TSV log it themselves.
bool hides_verdict(const OutputOptions& output) {
  return output.format == Format::json ||
         (output.format == Format::table && !output.path.empty() && output.path != "-");
}

int sweep(const ParsedModel& model, const Request& request, const OutputOptions& output) {
  const auto [problem, plans] = evaluate_sweep(model, request);
  write_output(output, render_sweep(problem, plans, style_of(output)));
  const auto fitting = std::ranges::find_if(plans, &Plan::fits);
  if (fitting == plans.end()) log_warning(plan_verdict(problem, plans.back()));
  return exit_code_of(problem, fitting == plans.end() ? plans.back() : *fitting);
}

void write_plan(const PlanResult& result, const OutputOptions& output) {
  write_output(output, render_plan(result, style_of(output)));
  if (result.plan.fits || !hides_verdict(output)) return;
  log_warning(plan_verdict(result.problem, result.plan));
  for (const std::string& advice : in_words(result.advice, result.coded_advice)) log_info("  " + advice);
}

/// The output is for a script to read, and the table for the person who runs it.
void write_snippet(const PlanResult& result, const std::string& emitter, const OutputOptions& output) {
  const std::string text = emit_plan(find_emitter(emitter), result.problem, result.plan);
  const std::string table = render_plan(result, {});
  for (const std::string_view line : split(table, '\n')) log_info(line);
  if (!result.plan.fits) log_warning("this plan does not fit");
  write_output(output, text);
}

}  // namespace

Action define_plan(CLI::App& command) {
  struct Arguments {
    ModelOptions model;
    OutputOptions output;
  };
  const auto arguments = std::make_shared<Arguments>();
  add_model_options(command, arguments->model);
  add_plan_options(command, arguments->model.request);
  add_output_options(command, arguments->output);
  add_examples(command, {"plan model.onnx --dim batch=8 --dim sequence=512 --devices 4 --memory 24GB",
                         "plan model.onnx --dim sequence=512 --device l4 --devices 2 --maximize batch",
                         "plan xla_dump/ --training --devices 1..8 --device tpu-v5e --objective time",
                         "plan Llama-3.1-70B/ --devices 4 --device h100 --maximize cache --emit vllm",
                         "plan profile.pop --devices 4 -o plan.json"});
  return checking_options(arguments->model.request, [arguments, format = command.get_option("--format")] {
    const auto& [model, output] = *arguments;
    const std::string& emit = model.request.deployment.emit;
    if (!model.request.deployment.device_sweep.empty()) return sweep(parse_model(model.path), model.request, output);
    const PlanResult result = evaluate(parse_model(model.path), model.request);
    if (!emit.empty() && output.format == Format::table) {
      write_snippet(result, emit, output);
    } else {
      write_plan(result, output);
      if (!emit.empty() && format->empty()) {
        log_info(
            fmt::format("note: {} has the whole plan, as its extension asks; for the {} text alone, add --format table",
                        output.path, emit));
      }
    }
    return exit_code_of(result.problem, result.plan);
  });
}

}  // namespace pipefit::app
