#pragma once

#include <memory>
#include <span>
#include <vector>

#include "pipefit/profile/data_flow.h"
#include "pipefit/stage/device.h"
#include "pipefit/stage/memory_use.h"

namespace pipefit {

class Allocator;
struct CostRules;
class TimeModel;

/// What crosses the boundary of a stage for one micro-batch, each tensor once.
struct Traffic {
  Bytes in = 0;
  Bytes out = 0;
  double measured_time = 0;  ///< Of the tensors that have a Variable::transfer_time.
  Bytes untimed = 0;         ///< Bytes of the others.

  /// Counts a tensor that comes in or goes out; a `sign` of -1 takes it back.
  void count(const Variable& variable, bool incoming, int sign = 1);
};

/// What any set of operations costs on one device. Sets are in schedule order. Thread-safe.
///
/// With Allocation::on_demand a stage runs a forward pass and, in training, a backward pass. It holds
/// - its resident variables (weights, cache, gradient sums, optimiser state) throughout;
/// - what a pass takes from outside itself, for the whole pass: inputs, received tensors, the stash;
/// - what a pass hands on, from its producer to the end of the pass;
/// - any other tensor from its producer to its last consumer, a view counting as the storage that it shares;
/// - the stash of each other micro-batch in flight.
/// A tensor goes straight to the stages that read it, so one that only passes by is not held.
class StageModel {
 public:
  /// The profile must outlive the model.
  explicit StageModel(const Profile& profile);
  StageModel(const Profile& profile, const CostRules& rules);

  [[nodiscard]] const Profile& profile() const { return *profile_; }
  [[nodiscard]] const DataFlow& flow() const { return flow_; }

  [[nodiscard]] const CostRules& rules() const { return *rules_; }
  [[nodiscard]] const Allocator& allocator() const { return *allocator_; }

  /// Whether a RangeTable's figures are those of memory().
  [[nodiscard]] bool bound_is_exact(int in_flight) const;

  [[nodiscard]] MemoryUse memory(std::span<const OperationId> operations, int in_flight = 1) const;

  /// memory() of many sets, faster than one call for each. MemoryUse::by_tile is left empty.
  [[nodiscard]] std::vector<MemoryUse> memory_of_each(std::span<const std::vector<OperationId>> sets) const;

  [[nodiscard]] Traffic traffic(std::span<const OperationId> operations) const;

  /// Its measured time or that of a product of its size, else cycles at the device's clock, else a roofline estimate.
  [[nodiscard]] double operation_time(OperationId operation, const Device& device) const;

  /// Time for one micro-batch: the operations, plus the transfers in and out.
  [[nodiscard]] double time(std::span<const OperationId> operations, const Device& device) const;

  [[nodiscard]] Origin time_origin() const;

  /// Whether any times come from the roofline, and so from the device's published figures.
  [[nodiscard]] bool uses_roofline() const;

  /// What each stage holds whatever its operations, on a one-tile device.
  [[nodiscard]] const MemoryUse& overhead() const { return overhead_; }

 private:
  const Profile* profile_;
  DataFlow flow_;
  MemoryUse overhead_;
  std::shared_ptr<const CostRules> rules_;
  const Allocator* allocator_;
  std::shared_ptr<const TimeModel> times_;
};

/// The floating-point width that most weight bytes have; 0 if most are integers or there are none.
int dominant_float_bits(const Profile& profile);

double transfer_time(const Traffic& traffic, const Device& device);

}  // namespace pipefit
