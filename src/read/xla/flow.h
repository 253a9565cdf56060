#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <optional>
#include <vector>

#include "read/xla/assignment.h"
#include "read/xla/instruction_properties.h"
#include "read/xla/module.h"

namespace pipefit::xla {

using ValueId = std::uint32_t;
using NodeId = std::uint32_t;

/// A list that is nearly always short, and then needs no allocation.
template <typename Item>
using Few = boost::container::small_vector<Item, 4>;

/// A program may have this many operations and arrays once its calls are inlined and its scans unrolled.
inline constexpr std::size_t kMaxExpansion = 8'000'000;

/// One array. Tuples are gone: an instruction that reads an element of one reads the array itself.
struct Value {
  enum class Kind : std::uint8_t {
    kParameter,
    kConstant,
    kComputed,
    kView,     ///< A bitcast of `base`.
    kCarried,  ///< Loop state as the body sees it: `base` in the first iteration, then `next` of the one before.
  };

  Kind kind = Kind::kComputed;
  bool is_result = false;
  InstructionId instruction = kNone;
  std::uint32_t leaf = 0;  ///< Its place in the instruction's result.
  ShapeId shape = 0;
  NodeId producer = kNone;
  ValueId base = kNone;  ///< For a computed value, the operand or donated parameter that it is always written over.
  ValueId next = kNone;
  const Placement* placement = nullptr;
};

/// An instruction that does work or makes a view.
struct Node {
  InstructionId instruction = kNone;
  Few<ValueId> inputs;
  Few<ValueId> outputs;
  Few<ValueId> reusable;  ///< Inputs that the first output may overwrite if this is their last use.
  double runs = 1;        ///< The product of the trip counts of the loops around it.
};

struct Loop {
  NodeId first = 0;
  NodeId end = 0;  ///< The `while` itself. It follows its body and reads all the state, which keeps that alive.
  std::int64_t trips = Instruction::kUnknown;
  std::vector<ValueId> carried;
  std::vector<ValueId> sliced;  ///< Arrays with an axis as long as the loop, of which the body takes one slice.
};

/// A module as one sequence, in the order that XLA uses for live ranges: calls, branches and loop bodies are inlined
/// where they run, each once.
struct Flow {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<Loop> loops;  ///< In the order in which they end, so inner loops come first.
  Few<ValueId> results;

  /// The value that holds the bytes: past views, and past loop state to what it starts as.
  [[nodiscard]] ValueId origin(ValueId value) const;
};

/// Throws Malformed if shapes and tuples do not agree, or past the limits on nesting and size.
[[nodiscard]] Flow flatten(const Module& module, const InstructionProperties& properties,
                           const std::optional<Assignment>& assignment);

/// Whether the entry computation is in the breadth-first order that XLA gives CPU programs.
[[nodiscard]] bool is_breadth_first(const Module& module);

/// Whether it is a GPU program whose order was chosen for memory alone. With collectives or transfers that overlap
/// other work, the order is chosen to hide their latency.
[[nodiscard]] bool is_ordered_for_memory(const Module& module);

}  // namespace pipefit::xla
