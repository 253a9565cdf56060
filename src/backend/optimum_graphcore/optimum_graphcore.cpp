// optimum-graphcore, which takes a count of blocks for each IPU.

#include "backend/backends.h"
#include "backend/common/cuts.h"
#include "backend/common/weight_placement.h"

namespace pipefit::backend {
namespace {

/// What [-1] expands to: an equal share, and all the spare blocks on the last IPU.
std::vector<std::size_t> layers_per_ipu_default(std::size_t blocks, std::size_t stages) {
  std::vector<std::size_t> counts(stages, blocks / stages);
  counts.back() += blocks % stages;
  return counts;
}

void constrain_optimum_graphcore(Problem& problem, const PlanOptions& options) {
  refuse_interleaving(problem, options);
  refuse_tensor_parallelism(problem);
  // The final norm follows the last block, so a count of 0 cannot give the whole head an IPU.
  cut_between_blocks(problem, {.embedding = true});
  set_default_counts(problem, layers_per_ipu_default);
  run_tied_modules_with_embedding(problem);
}

}  // namespace

Backend optimum_graphcore() {
  return {.name = "optimum-graphcore", .emitter = "layers-per-ipu", .constrain = constrain_optimum_graphcore};
}

}  // namespace pipefit::backend
