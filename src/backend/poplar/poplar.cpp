// Poplar on IPUs, with the live intervals of the compile that was profiled.

#include "backend/backends.h"
#include "backend/common/compiled.h"
#include "backend/common/training.h"

namespace pipefit::backend {

Backend poplar() {
  return {.name = "poplar",
          .runs = "poplar",
          .size = [](const ParsedModel& model,
                     const Request& request) { return read_compiled(model, request, "a Poplar profile"); },
          .add_training = keep_finished_step,
          .cost_rules = [](const ModelTraits&) { return CostRules{&tile_allocator()}; }};
}

}  // namespace pipefit::backend
