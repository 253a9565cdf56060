#include "profile/heap/layout.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <numeric>
#include <vector>

#include "profile/heap/packing.h"
#include "profile/heap/steps.h"

namespace pipefit::heap {
namespace {

constexpr Bytes kTupleEntryBytes = 8;

/// Turns a set of operations into buffers, and the allocations of its results and donated arguments.
class StageBuffers {
 public:
  StageBuffers(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
               std::uint8_t space)
      : profile_(profile), flow_(flow), set_(profile, operations), space_(space) {}

  HeapLayout lay_out(StageOrder order) && {
    buffers_.reserve(2 * set_.operations().size());
    buffer_ids_.reserve(2 * set_.operations().size());
    std::uint32_t step = 0;
    for (const Step& next : steps_of(profile_, flow_, set_, order)) add(next, ++step);
    reserve(step + 1);
    lend_allocations(buffers_, allocations_);
    const Heap packed = pack_heap(buffers_, order == StageOrder::least_memory ? kGpuAlignment : kCpuAlignment);
    layout_.temporaries = packed.bytes;
    for (std::size_t role = 0; role < kRoleCount; ++role) layout_.roles.values[role] += packed.fullest.values[role];
    layout_.roles[Role::scratch] +=
        layout_.total() - std::accumulate(layout_.roles.values.begin(), layout_.roles.values.end(), Bytes{0});
    return layout_;
  }

 private:
  /// What a buffer is to the stage.
  struct Use {
    VariableId variable;  ///< None for a copy that the stage adds.
    bool is_argument = false;
    bool leaves = false;
    bool is_overwritten = false;
    std::span<const VariableId> may_overwrite;  ///< If a cut or a new order lets them die as it is made.
    std::uint32_t copy = kNoBuffer;             ///< Its readers take this instead.
  };

  /// The buffer that holds a variable; a new one is an argument until an operation says that it makes it.
  std::uint32_t buffer_of(VariableId id) {
    while (is_view(profile_, id)) id = profile_.variables[id].storage;
    const auto [entry, is_new] = buffer_ids_.try_emplace(id, static_cast<std::uint32_t>(buffers_.size()));
    if (is_new) {
      const Variable& variable = profile_.variables[id];
      buffers_.push_back({.bytes = variable.space == space_ ? variable.bytes : 0, .role = variable.role});
      uses_.push_back({.variable = id, .is_argument = true});
    }
    return entry->second;
  }

  /// The buffer that a step reads for a variable.
  std::uint32_t read(VariableId id, std::uint32_t step) {
    std::uint32_t buffer = buffer_of(id);
    if (uses_[buffer].copy != kNoBuffer) buffer = uses_[buffer].copy;
    buffers_[buffer].last = step;
    return buffer;
  }

  void add_copy(VariableId source, std::uint32_t step) {
    const std::uint32_t original = read(source, step);
    uses_[original].copy = static_cast<std::uint32_t>(buffers_.size());
    buffers_.push_back({.bytes = buffers_[original].bytes, .first = step, .last = step, .copies = original});
    uses_.emplace_back();
  }

  void add(const Step& next, std::uint32_t step) {
    if (next.kind == Step::Kind::added_copy) {
      add_copy(next.inputs.front(), step);
    } else if (next.kind == Step::Kind::dropped_copy) {
      const std::uint32_t original = buffer_of(next.inputs.front());
      buffer_ids_[profile_.operations[next.operation].outputs.front()] = original;
    } else {
      add_operation(next, step);
    }
  }

  void add_operation(const Step& next, std::uint32_t step) {
    const Operation& operation = profile_.operations[next.operation];
    decltype(Buffer::operands) operands;
    for (const VariableId input : next.inputs) operands.push_back(read(input, step));
    for (const VariableId output : operation.outputs) {
      const VariableId root = flow_.root(output);
      if (!flow_.producer(root).valid()) buffer_of(root);
      const std::uint32_t id = buffer_of(output);
      uses_[id].leaves |= profile_.variables[output].is_result || !set_.contains_all(flow_.consumers(output));
      if (!operation.touched.empty() && flow_.producer(root).valid()) uses_[id].may_overwrite = operation.touched;
      if (is_view(profile_, output)) continue;
      uses_[id].is_argument = false;
      Buffer& buffer = buffers_[id];
      buffer.first = buffer.last = step;
      if (output == operation.outputs.front()) buffer.operands = operands;
      if (operation.type == "copy" && !operands.empty()) buffer.copies = operands.front();
    }
  }

