#pragma once

#include <cstdint>
#include <vector>

#include "read/xla/module.h"

namespace pipefit::xla {

/// How an instruction treats one of its operands. For a fusion this takes a look inside.
struct OperandUse {
  /// Each element is read only for the result's element at the same place, so the result may overwrite it.
  bool elementwise = false;
  /// The same by a GPU's wider rule: it may also pass through views, and into the reduction that the fusion does first.
  bool elementwise_on_gpu = false;
  bool reaches_result = false;  ///< Through elementwise operations and views alone.
  /// The extent of an axis from which one slice is read or written at a computed index; 0 if there is none.
  std::int64_t sliced_extent = 0;
};

/// What instructions do, seen through their fusions. One pass over the module finds it all.
class InstructionProperties {
 public:
  explicit InstructionProperties(const Module& module);

  [[nodiscard]] OperandUse use(const Instruction& instruction, std::size_t operand) const;
  /// The operand that leaf `leaf` of the result is always written over, or kNone.
  [[nodiscard]] std::uint32_t updated_operand(const Instruction& instruction, std::size_t leaf) const;
  /// Of matrix products and convolutions, and one for each element of an elementwise operation.
  [[nodiscard]] double flops(const Instruction& instruction) const;
  /// Whether it only copies, reorders or views one array, or pads it for its reader.
  [[nodiscard]] bool only_moves(const Instruction& instruction) const;
  /// Whether it is a fusion that ends by copying or reordering its result.
  [[nodiscard]] bool ends_in_move(const Instruction& instruction) const;
  /// The instruction itself or, for a fusion with no name from the framework, the last one inside that has one.
  [[nodiscard]] const Instruction& named(const Instruction& instruction) const;

 private:
  struct Fused {
    std::vector<OperandUse> uses;        ///< By parameter number.
    std::vector<std::uint32_t> updated;  ///< By leaf of the root.
    double flops = 0;
    const Instruction* named = nullptr;
    bool only_moves = true;
    bool ends_in_move = false;
  };

  [[nodiscard]] const Fused* inside(const Instruction& instruction) const;
  [[nodiscard]] Fused study(const Computation& computation) const;
  [[nodiscard]] std::uint32_t updated_parameter(InstructionId result) const;
  [[nodiscard]] std::int64_t sliced_extent(const Instruction& instruction) const;

  const Module* module_;
  std::vector<Fused> fused_;
};

}  // namespace pipefit::xla
