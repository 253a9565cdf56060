#include "read/xla/phases_and_roles.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "read/xla/names.h"

namespace pipefit::xla {
namespace {

/// A constant this large is a weight that the function closed over, not a scalar or a small table.
constexpr std::int64_t kLeastWeightElements = 256;

class Interpreter {
 public:
  Interpreter(const Module& module, const InstructionProperties& properties, const Flow& flow)
      : module_(module), properties_(properties), flow_(flow), readers_(flow.values.size()) {
    for (NodeId id = 0; id < flow.nodes.size(); ++id) {
      if (!does_work(id)) continue;
      for (const ValueId input : flow.nodes[id].inputs) readers_[entering(input)].push_back(id);
    }
    for (const Value& value : flow.values) {
      if (value.next == kNone) continue;
      // What the next iteration reads has the readers of the loop's state.
      const Few<NodeId>& readers = readers_[entering(value.base)];
      if (readers_[value.next].empty() && !readers.empty()) readers_[value.next].push_back(readers.back());
    }
  }

  PhasesAndRoles run() && {
    read_names();
    if (meaning_.has_backward) {
      reclaim_merged_work();
      spread_phases_forwards();
      spread_phases_backwards();
    }
    name_parameters();
    name_results_of_nodes();
    if (meaning_.has_backward) tie_updates_to_weights();
    move_helpers_to_their_readers();
    return std::move(meaning_);
  }

 private:
  [[nodiscard]] const Instruction& instruction_of(NodeId id) const {
    return module_.instructions[flow_.nodes[id].instruction];
  }
  [[nodiscard]] const Shape& shape_of(ValueId id) const { return module_.shapes[flow_.values[id].shape]; }
  [[nodiscard]] bool does_work(NodeId id) const { return instruction_of(id).opcode != Opcode::kWhile; }

  /// Loop state stands for what it starts as.
  [[nodiscard]] ValueId entering(ValueId id) const {
    while (flow_.values[id].kind == Value::Kind::kCarried) id = flow_.values[id].base;
    return id;
  }

  [[nodiscard]] Phase phase_of(ValueId id) const {
    const NodeId producer = flow_.values[entering(id)].producer;
    return producer == kNone ? Phase::forward : meaning_.phases[producer];
  }

  [[nodiscard]] bool is_read_in(ValueId id, Phase phase) const {
    return std::ranges::any_of(readers_[id], [&](NodeId reader) { return meaning_.phases[reader] == phase; });
  }

  void read_names() {
    for (NodeId id = 0; id < flow_.nodes.size(); ++id) {
      const std::string_view op_name = properties_.named(instruction_of(id)).op_name;
      OperationName name = parse_op_name(op_name);
      meaning_.scopes.push_back(std::move(name.scope));
      meaning_.phases.push_back(name.phase.value_or(Phase::forward));
      meaning_.has_backward |= name.phase == Phase::backward;
      marks_.push_back(name.phase);
      is_recomputed_.push_back(name.is_recomputed);
      is_named_.push_back(op_name.find('/') != std::string_view::npos);
    }
    meaning_.forward.assign(flow_.nodes.size(), kNone);
    // A loop's body is in the loop's pass, whatever its own instructions say.
    for (const Loop& loop : flow_.loops) {
      if (!marks_[loop.end]) continue;
      std::fill(marks_.begin() + loop.first, marks_.begin() + loop.end, marks_[loop.end]);
      std::fill(meaning_.phases.begin() + loop.first, meaning_.phases.begin() + loop.end, *marks_[loop.end]);
    }
  }

  /// The compiler may merge forward work with its recomputation and keep the later name.
  void reclaim_merged_work() {
    std::vector<bool> is_needed(flow_.values.size());
    const auto needed = [&](ValueId value) { return static_cast<bool>(is_needed[value]); };
    for (auto id = static_cast<NodeId>(flow_.nodes.size()); id-- > 0;) {
      const Node& node = flow_.nodes[id];
      const bool serves_forward = std::ranges::any_of(node.outputs, needed);
      if (serves_forward && is_recomputed_[id]) marks_[id] = meaning_.phases[id] = Phase::forward;
      if (marks_[id] ? marks_[id] != Phase::forward : !serves_forward) continue;
      for (const ValueId input : node.inputs) is_needed[entering(input)] = true;
    }
  }

