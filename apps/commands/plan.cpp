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
  return checking_options(arguments->model.request, [arguments] {
    const Request& request = arguments->model.request;
    const OutputOptions& output = arguments->output;
    const ParsedModel model = parse_model(arguments->model.path);
    if (!request.deployment.device_sweep.empty()) {
      const auto [problem, plans] = evaluate_sweep(model, request);
      write_output(output, render_sweep(problem, plans, style_of(output)));
      return exit_code_of(problem, *std::ranges::max_element(plans, {}, &Plan::fits));
    }
    const PlanResult result = evaluate(model, request);
    if (request.deployment.emit.empty() || output.format != Format::table) {
      write_output(output, render_plan(result, style_of(output)));
    } else {  // Standard output is for a script to read, and the table for the person who runs it.
      const std::string text = emit_plan(find_emitter(request.deployment.emit), result.problem, result.plan);
      const std::string table = render_plan(result, {});
      for (const std::string_view line : split(table, '\n')) log_info(line);
      if (!result.plan.fits) log_warning("this plan does not fit");
      write_output(output, text);
    }
    return exit_code_of(result.problem, result.plan);
  });
}

}  // namespace pipefit::app
