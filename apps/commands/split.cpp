#include <memory>
#include <string>
#include <vector>

#include "commands.h"
#include "core/command_files.h"
#include "doubts.h"
#include "graph/split/split_files.h"
#include "stage_split.h"

namespace pipefit::app {
namespace {

struct SplitCommand {
  ModelOptions model;
  std::string folder;
  OutputOptions output;
};

Table written_stages_table(const PlanResult& planned, const std::vector<graph::WrittenStage>& written) {
  Table table{.columns = {{"stage", "stage"},
                          {"layer_from", "from"},
                          {"layer_to", "to"},
                          {"file", "file"},
                          {"weight_bytes", "weights"},
                          {"predicted_peak", "predicted peak"}}};
  const auto& layers = planned.problem.layering.layers;
  for (std::size_t index = 0; index < written.size(); ++index) {
    const Stage& stage = planned.plan.stages[index];
    table.rows.push_back({count_cell(index), layers[stage.first_layer].name, layers[stage.last_layer].name,
                          written[index].file, cell::Size{written[index].weight_bytes},
                          cell::Size{stage.memory.fullest_tile}});
  }
  return table;
}

}  // namespace

Action define_split(CLI::App& command) {
  auto split = std::make_shared<SplitCommand>();
  add_onnx_options(command, split->model);
  add_forward_plan_options(command, split->model.request);
  command.add_option("-o,--output", split->folder, "The folder for stage_K.onnx and manifest.json")
      ->type_name("DIR")
      ->required()
      ->group("Output");
  add_format_option(command, split->output.format);
  add_examples(command, {"split model.onnx --dim batch=8 --dim sequence=512 --devices 4 -o stages",
                         "split model.onnx --plan plan.json -o stages"});
  return checking_options(split->model.request, [split] {
    for (const auto& file : graph::files_of_earlier_split(split->folder)) declare_output(file);
    const graph::Model model = load_onnx(split->model.path);
    const PlanResult planned = plan_forward_pass(split->model);
    const auto written = graph::write_split(model, split_as_planned(model, planned), split->folder);
    write_output(split->output, render(written_stages_table(planned, written), style_of(split->output)));
    return exit_code_of(planned.problem, planned.plan);
  });
}

}  // namespace pipefit::app