  /// Unmarked work on a gradient is the update, if it has a name; the compiler's own helpers have none.
  void spread_phases_forwards() {
    std::vector<bool> has_data(flow_.values.size());
    std::vector<bool> has_gradient(flow_.values.size());
    follows_gradient_.resize(flow_.nodes.size());
    for (ValueId id = 0; id < flow_.values.size(); ++id) {
      has_data[id] = flow_.values[id].kind == Value::Kind::kParameter && shape_of(id).type->is_float;
    }
    for (NodeId id = 0; id < flow_.nodes.size(); ++id) {
      bool data = false;
      bool gradient = false;
      bool update = false;
      for (const ValueId input : flow_.nodes[id].inputs) {
        data |= has_data[entering(input)];
        gradient |= has_gradient[entering(input)];
        update |= phase_of(input) == Phase::update;
      }
      if (!marks_[id] && gradient) meaning_.phases[id] = is_named_[id] || update ? Phase::update : Phase::backward;
      follows_gradient_[id] = meaning_.phases[id] != Phase::forward && data;
      for (const ValueId output : flow_.nodes[id].outputs) {
        has_data[output] = data;
        has_gradient[output] = follows_gradient_[id];
      }
    }
  }

  /// Other work is in the earliest pass that needs it.
  void spread_phases_backwards() {
    for (auto id = static_cast<NodeId>(flow_.nodes.size()); id-- > 0;) {
      if (marks_[id] == Phase::forward || follows_gradient_[id]) continue;
      std::optional<Phase> earliest;
      for (const ValueId output : flow_.nodes[id].outputs) {
        for (const NodeId reader : readers_[output]) {
          earliest = std::min(earliest.value_or(Phase::update), meaning_.phases[reader]);
        }
        if (!earliest && !marks_[id] && flow_.values[output].is_result && only_counts(id)) earliest = Phase::update;
      }
      if (earliest) meaning_.phases[id] = marks_[id] ? std::min(*earliest, Phase::backward) : *earliest;
    }
  }

  /// Such as a step counter's increment.
  [[nodiscard]] bool only_counts(NodeId id) const {
    return std::ranges::all_of(flow_.nodes[id].inputs, [&](ValueId input) { return shape_of(input).count == 1; }) &&
           !shape_of(flow_.nodes[id].outputs.front()).type->is_float;
  }

  [[nodiscard]] std::vector<std::string_view> path_of(ValueId id) const {
    return parameter_path(module_.instructions[flow_.values[id].instruction].op_name);
  }

  void name_parameters() {
    meaning_.roles.assign(flow_.values.size(), Role::scratch);
    meaning_.weights.assign(flow_.values.size(), kNone);
    meaning_.parameter_scopes.resize(flow_.values.size());
    ScopeAligner aligner;
    std::unordered_set<std::string_view> seen;
    for (const std::string& scope : meaning_.scopes) {
      if (seen.insert(scope).second) aligner.learn(scope);
    }
    std::vector<bool> is_donated(flow_.values.size());
    bool has_trees = false;
    for (ValueId id = 0; id < flow_.values.size(); ++id) {
      const Value& value = flow_.values[id];
      if (value.kind == Value::Kind::kComputed && value.base != kNone) is_donated[flow_.origin(value.base)] = true;
      has_trees = has_trees || (value.kind == Value::Kind::kParameter && path_of(id).size() > 1);
    }
    for (ValueId id = 0; id < flow_.values.size(); ++id) {
      if (flow_.values[id].kind == Value::Kind::kParameter) {
        const std::vector<std::string_view> path = path_of(id);
        meaning_.roles[id] = parameter_role(id, path, is_donated[id], has_trees);
        if (meaning_.roles[id] != Role::input) meaning_.parameter_scopes[id] = aligner.scope_of(path);
      } else if (flow_.values[id].kind == Value::Kind::kConstant && shape_of(id).type->is_float &&
                 shape_of(id).count >= kLeastWeightElements) {
        meaning_.roles[id] = Role::weights;
      }
      if (meaning_.roles[id] == Role::weights) meaning_.weights[id] = id;
    }
  }

