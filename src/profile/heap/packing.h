#pragma once

#include <boost/container/small_vector.hpp>
#include <cstdint>
#include <limits>
#include <span>

#include "pipefit/profile/profile.h"

namespace pipefit::heap {

inline constexpr std::uint32_t kNoBuffer = std::numeric_limits<std::uint32_t>::max();

/// An array that needs memory from step `first` to step `last`, both included.
struct Buffer {
  Bytes bytes = 0;
  std::uint32_t first = 0;
  std::uint32_t last = 0;
  Role role = Role::scratch;
  std::uint32_t allocation = kNoBuffer;  ///< Of the result or donated argument that it lies in.
  std::uint32_t reuses = kNoBuffer;      ///< An earlier buffer that ends as this one starts and may share its place.
  std::uint32_t copies = kNoBuffer;      ///< The buffer that it is a copy of, whose allocation it may not borrow.
  boost::container::small_vector<std::uint32_t, 4> operands;
};

/// Sets Buffer::allocation for the buffers that can borrow one. Those that have one already own it.
void lend_allocations(std::span<Buffer> buffers, std::span<const Bytes> allocation_bytes);

struct Heap {
  Bytes bytes = 0;
  BytesByRole fullest;  ///< What is in it when it is fullest.
};

inline constexpr Bytes kCpuAlignment = 64;
inline constexpr Bytes kGpuAlignment = 256;

/// Packs the buffers that have no allocation.
[[nodiscard]] Heap pack_heap(std::span<const Buffer> buffers, Bytes alignment = kCpuAlignment);

}  // namespace pipefit::heap
