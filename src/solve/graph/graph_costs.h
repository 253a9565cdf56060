#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "pipefit/solve/graph_split.h"
#include "solve/graph/memory_lower_bound.h"
#include "solve/graph/unit_graph.h"

namespace pipefit::graph_search {

/// The cost of a stage that does not fit, or that its device cannot run.
inline constexpr double kImpossible = std::numeric_limits<double>::infinity();

/// Of the total weight: far above the rounding of a sum.
inline constexpr double kWeightSlack = 1e-9;

/// What the stage model says of a stage, under the request's objective.
double true_cost(const StageModel& model, const GraphSplitRequest& request, const GraphStage& stage);

/// The most weight that can be had for a budget, if units could be divided.
class Knapsack {
 public:
  Knapsack() = default;
  Knapsack(std::span<const double> weights, std::span<const double> prices);
  [[nodiscard]] double most_weight(double budget) const;

 private:
  std::vector<double> spent_{0};  ///< After each unit, the lowest price for its weight first.
  std::vector<double> gained_{0};
};

/// Additive figures for each unit. They never exceed what the stage model says, so they can rule stages out.
/// A slot is an accelerator's position, or host_slot() for any host.
class GraphCosts {
 public:
  /// Whether the stage model has the last word on a stage that the sums allow. Sums give times exactly, but bytes only
  /// for a placement workload.
  enum class Check : std::uint8_t { sums_only, stage_model };

  /// The first three arguments must outlive it.
  GraphCosts(const StageModel& model, const GraphSplitRequest& request, const UnitGraph& graph,
             const MemoryLowerBound& least_bytes, Check check = Check::sums_only);

  [[nodiscard]] const UnitGraph& graph() const { return *graph_; }
  [[nodiscard]] std::size_t accelerators() const { return request_->devices.size(); }
  [[nodiscard]] std::size_t hosts() const { return hosts_; }
  [[nodiscard]] std::size_t host_slot() const { return accelerators(); }
  [[nodiscard]] bool may_leave_devices_empty() const { return !request_->use_every_device; }

  /// By unit: its time on the fastest accelerator or its least bytes on any, whichever the objective is about.
  [[nodiscard]] std::span<const double> weights() const { return weights_; }
  [[nodiscard]] double total_weight() const { return total_weight_; }

  /// No stage in that slot that costs `limit` or less weighs more.
  [[nodiscard]] double most_weight(std::size_t slot, double limit) const;

  /// Some unit costs this much wherever it goes.
  [[nodiscard]] double max_unit_cost() const;

  /// Whether a stage has cost less than its bound, as one can when the compiler schedules it afresh.
  [[nodiscard]] bool bound_failed() const { return bound_failed_; }

  [[nodiscard]] GraphStage stage_of(std::span<const Unit> units, std::size_t slot) const;

 private:
  friend class IdealCosts;

  /// Slots in which every stage costs the same.
  struct Kind {
    Device device;
    int in_flight = 1;
    double capacity = kImpossible;
    double fullness = 1;        ///< What a byte adds to the objective of memory.
    std::vector<double> times;  ///< By unit.
    std::vector<double> bytes;  ///< By unit: resident, and stashed for the micro-batches in flight.
    Knapsack weight_for_time;
    Knapsack weight_for_bytes;
  };

  /// A resident variable that is counted in `owner`, though other units read it too.
  struct SharedBytes {
    double bytes = 0;
    Unit owner = 0;
    std::vector<Unit> others;
  };

  void find_shared_bytes(const MemoryLowerBound& least_bytes);
  void add_slot(const Device& device, int in_flight, const MemoryLowerBound& least_bytes);
  void weigh_units();
  [[nodiscard]] bool by_time() const { return request_->objective == Objective::time; }

  const StageModel* model_;
  const GraphSplitRequest* request_;
  const UnitGraph* graph_;
  Check check_;
  std::size_t hosts_;
  std::vector<Kind> kinds_;
  std::vector<std::size_t> kind_of_slot_;
  std::vector<double> working_;      ///< The largest sum of one operation's other operands.
  std::vector<double> host_only_;    ///< 1 or 0, so that it can be summed.
  std::vector<Unit> by_working_;     ///< Those with a working set, the largest first.
  std::vector<SharedBytes> shared_;  ///< The largest few.
  std::vector<double> weights_;
  double total_weight_ = 0;
  std::vector<Net> nets_;
  mutable std::atomic<bool> bound_failed_ = false;
};

}  // namespace pipefit::graph_search