  [[nodiscard]] Role parameter_role(ValueId id, std::span<const std::string_view> path, bool is_donated,
                                    bool has_trees) const {
    const std::optional<Role> by_name = role_by_name(path);
    const bool is_float = shape_of(id).type->is_float;
    if (meaning_.has_backward && !is_read_in(id, Phase::forward) && !is_read_in(id, Phase::backward) &&
        (is_donated || (is_read_in(id, Phase::update) && shape_of(id).count > 1))) {
      // A last bias is read by no pass if only its gradient is wanted.
      return !path.empty() && role_by_name(path.first(1)) == Role::weights ? Role::weights : Role::optimizer_state;
    }
    if (by_name) return *by_name;
    if (is_donated && is_float) return meaning_.has_backward || !is_updated_in_place(id) ? Role::weights : Role::cache;
    // Quantised weights are narrow integers; tokens and labels are wide ones.
    const bool may_be_weight = is_float || (shape_of(id).type->bits == 8 && shape_of(id).type->name != "pred");
    return may_be_weight && (path.size() > 1 || !has_trees) ? Role::weights : Role::input;
  }

  [[nodiscard]] bool is_updated_in_place(ValueId id) const {
    return std::ranges::any_of(
        readers_[id], [&](NodeId reader) { return properties_.updated_operand(instruction_of(reader), 0) != kNone; });
  }

  void name_results_of_nodes() {
    std::vector<bool> feeds_backward(flow_.values.size());
    std::vector<bool> feeds_update(flow_.values.size());
    for (auto id = static_cast<ValueId>(flow_.values.size()); id-- > 0;) {
      const Value& value = flow_.values[id];
      feeds_backward[id] = feeds_backward[id] || is_read_in(id, Phase::backward);
      feeds_update[id] = feeds_update[id] || value.is_result || is_read_in(id, Phase::update);
      if (value.base == kNone) continue;
      feeds_backward[value.base] = feeds_backward[value.base] || feeds_backward[id];
      feeds_update[value.base] = feeds_update[value.base] || feeds_update[id];
    }
    for (ValueId id = 0; id < flow_.values.size(); ++id) {
      const Value& value = flow_.values[id];
      if (value.kind == Value::Kind::kParameter || value.kind == Value::Kind::kConstant) continue;
      if (value.kind != Value::Kind::kComputed) {
        meaning_.roles[id] = meaning_.roles[value.base];
        meaning_.weights[id] = meaning_.weights[value.base];
        continue;
      }
      meaning_.weights[id] = copied_weight(value.producer);
      meaning_.roles[id] = computed_role(id, feeds_backward[id], feeds_update[id]);
    }
  }

  /// The weight that a node copies, transposes, converts or slices, and does nothing else with.
  [[nodiscard]] ValueId copied_weight(NodeId id) const {
    ValueId weight = kNone;
    for (const ValueId input : flow_.nodes[id].inputs) {
      if (shape_of(input).count <= 1) continue;
      if (weight != kNone || meaning_.weights[input] == kNone) return kNone;
      weight = meaning_.weights[input];
    }
    return weight;
  }

  [[nodiscard]] Role computed_role(ValueId id, bool feeds_backward, bool feeds_update) const {
    const Value& value = flow_.values[id];
    if (value.base != kNone) {
      const ValueId base = flow_.origin(value.base);
      const Role role = meaning_.roles[base];
      if (role == Role::weights || role == Role::optimizer_state || role == Role::cache) return role;
    }
    const Phase phase = phase_of(id);
    if (phase == Phase::backward && feeds_update && shape_of(id).type->is_float) return Role::gradients;
    if (value.is_result) return Role::output;
    if (meaning_.weights[id] != kNone) return Role::scratch;
    return phase == Phase::forward && (feeds_backward || !meaning_.has_backward) ? Role::activations : Role::scratch;
  }

