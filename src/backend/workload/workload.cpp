// The placement problem of Tarnawski et al.: a stage costs the sum of its nodes and of the edges that it cuts.

#include "backend/backends.h"
#include "backend/common/training.h"

namespace pipefit::backend {

Backend workload() {
  return {
      .name = "workload", .runs = "workload", .add_training = keep_finished_step, .cost_rules = [](const ModelTraits&) {
        return CostRules{.additive = true};
      }};
}

}  // namespace pipefit::backend
