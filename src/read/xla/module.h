#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "read/xla/shape.h"

namespace pipefit::xla {

using InstructionId = std::uint32_t;
using ComputationId = std::uint32_t;
using ShapeIndex = std::vector<std::int64_t>;

inline constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

/// The opcodes that move or share storage in a way of their own. All others make new arrays from their operands.
enum class Opcode : std::uint8_t {
  kOther,
  kElementwise,
  kParameter,
  kConstant,
  kTuple,
  kGetTupleElement,
  kBitcast,
  kForward,  ///< Gives its first operand back: barriers and the like.
  kCopy,
  kConvert,
  kRelayout,  ///< `reshape` and `transpose`.
  kFusion,
  kCall,
  kWhile,
  kConditional,
  kDot,
  kConvolution,
  kCustomCall,
  kDynamicSlice,
  kDynamicUpdateSlice,
  kScatter,
  kAsyncStart,
  kAsyncDone,
};

[[nodiscard]] Opcode classify_opcode(std::string_view name);

[[nodiscard]] inline bool is_elementwise(Opcode opcode) {
  return opcode == Opcode::kElementwise || opcode == Opcode::kConvert;
}

[[nodiscard]] inline bool moves_elements(Opcode opcode) {
  return opcode == Opcode::kBitcast || opcode == Opcode::kCopy || opcode == Opcode::kRelayout;
}

/// An output that is written into an operand's storage. For a module, the operand is a parameter.
struct Alias {
  ShapeIndex output;
  std::int64_t operand = 0;
  ShapeIndex operand_index;
};

/// A run of a module's `operands`, `callees` or `aliases`. Flat tables keep a module smaller than its text.
struct Run {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

struct Instruction {
  static constexpr std::int64_t kUnknown = -1;

  std::string_view name;
  std::string_view type;     ///< The opcode as XLA spells it.
  std::string_view op_name;  ///< The framework's name for it, which holds its scope.
  std::string_view source_file;
  /// A parameter's number, a tuple index, an integer constant's value, a loop's trip count, the length that a matrix
  /// product sums over, or a convolution kernel's output axis.
  std::int64_t number = kUnknown;
  Run operands;
  Run callees;  ///< For a loop, the body and then the condition.
  Run aliases;
  ShapeId shape = 0;
  std::uint32_t source_line = 0;
  Opcode opcode = Opcode::kOther;
  bool has_gpu_config = false;
};

/// Its instructions are in schedule order, each after its operands. It calls only earlier computations.
struct Computation {
  InstructionId first = 0;
  InstructionId end = 0;
  InstructionId root = 0;
};

/// An HLO module, from text or a proto. Its strings are views of the input or of `owned`.
struct Module {
  std::string_view name;
  bool is_scheduled = false;
  std::int64_t partitions = 1;
  ComputationId entry = kNone;
  std::vector<Computation> computations;
  std::vector<Instruction> instructions;
  std::vector<Shape> shapes;
  std::vector<InstructionId> operands;
  std::vector<ComputationId> callees;
  std::vector<Alias> aliases;
  std::vector<Alias> donations;
  std::deque<std::string> owned;

  [[nodiscard]] std::span<const InstructionId> operands_of(const Instruction& instruction) const {
    return std::span(operands).subspan(instruction.operands.first, instruction.operands.count);
  }
  [[nodiscard]] std::span<const ComputationId> callees_of(const Instruction& instruction) const {
    return std::span(callees).subspan(instruction.callees.first, instruction.callees.count);
  }
  [[nodiscard]] std::span<const Alias> aliases_of(const Instruction& instruction) const {
    return std::span(aliases).subspan(instruction.aliases.first, instruction.aliases.count);
  }
  [[nodiscard]] const Shape& shape_of(InstructionId id) const { return shapes[instructions[id].shape]; }
};

/// The product of the extents of an instruction's first operand on `axes`.
[[nodiscard]] std::int64_t contracted_length(const Module& module, const Instruction& instruction,
                                             std::span<const std::int64_t> axes);

/// Takes what a back end's JSON configuration says of the device, a loop's trip count or a library matrix product.
void read_backend_config(const Module& module, Instruction& instruction, std::string_view config);

/// Resolves stack frame ids, which count from 1, to source lines.
struct StackFrames {
  struct Location {
    std::int64_t file = 0;
    std::int64_t line = 0;
  };
  std::vector<std::string_view> files;
  std::vector<Location> locations;
  std::vector<std::int64_t> frame_locations;

  /// Leaves the instruction as it is if the tables lack the frame, as they do in dumps with the names removed.
  void locate(Instruction& instruction, std::int64_t frame) const;
};

}  // namespace pipefit::xla