  /// An update serves the weight that it reads, or the one that all its readers serve. A global norm serves none.
  void tie_updates_to_weights() {
    const std::vector<NodeId> first_use = first_forward_uses();
    std::vector<ValueId> served(flow_.nodes.size(), kNone);
    for (auto id = static_cast<NodeId>(flow_.nodes.size()); id-- > 0;) {
      if (meaning_.phases[id] != Phase::update) continue;
      const Node& node = flow_.nodes[id];
      const auto read =
          std::ranges::find_if(node.inputs, [&](ValueId input) { return meaning_.weights[input] != kNone; });
      served[id] = read != node.inputs.end() ? meaning_.weights[*read] : served_by_readers(node, served);
      // An optimiser's own scopes, such as `adam/update`, are no part of the model.
      meaning_.scopes[id].clear();
      if (served[id] == kNone) continue;
      meaning_.forward[id] = first_use[served[id]];
      meaning_.scopes[id] = meaning_.parameter_scopes[served[id]];
      for (const ValueId input : node.inputs) {
        if (meaning_.roles[input] == Role::optimizer_state && shape_of(input).count > 1) {
          meaning_.parameter_scopes[flow_.origin(input)] = meaning_.scopes[id];
        }
      }
    }
  }

  [[nodiscard]] ValueId served_by_readers(const Node& node, const std::vector<ValueId>& served) const {
    std::optional<ValueId> weight;
    for (const ValueId output : node.outputs) {
      for (const NodeId reader : readers_[output]) {
        if (weight.value_or(served[reader]) != served[reader]) return kNone;
        weight = served[reader];
      }
    }
    return weight.value_or(kNone);
  }

  /// By weight: the first forward node that computes with it.
  [[nodiscard]] std::vector<NodeId> first_forward_uses() const {
    std::vector<NodeId> first_use(flow_.values.size(), kNone);
    for (auto id = static_cast<NodeId>(flow_.nodes.size()); id-- > 0;) {
      if (meaning_.phases[id] != Phase::forward || !does_work(id) || properties_.only_moves(instruction_of(id)))
        continue;
      for (const ValueId input : flow_.nodes[id].inputs) {
        if (meaning_.weights[input] != kNone) first_use[meaning_.weights[input]] = id;
      }
    }
    return first_use;
  }

  /// A copy or a view is named after its source, and a step of a rewritten operation has no name, but the compiler made
  /// them for their reader. What computes with a weight stays with the weight.
  [[nodiscard]] bool serves_its_reader(NodeId id, NodeId reader) const {
    const Instruction& instruction = instruction_of(id);
    const auto is_weight = [this](ValueId input) { return meaning_.weights[input] != kNone; };
    if (properties_.only_moves(instruction)) return true;
    if (meaning_.phases[id] == Phase::update || meaning_.scopes[reader].empty()) return false;
    if (!is_named_[id]) return std::ranges::none_of(flow_.nodes[id].inputs, is_weight);
    return properties_.ends_in_move(instruction) && meaning_.phases[reader] == Phase::backward;
  }

  void move_helpers_to_their_readers() {
    for (auto id = static_cast<NodeId>(flow_.nodes.size()); id-- > 0;) {
      const Node& node = flow_.nodes[id];
      if (node.outputs.empty() || flow_.values[node.outputs.front()].is_result) continue;
      const Few<NodeId>& readers = readers_[node.outputs.front()];
      const auto scoped = std::ranges::find_if(readers, [this](NodeId each) { return !meaning_.scopes[each].empty(); });
      if (readers.empty()) continue;
      const NodeId reader = scoped == readers.end() ? readers.front() : *scoped;
      if (!serves_its_reader(id, reader)) continue;
      meaning_.scopes[id] = meaning_.scopes[reader];
      if (meaning_.phases[id] == Phase::backward) meaning_.forward[id] = meaning_.forward[reader];
    }
  }

  const Module& module_;
  const InstructionProperties& properties_;
  const Flow& flow_;
  std::vector<Few<NodeId>> readers_;
  std::vector<std::optional<Phase>> marks_;
  std::vector<bool> is_named_;
  std::vector<bool> is_recomputed_;
  std::vector<bool> follows_gradient_;
  PhasesAndRoles meaning_;
};

}  // namespace

PhasesAndRoles interpret(const Module& module, const InstructionProperties& properties, const Flow& flow) {
  return Interpreter(module, properties, flow).run();
}

}  // namespace pipefit::xla
