#include <memory>

#include "backend/lower.h"
#include "commands.h"
#include "doubts.h"
#include "options.h"
#include "output/profile/views.h"
#include "pipefit/output/layer_pairs.h"

namespace pipefit::app {
namespace {

using ListingView = std::string (*)(const StageModel&, const Layering&, const Style&);

template <auto kView>
std::string of_profile(const StageModel& model, const Layering& layering, const Style& style) {
  return kView(model.profile(), layering, style);
}

Action define_listing(CLI::App& command, ListingView view) {
  const auto model = std::make_shared<ModelOptions>();
  const auto output = std::make_shared<OutputOptions>();
  add_model_options(command, *model);
  add_output_options(command, *output);
  return checking_options(model->request, [model, output, view] {
    const SizedModel sized = size_model(parse_model(model->path), model->request);
    review(sized.profile);
    write_output(*output, view(stage_model_of(sized), layers_of(sized, model->request), style_of(*output)));
    return kDone;
  });
}

}  // namespace

Action define_ops(CLI::App& command) {
  add_examples(command, {"ops model.onnx --dim batch=8 | less -S", "ops xla_dump/ --format csv -o ops.csv"});
  return define_listing(command, render_operations);
}

Action define_layers(CLI::App& command) {
  add_examples(command, {"layers model.onnx --dim batch=8", R"(layers profile.pop --layer-regex 'block_(\d+)')"});
  return define_listing(command, render_layers);
}

Action define_affinity(CLI::App& command) {
  add_examples(command, {"affinity model.onnx --dim batch=1 --dim sequence=512", "affinity report/ --format csv"});
  return define_listing(command, of_profile<render_affinity>);
}

Action define_communication(CLI::App& command) {
  add_examples(command,
               {"communication model.onnx --dim batch=1 --dim sequence=512", "communication report/ --format csv"});
  return define_listing(command, of_profile<render_communication>);
}

}  // namespace pipefit::app
