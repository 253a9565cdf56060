#include "read/xla/assignment.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_set.hpp>
#include <utility>

#include "read/xla/cursor.h"
#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

constexpr std::int64_t kMaxAllocationBytes = std::int64_t{1} << 50;
constexpr std::string_view kTotal = "Total bytes used:";

/// As in `allocation 3: size 4096, color 1, page 0, parameter 0, shape |f32[1024]| at ShapeIndex {}, maybe-live-out:`.
void read_allocation(Cursor& in, Assignment& assignment) {
  in.integer();
  in.expect(':');
  if (in.take("0x")) {  // Older dumps give an address.
    in.value();
    in.expect(',');
  }
  in.expect("size");
  BufferAllocation& allocation = assignment.allocate(in.integer());
  const std::string_view flags = in.rest_of_line();
  constexpr std::string_view kColor = ", color ";
  if (const std::size_t at = flags.find(kColor); at != std::string_view::npos) {
    allocation.color = Cursor(flags.substr(at + kColor.size())).integer();
  }
  const auto has = [flags](std::string_view flag) { return flags.find(flag) != std::string_view::npos; };
  allocation.is_parameter = has(", parameter ");
  allocation.is_output = has(", maybe-live-out");
  allocation.is_constant = has(", constant");
  allocation.is_thread_local = has(", thread-local");
}

/// As in `value: <17 while.5{1} (phi) @0> (size=4096,offset=64): f32[1024]{0}`.
void read_placement(Cursor& in, Assignment& assignment) {
  in.expect('<');
  in.integer();
  in.take(' ');
  const std::string_view instruction = in.name();
  ShapeIndex index = in.peek() == '{' ? in.braced_integers() : ShapeIndex{};
  in.take("(phi)");
  if (in.take('@')) {
    in.integer();
  }
  in.expect('>');
  in.expect("(size=");
  const std::int64_t bytes = in.integer();
  in.expect(",offset=");
  assignment.place(instruction, std::move(index), in.integer(), bytes);
  in.rest_of_line();
}

void check_total(Cursor& in, Assignment& assignment) {
  const std::int64_t stated = in.integer();
  if (in.at_end()) {
    in.fail("the rest of the total");
  }
  if (const Bytes total = assignment.total(); total != stated) {
    throw Malformed(fmt::format("the allocations add up to {} bytes, but the stated total is {}", total, stated));
  }
  assignment.is_checked = true;
}

/// Those that always make an array of their own, in the buffer assignment's terms.
bool is_kernel(Opcode opcode) {
  return opcode == Opcode::kFusion || opcode == Opcode::kDot || opcode == Opcode::kConvolution ||
         opcode == Opcode::kCustomCall || opcode == Opcode::kCopy || is_elementwise(opcode);
}

}  // namespace

Bytes Assignment::total() const {
  Bytes total = 0;
  for (const BufferAllocation& allocation : allocations) {
    if (__builtin_add_overflow(total, allocation.bytes, &total)) {
      throw Malformed("the total size overflows");
    }
  }
  return total;
}

BufferAllocation& Assignment::allocate(std::int64_t bytes) {
  if (bytes < 0 || bytes > kMaxAllocationBytes) {
    throw Malformed("an allocation's size is negative or above 1 PiB");
  }
  BufferAllocation& allocation = allocations.emplace_back();
  allocation.bytes = bytes;
  return allocation;
}

void Assignment::place(std::string_view instruction, ShapeIndex index, std::int64_t offset, std::int64_t bytes) {
  if (allocations.empty() || offset < 0 || bytes < 0 || bytes > allocations.back().bytes - offset) {
    throw Malformed(fmt::format("{} lies outside its allocation", instruction));
  }
  placements.push_back({.instruction = instruction,
                        .index = std::move(index),
                        .allocation = static_cast<std::uint32_t>(allocations.size() - 1),
                        .offset = offset,
                        .bytes = bytes});
}

Assignment parse_assignment_text(std::string_view text, std::string_view values) {
  Cursor in(text);
  Assignment assignment;
  try {
    in.skip_empty_lines();
    in.expect("BufferAssignment:");
    for (in.skip_empty_lines(); !in.at_end(); in.skip_empty_lines()) {
      if (in.take("value:")) {
        read_placement(in, assignment);
      } else if (in.take("allocation")) {
        read_allocation(in, assignment);
      } else if (in.take(kTotal)) {
        check_total(in, assignment);
        return assignment;
      } else {
        in.fail("an allocation, a value or the total");
      }
    }
    if (!text.ends_with('\n')) in.fail("the rest of the line");
    Cursor in_values(values);
    in_values.skip_empty_lines();
    if (in_values.take(kTotal)) check_total(in_values, assignment);
  } catch (const Malformed& fault) {
    throw Malformed(fmt::format("line {}: {}", in.line(), fault.what()));
  }
  return assignment;
}

void check_is_whole(const Assignment& assignment, std::string_view text, const Module& module) {
  if (assignment.is_checked) return;
  boost::unordered_flat_set<std::string_view> placed(assignment.placements.size());
  for (const Placement& placement : assignment.placements) placed.insert(placement.instruction);
  // A computation calls only earlier ones. What a fusion or a reduction calls has no buffers in the heap.
  std::vector<bool> runs(module.computations.size());
  runs[module.entry] = true;
  for (ComputationId id = module.entry + 1; id-- > 0;) {
    if (!runs[id]) continue;
    for (InstructionId each = module.computations[id].first; each < module.computations[id].end; ++each) {
      const Instruction& instruction = module.instructions[each];
      const Opcode opcode = instruction.opcode;
      if (opcode == Opcode::kWhile || opcode == Opcode::kCall || opcode == Opcode::kConditional) {
        for (const ComputationId callee : module.callees_of(instruction)) runs[callee] = true;
      } else if (is_kernel(opcode) && module.shape_of(each).bytes > 0 && !placed.contains(instruction.name)) {
        throw Malformed(fmt::format("line {}: the file is cut off or of another module: it ends without {}",
                                    std::ranges::count(text, '\n'), instruction.name));
      }
    }
  }
}

}  // namespace pipefit::xla
