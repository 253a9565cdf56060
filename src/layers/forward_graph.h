#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "pipefit/profile/data_flow.h"

namespace pipefit::layering {

enum class Kind : std::uint8_t {
  flowing,   ///< A forward operation on the path from the inputs.
  constant,  ///< A forward operation that needs no input, so it can run wherever it is read.
  trailing,  ///< Backward, update, or downstream of either.
};

/// The weights that an operation reads, directly or through constant operations such as a transpose.
struct WeightUse {
  VariableId largest;
  int matrices = 0;  ///< Weights of two or more dimensions: what tells a projection from a norm or a bias.
  Bytes bytes = 0;
};

/// The forward tensors that cross one point of the schedule.
struct Width {
  int tensors = 0;
  Bytes bytes = 0;
  int on_path = 0;  ///< Without those that cross every cut alike, such as a mask.
  auto operator<=>(const Width&) const = default;
};

/// A profile's operations as a graph whose edges all run forwards in the schedule.
class ForwardGraph {
 public:
  ForwardGraph(const Profile& profile, bool marks_inputs);

  [[nodiscard]] const Profile& profile() const { return *profile_; }
  [[nodiscard]] const DataFlow& flow() const { return flow_; }

  [[nodiscard]] std::span<const OperationId> producers(OperationId id) const { return producers_.of(id); }
  [[nodiscard]] std::span<const OperationId> consumers(OperationId id) const { return consumers_.of(id); }
  [[nodiscard]] Kind kind(OperationId id) const { return kinds_[id]; }
  [[nodiscard]] const WeightUse& weights(OperationId id) const { return weights_[id]; }

  /// The flowing operations, in schedule order.
  [[nodiscard]] std::span<const OperationId> flowing() const { return flowing_; }

  /// How many flowing operations have this as their largest weight.
  [[nodiscard]] int uses(VariableId weight) const { return uses_[weight]; }

  /// What a cut just before this operation would have to send.
  [[nodiscard]] Width width_before(OperationId id) const { return widths_[id.index()]; }

 private:
  struct Adjacency {
    std::vector<std::uint32_t> first;
    std::vector<OperationId> neighbours;
    [[nodiscard]] std::span<const OperationId> of(OperationId id) const {
      return std::span(neighbours).subspan(first[id.index()], first[id.index() + 1] - first[id.index()]);
    }
  };

  [[nodiscard]] OperationId source_of(VariableId id) const;
  [[nodiscard]] bool is_weight(VariableId id) const;
  [[nodiscard]] bool reads_input(OperationId id) const;
  [[nodiscard]] WeightUse gather_weights(OperationId id, Bytes large) const;
  [[nodiscard]] IdVector<OperationId, bool> find_main_path() const;
  void link();
  void classify(bool marks_inputs);
  void count_residual_inputs();
  void measure_widths();

  const Profile* profile_;
  DataFlow flow_;
  Adjacency producers_;
  Adjacency consumers_;
  IdVector<OperationId, Kind> kinds_;
  IdVector<OperationId, WeightUse> weights_;
  IdVector<VariableId, int> uses_;
  std::vector<OperationId> flowing_;
  std::vector<Width> widths_;
};

/// Calls visit(variable) for all that the operation reads or touches.
template <typename Visit>
void for_each_operand(const Operation& operation, Visit visit) {
  for (const VariableId variable : operation.inputs) visit(variable);
  for (const VariableId variable : operation.touched) visit(variable);
}

}  // namespace pipefit::layering
