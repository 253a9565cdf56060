#pragma once

#include <functional>
#include <vector>

#include "pipefit/layers/layers.h"
#include "pipefit/stage/stage_model.h"

namespace pipefit {

/// A run of layers as one stage. A lower bound on StageModel::memory; StageModel::bound_is_exact says if it is equal.
struct RangeCost {
  Bytes memory = 0;  ///< On the fullest tile, with one micro-batch in flight.
  Bytes stash = 0;   ///< Added by each further one.
  double measured_transfer_time = 0;
  Bytes untimed_transfer = 0;
  Bytes resident = 0;
};

/// The cost of every run of layers that is worth knowing, each row grown a layer at a time.
class RangeTable {
 public:
  /// Whether layers [begin, end) could be part of a good plan, given that they, and any longer run from `begin`, take
  /// at least `floor` bytes. Once it is false for an `end`, it must be false for all later ones.
  using Worthwhile = std::function<bool(std::size_t begin, std::size_t end, Bytes floor)>;

  RangeTable(const StageModel& model, const Layering& layering, const Worthwhile& worthwhile);

  /// The largest `end` in the table for `begin`; `begin` itself if there is none.
  [[nodiscard]] std::size_t reach(std::size_t begin) const { return begin + rows_[begin].size(); }
  [[nodiscard]] const RangeCost& at(std::size_t begin, std::size_t end) const { return rows_[begin][end - begin - 1]; }

 private:
  std::vector<std::vector<RangeCost>> rows_;
};

/// The operations of layers [begin, end), in schedule order.
std::vector<OperationId> operations_of(const Layering& layering, std::size_t begin, std::size_t end);

}  // namespace pipefit
