#pragma once

#include <span>
#include <vector>

#include "pipefit/stage/stage_model.h"

namespace pipefit::graph_search {

/// Bytes that the stage model is certain to charge to any stage with an operation, by operation. A variable that
/// several read counts for the first. With f micro-batches in flight, a stage takes at least
///
///     sum of resident  +  (f - 1 + own_stash) * sum of stash  +  largest working
struct MemoryLowerBound {
  explicit MemoryLowerBound(const StageModel& model);

  /// A resident variable with several readers, such as a tied embedding. A stage with only later ones pays for it too.
  struct Shared {
    double bytes = 0;
    std::span<const OperationId> readers;
  };

  IdVector<OperationId, double> resident;
  IdVector<OperationId, double> stash;
  IdVector<OperationId, double> working;  ///< Its other operands: all are in memory while it runs.
  std::vector<Shared> shared;
  int own_stash = 0;  ///< 1 if the running micro-batch's stash is held beside `working`.
};

}  // namespace pipefit::graph_search
