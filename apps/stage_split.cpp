#include "stage_split.h"

#include <fmt/format.h>

#include <filesystem>
#include <vector>

#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/log.h"

namespace pipefit::app {

void add_onnx_options(CLI::App& command, ModelOptions& options) {
  command.add_option("MODEL", options.path, "An ONNX model")->type_name("FILE.onnx")->required();
  add_option(command, options.request, "dim");
}

void add_forward_plan_options(CLI::App& command, Request& request) {
  add_option(command, request, "layer-regex");
  add_plan_options(command, request);
  for (CLI::Option* option : command.get_options()) {
    if (option->get_group() == "Training") option->group("");
  }
}

graph::Model load_onnx(const std::string& path) {
  if (path == "-" || std::filesystem::is_directory(path) || !graph::looks_like_onnx(MappedFile(path).bytes())) {
    if (path != "-") parse_model(path);  // For what no reader accepts, its error says more.
    throw Error(fmt::format("{} is not an ONNX file", path),
                "only an ONNX model can be split or run: name its uncompressed .onnx file");
  }
  return graph::load_model(path);
}

PlanResult plan_forward_pass(const ModelOptions& options) {
  if (with_saved_options(options.request).trains()) {
    throw Error("this command takes a plan for inference, not for training",
                "leave out the training options, or use pipefit train");
  }
  PlanResult planned = evaluate(parse_model(options.path), options.request, false);
  if (!planned.plan.fits) log_warning("the plan does not fit: pipefit plan says why, and what would");
  return planned;
}

graph::ModelSplit split_as_planned(const graph::Model& model, const PlanResult& planned) {
  std::vector<std::vector<int>> nodes;
  for (const Stage& stage : planned.plan.stages) {
    nodes.emplace_back();
    for (const OperationId operation : stage.operations) nodes.back().push_back(static_cast<int>(operation.index()));
  }
  return graph::split_model(model, nodes, planned.problem.profile.dimensions);
}

}  // namespace pipefit::app
