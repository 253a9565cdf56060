#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "pipefit/profile/data_flow.h"
#include "profile/traits.h"

namespace pipefit::heap {

/// Finds operations in a sorted set.
class OperationSet {
 public:
  OperationSet(const Profile& profile, std::span<const OperationId> operations)
      : operations_(operations), is_whole_(operations.size() == profile.operations.size()) {}

  [[nodiscard]] std::span<const OperationId> operations() const { return operations_; }
  [[nodiscard]] bool is_whole() const { return is_whole_; }
  [[nodiscard]] bool contains(OperationId id) const {
    return is_whole_ ? id.valid() : std::ranges::binary_search(operations_, id);
  }
  [[nodiscard]] bool contains_all(std::span<const OperationId> ids) const {
    return std::ranges::all_of(ids, [this](OperationId id) { return contains(id); });
  }

 private:
  std::span<const OperationId> operations_;
  bool is_whole_;
};

/// An operation as a stage runs it.
struct Step {
  enum class Kind : std::uint8_t {
    runs,
    dropped_copy,  ///< Its readers read its input.
    added_copy,    ///< It is no operation. Later readers of its input read the copy.
  };
  OperationId operation;
  std::vector<VariableId> inputs;  ///< What it reads from memory.
  Kind kind = Kind::runs;
};

/// The schedule that XLA would give the set as a program of its own. A seam inside it is fused away again.
[[nodiscard]] std::vector<Step> steps_of(const Profile& profile, const DataFlow& flow, const OperationSet& set,
                                         StageOrder order);

}  // namespace pipefit::heap
