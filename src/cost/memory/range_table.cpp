#include "pipefit/stage/range_table.h"

#include <tbb/enumerable_thread_specific.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "core/failure.h"
#include "core/task.h"
#include "cost/memory/allocator.h"
#include "cost/memory/growing_stage.h"

namespace pipefit {
namespace {

/// About 1 GB: every range of 8,000 layers, or far more layers on many devices.
constexpr std::size_t kMaxRanges = 32'000'000;

class RowWorker {
 public:
  RowWorker(const FoldedLayers& folded, const Layering& layering)
      : layering_(&layering),
        stage_(folded),
        own_bound_(folded.model->allocator().own_bound(folded.model->profile())) {}

  std::vector<RangeCost> row(std::size_t begin, const RangeTable::Worthwhile& worthwhile) {
    std::vector<RangeCost> costs;
    stage_.clear();
    if (own_bound_) own_bound_->clear();
    Bytes floor = 0;
    for (std::size_t last = begin; last < layering_->layers.size() && worthwhile(begin, last + 1, floor); ++last) {
      stage_.add(LayerId(last));
      RangeCost cost{stage_.memory(), stage_.stash(), stage_.traffic().measured_time, stage_.traffic().untimed};
      floor = cost.resident = stage_.resident();
      if (own_bound_) {
        floor = cost.resident = cost.memory = own_bound_->add(layering_->layers[LayerId(last)].operations);
        cost.stash = 0;
      }
      if (worthwhile(begin, last + 1, floor)) costs.push_back(cost);
    }
    return costs;
  }

 private:
  const Layering* layering_;
  GrowingStage stage_;
  std::unique_ptr<GrowingBound> own_bound_;
};

}  // namespace

RangeTable::RangeTable(const StageModel& model, const Layering& layering, const Worthwhile& worthwhile)
    : rows_(layering.layers.size()) {
  const FoldedLayers folded(model, layering);
  tbb::enumerable_thread_specific<std::unique_ptr<RowWorker>> workers;
  const Task progress("costing runs of layers", static_cast<std::int64_t>(rows_.size()));
  std::atomic<std::size_t> ranges = 0;
  tbb::parallel_for(std::size_t{0}, rows_.size(), [&](std::size_t begin) {
    // Isolated, so that a thread which waits inside a bound cannot start another row on the same worker.
    tbb::this_task_arena::isolate([&] {
      std::unique_ptr<RowWorker>& worker = workers.local();
      if (!worker) worker = std::make_unique<RowWorker>(folded, layering);
      rows_[begin] = worker->row(begin, worthwhile);
    });
    ranges += rows_[begin].size();
    if (ranges > kMaxRanges) {
      throw failure("too_many_stages_to_cost", {model.profile().name, rows_.size(), kMaxRanges});
    }
    progress.advance();
  });
}

std::vector<OperationId> operations_of(const Layering& layering, std::size_t begin, std::size_t end) {
  std::vector<OperationId> operations;
  for (std::size_t index = begin; index < end; ++index) {
    const std::vector<OperationId>& own = layering.layers[LayerId(index)].operations;
    operations.insert(operations.end(), own.begin(), own.end());
  }
  if (!std::ranges::is_sorted(operations)) std::ranges::sort(operations);
  return operations;
}

}  // namespace pipefit
