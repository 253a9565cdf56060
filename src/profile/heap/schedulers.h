#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <string_view>
#include <vector>

#include "profile/heap/packing.h"

namespace pipefit::heap {

using Indices = boost::container::small_vector<std::uint32_t, 4>;

/// A program as XLA's schedulers see it. Each instruction follows its operands, and the last is the result's tuple.
struct Computation {
  struct Array {
    Bytes bytes = 0;
    std::uint32_t maker = 0;
    bool stays = false;                    ///< To the end: a result, or an argument that is not donated.
    std::uint32_t overwrites = kNoBuffer;  ///< An array whose place it takes if its maker is the last to read that.
  };
  struct Instruction {
    enum class Kind : std::uint8_t { work, argument, tuple_element };
    Kind kind = Kind::work;
    bool is_scalar = false;
    std::string_view name;
    Indices operands;  ///< Each once.
    Indices arrays;    ///< Of its result. A view has those of its operand.
    Indices users;
  };

  std::vector<Array> arrays;
  std::vector<Instruction> instructions;
};

/// The instructions in the order that XLA gives a GPU program. Of three orders it takes the one with the fewest live
/// bytes at its peak: greedy by the bytes that each instruction frees, depth first by fan-out, and plain post-order.
[[nodiscard]] std::vector<std::uint32_t> least_memory_order(const Computation& computation);

}  // namespace pipefit::heap
