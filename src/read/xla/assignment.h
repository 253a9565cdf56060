#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "read/xla/module.h"

namespace pipefit::xla {

/// One block of memory that XLA's runtime reserves for the whole run.
struct BufferAllocation {
  Bytes bytes = 0;
  std::int64_t color = 0;  ///< Its memory space.
  bool is_parameter = false;
  bool is_output = false;
  bool is_constant = false;
  bool is_thread_local = false;

  [[nodiscard]] bool is_temporary() const { return !is_parameter && !is_output && !is_constant && !is_thread_local; }
};

/// Where one array of an instruction's result lies.
struct Placement {
  std::string_view instruction;
  ShapeIndex index;
  std::uint32_t allocation = 0;
  Bytes offset = 0;
  Bytes bytes = 0;
};

/// The compiler's buffer assignment.
struct Assignment {
  std::vector<BufferAllocation> allocations;
  std::vector<Placement> placements;
  bool is_checked = false;  ///< Its text is known to be whole, as the sizes add up to a total that XLA stated.

  [[nodiscard]] Bytes total() const;
  /// Throws Malformed if the placement is not inside the last allocation, to which it belongs.
  void place(std::string_view instruction, ShapeIndex index, std::int64_t offset, std::int64_t bytes);
  /// Throws Malformed if the size is negative or larger than any device.
  BufferAllocation& allocate(std::int64_t bytes);
};

/// Parses a `-buffer-assignment.txt`. Up to JAX 0.9 its total follows, which must be the sum of the allocations. Later
/// the total opens `values`, the `-buffer-assignment-values.txt`, which is empty here if XLA did not write it.
/// The result refers to `text`. Throws Malformed with the line's number.
[[nodiscard]] Assignment parse_assignment_text(std::string_view text, std::string_view values = {});

/// With no total, a text that is cut off between two lines still parses, and it is the temporaries that come last.
/// Throws Malformed unless every kernel of the module has a place for its result.
void check_is_whole(const Assignment& assignment, std::string_view text, const Module& module);

}  // namespace pipefit::xla
