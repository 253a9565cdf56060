#include "layers/forward_graph.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

namespace pipefit::layering {
namespace {

/// A chain that needs no input but combines more matrices than this is a network, not the preparation of a weight.
constexpr int kMostConstantMatrices = 8;
constexpr int kMatrixCountCap = 1 << 10;
constexpr Bytes kLargestShapeTensor = 64;
/// More matrices than one dense block has.
constexpr int kLeastSharedReach = 12;

/// By its shape, such as "f32[8,1,64]"; with no shape, by its size.
bool is_matrix(const Variable& weight, Bytes large) {
  std::string_view shape = weight.shape;
  const std::size_t open = shape.find('[');
  if (open == std::string_view::npos) return weight.bytes >= large;
  shape = shape.substr(open + 1, shape.find(']', open) - open - 1);
  int wide_axes = 0;
  while (!shape.empty()) {
    const std::size_t length = std::min(shape.find(','), shape.size());
    if (shape.substr(0, length) != "1") ++wide_axes;
    shape.remove_prefix(std::min(length + 1, shape.size()));
  }
  return wide_axes >= 2;
}

/// Norms and biases are far below the mean weight.
Bytes large_weight_size(const Profile& profile) {
  Bytes total = 0;
  Bytes count = 1;
  for (const Variable& variable : profile.variables) {
    if (variable.role != Role::weights) continue;
    total += variable.bytes;
    ++count;
  }
  return std::max<Bytes>(1, total / count / 16);
}

bool is_shape_tensor(const Variable& variable) {
  return variable.float_bits == 0 && variable.elements > 0 && variable.bytes <= kLargestShapeTensor;
}

/// Such as an ONNX Constant, whose value is a variable that nothing produces.
bool is_inert(const Operation& operation) {
  return operation.inputs.empty() && operation.outputs.empty() && operation.touched.empty() &&
         operation.programs.empty();
}

}  // namespace

ForwardGraph::ForwardGraph(const Profile& profile, bool marks_inputs) : profile_(&profile), flow_(profile) {
  link();
  classify(marks_inputs);
  measure_widths();
}

/// Its producer; where the format gives no direction, the first operation that touches it.
OperationId ForwardGraph::source_of(VariableId id) const {
  if (flow_.producer(id).valid()) return flow_.producer(id);
  const Variable& variable = profile_->variables[id];
  const bool temporary = variable.role == Role::activations || variable.role == Role::scratch;
  if (!temporary || variable.always_live || flow_.consumers(id).empty()) return {};
  const OperationId first = flow_.consumers(id).front();
  return profile_->operations[first].touched.empty() ? OperationId() : first;
}

bool ForwardGraph::is_weight(VariableId id) const {
  const OperationId producer = flow_.producer(id);
  return profile_->variables[id].role == Role::weights &&
         (!producer.valid() || profile_->operations[producer].inputs.empty());
}

bool ForwardGraph::reads_input(OperationId id) const {
  bool found = false;
  for_each_operand(profile_->operations[id], [&](VariableId operand) {
    const Role role = profile_->variables[operand].role;
    const bool given = !flow_.producer(operand).valid() && (role == Role::activations || role == Role::cache);
    found = found || given || role == Role::input;
  });
  return found;
}

void ForwardGraph::link() {
  const std::size_t count = profile_->operations.size();
  IdVector<OperationId, OperationId> last_consumer(count);
  consumers_.first.assign(count + 1, 0);
  producers_.first.assign(1, 0);
  for (const OperationId id : profile_->operations.ids()) {
    for_each_operand(profile_->operations[id], [&](VariableId operand) {
      const OperationId source = source_of(operand);
      if (!source.valid() || source >= id || std::exchange(last_consumer[source], id) == id) return;
      producers_.neighbours.push_back(source);
      ++consumers_.first[source.index() + 1];
    });
    producers_.first.push_back(static_cast<std::uint32_t>(producers_.neighbours.size()));
  }
  std::partial_sum(consumers_.first.begin(), consumers_.first.end(), consumers_.first.begin());
  consumers_.neighbours.resize(producers_.neighbours.size());
  std::vector<std::uint32_t> next = consumers_.first;
  for (const OperationId id : profile_->operations.ids()) {
    for (const OperationId source : producers(id)) consumers_.neighbours[next[source.index()]++] = id;
  }
}

WeightUse ForwardGraph::gather_weights(OperationId id, Bytes large) const {
  const auto& variables = profile_->variables;
  WeightUse use;
  const auto add = [&](const WeightUse& more) {
    if (!more.largest.valid()) return;
    if (!use.largest.valid() || variables[more.largest].bytes > variables[use.largest].bytes)
      use.largest = more.largest;
    use.matrices = std::min(use.matrices + more.matrices, kMatrixCountCap);
    use.bytes = std::min(use.bytes + more.bytes, kMaxBytes);
  };
  for_each_operand(profile_->operations[id], [&](VariableId operand) {
    const Variable& variable = variables[operand];
    if (!is_weight(operand) || variable.elements == 1 || is_shape_tensor(variable)) return;
    add({operand, is_matrix(variable, large) ? 1 : 0, variable.bytes});
  });
  for (const OperationId source : producers(id)) {
    if (kinds_[source] == Kind::constant) add(weights_[source]);
  }
  return use;
}

void ForwardGraph::classify(bool marks_inputs) {
  const auto& operations = profile_->operations;
  const Bytes large = large_weight_size(*profile_);
  // A placement workload has no inputs: its source nodes stand for them.
  bool has_inputs = false;
  for (const OperationId id : operations.ids()) has_inputs = has_inputs || reads_input(id);
  has_inputs = has_inputs && marks_inputs;

  kinds_.assign(operations.size(), Kind::flowing);
  weights_.resize(operations.size());
  uses_.assign(profile_->variables.size(), 0);
  for (const OperationId id : operations.ids()) {
    const auto reads = [&](Kind kind) {
      return std::ranges::any_of(producers(id), [&](OperationId source) { return kinds_[source] == kind; });
    };
    const WeightUse& use = weights_[id] = gather_weights(id, large);
    if (operations[id].phase != Phase::forward || operations[id].forward.valid() || reads(Kind::trailing)) {
      kinds_[id] = Kind::trailing;
    } else if (has_inputs && (!consumers(id).empty() || is_inert(operations[id])) && !reads(Kind::flowing) &&
               !reads_input(id) && use.matrices <= kMostConstantMatrices && operations[id].colocation < 0) {
      kinds_[id] = Kind::constant;
    } else {
      flowing_.push_back(id);
      if (use.largest.valid()) ++uses_[use.largest];
    }
  }
}

/// Masks and position tables pass through no matrix. An encoder's output does, but block after block reads it.
IdVector<OperationId, bool> ForwardGraph::find_main_path() const {
  IdVector<OperationId, bool> on_path(profile_->operations.size());
  IdVector<OperationId, int> matrices_before(on_path.size());
  int matrices = 0;
  for (const OperationId id : flowing_) {
    matrices_before[id] = matrices;
    if (weights_[id].matrices > 0) ++matrices;
    on_path[id] = weights_[id].matrices > 0;
    for_each_operand(profile_->operations[id], [&](VariableId operand) {
      const OperationId source = source_of(operand);
      if (source.valid() && on_path[source] && !is_shape_tensor(profile_->variables[operand])) on_path[id] = true;
    });
  }
  for (const OperationId id : flowing_) {
    int readers = 0;
    int reach = 0;
    for (const OperationId reader : consumers(id)) {
      if (kinds_[reader] != Kind::flowing || matrices_before[reader] - matrices_before[id] <= reach + 1) continue;
      reach = matrices_before[reader] - matrices_before[id];
      ++readers;
    }
    on_path[id] = matrices == 0 || (on_path[id] && (readers < 3 || reach < kLeastSharedReach));
  }
  return on_path;
}

/// A model that starts with a block carries its own input past that block's first matrices.
void ForwardGraph::count_residual_inputs() {
  OperationId second_matrix;
  OperationId horizon;
  int matrices = 0;
  for (const OperationId id : flowing_) {
    if (weights_[id].matrices == 0) continue;
    if (++matrices == 2) second_matrix = id;
    if (matrices == kLeastSharedReach) horizon = id;
  }
  for (const VariableId id : profile_->variables.ids()) {
    const Variable& variable = profile_->variables[id];
    if (variable.role != Role::input || variable.float_bits == 0) continue;
    OperationId last(0);
    for (const OperationId reader : flow_.consumers(id)) {
      if (kinds_[reader] == Kind::flowing) last = reader;
    }
    if (last < second_matrix || last > horizon) continue;
    ++widths_.front().on_path;
    --widths_[last.index() + 1].on_path;
  }
}

void ForwardGraph::measure_widths() {
  const IdVector<OperationId, bool> on_main_path = find_main_path();
  widths_.assign(profile_->operations.size() + 1, {});
  for (const VariableId id : profile_->variables.ids()) {
    const Variable& variable = profile_->variables[id];
    const OperationId source = source_of(id);
    if (!source.valid() || kinds_[source] != Kind::flowing || is_shape_tensor(variable)) continue;
    OperationId last = source;
    for (const OperationId consumer : flow_.consumers(id)) {
      if (kinds_[consumer] == Kind::flowing) last = std::max(last, consumer);
    }
    const int on_path = on_main_path[source] ? 1 : 0;
    Width& opens = widths_[source.index() + 1];
    opens = {opens.tensors + 1, opens.bytes + variable.bytes, opens.on_path + on_path};
    Width& closes = widths_[last.index() + 1];
    closes = {closes.tensors - 1, closes.bytes - variable.bytes, closes.on_path - on_path};
  }
  count_residual_inputs();
  std::partial_sum(widths_.begin(), widths_.end(), widths_.begin(), [](const Width& sum, const Width& change) {
    return Width{sum.tensors + change.tensors, sum.bytes + change.bytes, sum.on_path + change.on_path};
  });
}

}  // namespace pipefit::layering
