// XLA, with each stage compiled as a program of its own.

#include "backend/backends.h"
#include "backend/common/compiled.h"
#include "backend/common/training.h"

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

}  // namespace

Backend xla() {
  return {.name = "xla",
          .runs = "xla",
          .size = size_module,
          .add_training = train_module,
          .cost_rules = [](const ModelTraits& traits) {
            return CostRules{.allocator = &heap_allocator(traits.breadth_first), .pool_share = kJaxMemoryFraction};
          }};
}

}  // namespace pipefit::backend
