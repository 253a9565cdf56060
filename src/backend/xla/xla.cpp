// XLA, with each stage compiled as a program of its own.

#include "backend/backends.h"
#include "backend/common/compiled.h"
#include "backend/common/cuts.h"
#include "backend/common/training.h"
#include "backend/common/weight_placement.h"
#include "backend/xla/parameters.h"

namespace pipefit::backend {
namespace {

constexpr double kJaxMemoryFraction = 0.75;  // The default of XLA_PYTHON_CLIENT_MEM_FRACTION.

SizedModel size_module(const ParsedModel& model, const Request& request) {
  SizedModel sized = read_compiled(model, request, "an XLA program", request.use(&Deployment::module));
  if (request.trains() && !has_backward_pass(sized.profile)) {
    sized.profile.coded_notes.push_back({"training_roughly_estimated"});
  }
  return sized;
}

void train_module(const TrainingStep& step) {
  has_backward_pass(step.profile) ? keep_finished_step(step) : estimate_training(step);
}

void constrain_jax(Problem& problem, const PlanOptions& options) {
  if (rules_of(problem).model.backend != "xla") refuse(problem, "framework_needs_xla");
  list_parameters(problem);
  problem.may_start_stage.assign(problem.layering.layers.size(), true);
  note_untied_weights(problem, options);
}

}  // namespace

Backend xla() {
  return {.name = "xla",
          .runs = "xla",
          .size = size_module,
          .add_training = train_module,
          .cost_rules =
              [](const ModelTraits& traits) {
                return CostRules{.allocator = &heap_allocator(traits.order), .pool_share = kJaxMemoryFraction};
              },
          .emitter = "jax",
          .constrain = constrain_jax};
}

}  // namespace pipefit::backend
