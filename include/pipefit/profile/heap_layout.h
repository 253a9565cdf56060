#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "pipefit/profile/data_flow.h"

namespace pipefit {

/// Profile::attributes has this entry if the compiler runs each operation as soon as it can, as XLA's CPU back end
/// does. A part of such a program is then scheduled afresh: what it receives is there from the start.
inline constexpr const char* kScheduleAttribute = "schedule";
inline constexpr const char* kBreadthFirst = "breadth-first";

/// The type of an operation that is one layer's part of another layer's fusion. Its result, a seam, is stored only
/// where it crosses a cut. The seam's Variable::storage, if any, is the same tensor as another fusion stores it.
/// Operation::touched has the inputs that the seam may be written over.
inline constexpr std::string_view kSeamType = "fusion-part";

bool is_seam(const Profile& profile, const DataFlow& flow, VariableId id);

/// Whether a stage that makes the variable may need no memory for it: it is a seam, or a cut lets a seam absorb it.
bool may_be_fused_away(const Profile& profile, const DataFlow& flow, VariableId id);

/// What XLA reserves for a program.
struct HeapLayout {
  Bytes arguments = 0;    ///< Constants too.
  Bytes results = 0;      ///< Without those that are written over donated arguments.
  Bytes temporaries = 0;  ///< The heap.
  BytesByRole roles;      ///< Adds up to the total. The heap is taken at its fullest, with its gaps as scratch.

  [[nodiscard]] Bytes total() const { return arguments + results + temporaries; }
};

/// Assigns the buffers of `operations`, as a program of their own, by XLA's rules:
/// 1. What they read from elsewhere is an argument, and what is read elsewhere a result. Each has its own allocation.
/// 2. From the largest temporary down, each borrows the smallest result or donated argument that is idle for its whole
///    life. An allocation is lent to one temporary at a time.
/// 3. The rest go into one heap, each in the tightest gap. The smaller heap of two orders wins: by size and by life.
/// Only variables in memory space `space` count. The operations are in schedule order.
HeapLayout lay_out_heap(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                        std::uint8_t space = 0);

}  // namespace pipefit