  std::uint32_t allocate(Bytes bytes) {
    allocations_.push_back(bytes);
    return static_cast<std::uint32_t>(allocations_.size() - 1);
  }

  /// Lets a buffer take the place of an operand that it is the last to read, instead of any that it took before.
  void reuse(std::uint32_t id, VariableId operand) {
    while (operand.valid() && is_view(profile_, operand)) operand = profile_.variables[operand].storage;
    const auto found = buffer_ids_.find(operand);
    if (found == buffer_ids_.end()) return;
    Use& use = uses_[found->second];
    const Buffer& earlier = buffers_[found->second];
    if (use.is_argument || use.is_overwritten || earlier.bytes != buffers_[id].bytes) return;
    if (earlier.first == earlier.last || earlier.last != buffers_[id].first) return;
    if (buffers_[id].reuses != kNoBuffer) uses_[buffers_[id].reuses].is_overwritten = false;
    buffers_[id].reuses = found->second;
    use.is_overwritten = true;
  }

  /// Gives arguments and results their allocations. An argument that is not donated is never lent, so it needs none.
  void reserve(std::uint32_t end) {
    Bytes result_count = 0;
    for (std::uint32_t id = 0; id < buffers_.size(); ++id) {
      Buffer& buffer = buffers_[id];
      if (uses_[id].is_argument) {
        layout_.arguments += buffer.bytes;
        layout_.roles[buffer.role] += buffer.bytes;
        continue;
      }
      if (!uses_[id].variable.valid()) continue;
      if (uses_[id].leaves) {
        buffer.last = end;
        ++result_count;
      }
      if (const VariableId root = flow_.root(uses_[id].variable); !flow_.producer(root).valid()) {
        Buffer& donated = buffers_[buffer_ids_.at(root)];
        if (donated.allocation == kNoBuffer) donated.allocation = allocate(donated.bytes);
        buffer.allocation = donated.allocation;
      } else if (uses_[id].leaves) {
        buffer.allocation = allocate(buffer.bytes);
        layout_.results += buffer.bytes;
        layout_.roles[buffer.role] += buffer.bytes;
      }
      reuse(id, profile_.variables[uses_[id].variable].storage);
      for (const VariableId operand : uses_[id].may_overwrite) reuse(id, operand);
    }
    for (std::uint32_t id = 0; id < buffers_.size(); ++id) {
      if (uses_[id].is_argument && buffers_[id].allocation == kNoBuffer) buffers_[id].bytes = 0;
    }
    if (result_count > 1 && space_ == 0) layout_.results += result_count * kTupleEntryBytes;
  }

  const Profile& profile_;
  const DataFlow& flow_;
  OperationSet set_;
  std::uint8_t space_;
  boost::unordered_flat_map<VariableId, std::uint32_t, std::hash<VariableId>> buffer_ids_;
  std::vector<Buffer> buffers_;
  std::vector<Use> uses_;
  std::vector<Bytes> allocations_;
  HeapLayout layout_;
};

}  // namespace

bool may_fuse_away(const Profile& profile, const DataFlow& flow, VariableId id) {
  if (!flow.producer(id).valid()) return false;
  const Operation& producer = profile.operations[flow.producer(id)];
  return producer.type == kSeamType || std::ranges::any_of(flow.consumers(id), [&](OperationId reader_id) {
           const Operation& reader = profile.operations[reader_id];
           return reader.type == kSeamType && (producer.type == "fusion" || std::ranges::count(reader.touched, id) > 0);
         });
}

HeapLayout lay_out(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                   StageOrder order, std::uint8_t space) {
  return StageBuffers(profile, flow, operations, space).lay_out(order);
}

}  // namespace pipefit::heap
