#include "read/xla/unroll.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "pipefit/profile/heap_layout.h"
#include "profile/heap/layout.h"
#include "read/xla/malformed.h"
#include "read/xla/names.h"

namespace pipefit::xla {
namespace {

/// Which layer of which stack is being made; the default is none.
struct Slice {
  std::uint32_t stack = kNone;
  std::uint32_t layer = 0;
};

/// A part of `total` such that the parts add up to it.
std::int64_t share(std::int64_t total, std::uint32_t part, std::uint32_t parts) {
  return (total / parts) + (part < total % parts ? 1 : 0);
}

std::uint8_t float_bits(const Shape& array) {
  return static_cast<std::uint8_t>(array.type->is_float ? array.type->bits : 0);
}

std::string source_of(const Instruction& instruction) {
  return instruction.source_file.empty() ? "" : fmt::format("{}:{}", instruction.source_file, instruction.source_line);
}

class Unroller {
 public:
  Unroller(const Module& module, const InstructionProperties& properties, const Flow& flow,
           const PhasesAndRoles& meaning, const Scans& scans, const Seams& seams, Spaces& spaces)
      : module_(module),
        properties_(properties),
        flow_(flow),
        meaning_(meaning),
        scans_(scans),
        seams_(seams),
        spaces_(spaces),
        is_for_memory_(scans.scans.empty() && is_ordered_for_memory(module)),
        variables_(flow.values.size()),
        operations_(flow.nodes.size()),
        seam_variables_(seams.seams.size()),
        shape_names_(module.shapes.size()) {}

  Profile run() && {
    profile_.operations.reserve(flow_.nodes.size() + seams_.seams.size());
    profile_.variables.reserve(flow_.values.size() + seams_.seams.size());
    for (const ValueId id : arguments()) add_argument(id);
    ++step_;  // The arguments have step 0 to themselves.
    auto scan = scans_.scans.begin();
    for (NodeId id = 0; id < flow_.nodes.size(); ++id) {
      if (scan != scans_.scans.end() && scan->loop->first == id) {
        add_scan(*scan);
        id = (scan++)->loop->end;
      } else {
        add_outside_scan(id);
      }
      ++step_;
    }
    settle_storage();
    profile_.allocation = Allocation::heap;
    for (SeamId id = 0; id < seam_variables_.size(); ++id) {
      const ValueId twin = seams_.seams[id].twin;
      if (twin != kNone && seam_variables_[id].valid()) {
        profile_.variables[seam_variables_[id]].storage = variables_[twin].front();
      }
    }
    return std::move(profile_);
  }

 private:
  /// A result that must or may take the place of an operand.
  struct Overwrite {
    VariableId result;
    VariableId operand;
    bool is_required = false;
    bool is_observed = false;  ///< The compiler did so, or there is no assignment to say that it did not.
  };

  [[nodiscard]] const Shape& shape_of(ValueId id) const { return module_.shapes[flow_.values[id].shape]; }
  [[nodiscard]] std::uint32_t layers_of(Slice slice) const {
    return slice.stack == kNone ? 1 : scans_.stacks[slice.stack].layers;
  }

  void grow(std::size_t amount) {
    size_ += amount;
    if (size_ > 4 * kMaxExpansion) throw Malformed("the program is too large once its scans are unrolled");
  }

  void count_bytes(Bytes bytes) {
    total_ += bytes;
    if (total_ > kMaxBytes) throw Malformed("the program's arrays add up to more than 32 PiB");
  }

  /// Makes the variable of a value, or of one part of it if `slice` names a stack.
  VariableId add_variable(ValueId id, Slice slice, std::string name, std::string scope) {
    const Value& value = flow_.values[id];
    const Shape& shape = shape_of(id);
    const std::uint32_t parts = layers_of(slice);
    const Bytes bytes = value.placement != nullptr ? value.placement->bytes : shape.bytes;
    std::string& shape_name = shape_names_[value.shape];
    if (shape_name.empty()) shape_name = describe(shape);
    if (module_.shape_of(value.instruction).is_tuple()) name += fmt::format("{{{}}}", value.leaf);
    Variable variable{.name = std::move(name),
                      .scope = std::move(scope),
                      .shape = parts > 1 ? fmt::format("{}/{}", shape_name, parts) : shape_name,
                      .role = meaning_.roles[id],
                      .bytes = share(bytes, slice.layer, parts),
                      .padding = share(std::min(bytes, shape.padding), slice.layer, parts),
                      .elements = share(shape.count, slice.layer, parts),
                      .float_bits = float_bits(shape),
                      .space = spaces_.index_of(value),
                      .offset = value.placement != nullptr && parts == 1 ? value.placement->offset : -1,
                      .is_result = value.is_result};
    if (value.kind != Value::Kind::kView) {
      variable.live = {{step_, step_ + 1}};
      count_bytes(variable.bytes);
    }
    variable.saved_for_backward =
        !meaning_.has_backward && variable.role == Role::activations && shape.type->is_float && !variable.live.empty();
    grow(1);
    const VariableId added = profile_.variables.add(std::move(variable));
    variables_[id].resize(parts);
    variables_[id][slice.layer] = added;
    return added;
  }

  /// The parameters as they are passed, and then the constants.
  [[nodiscard]] std::vector<ValueId> arguments() const {
    std::vector<ValueId> found;
    for (ValueId id = 0; id < flow_.values.size(); ++id) {
      const Value::Kind kind = flow_.values[id].kind;
      if (kind == Value::Kind::kParameter || kind == Value::Kind::kConstant) found.push_back(id);
    }
    std::ranges::stable_sort(found, {}, [this](ValueId id) {
      const Value& value = flow_.values[id];
      return std::pair(value.kind,
                       value.kind == Value::Kind::kParameter ? module_.instructions[value.instruction].number : 0);
    });
    return found;
  }

  void add_argument(ValueId id) {
    const Value& value = flow_.values[id];
    const Instruction& instruction = module_.instructions[value.instruction];
    const bool has_path =
        value.kind == Value::Kind::kParameter && !instruction.op_name.empty() && instruction.op_name != "XLA_Args";
    const std::string name = has_path ? fmt::format("{}", fmt::join(parameter_path(instruction.op_name), "/"))
                                      : std::string(instruction.name);
    const std::string& scope = meaning_.parameter_scopes[id];
    for (Slice slice{.stack = scans_.stack_of[id]}; slice.layer < layers_of(slice); ++slice.layer) {
      Variable& variable = profile_.variables[add_variable(id, slice, name_in(slice, name), scope_in(slice, scope))];
      variable.always_live = true;
      variable.trainable = variable.role == Role::weights && variable.float_bits > 0;
    }
  }

  [[nodiscard]] static std::string name_in(Slice slice, std::string_view name) {
    return slice.stack == kNone ? std::string(name) : fmt::format("{}[{}]", name, slice.layer);
  }
  [[nodiscard]] std::string scope_in(Slice slice, const std::string& scope) const {
    return slice.stack == kNone ? scope : scope_in_layer(scans_.stacks[slice.stack], slice.layer, scope);
  }

  /// Its one variable, the layer's slice of it, or all its parts.
  [[nodiscard]] std::span<const VariableId> variables_of(ValueId id, Slice slice) const {
    while (variables_[id].empty()) id = flow_.values[id].base;  // Loop state, in the first iteration.
    const std::span all(variables_[id].data(), variables_[id].size());
    const bool is_sliced = slice.stack != kNone && scans_.stack_of[id] != kNone && all.size() == layers_of(slice);
    return is_sliced ? all.subspan(slice.layer, 1) : all;
  }

  /// What holds a variable's bytes: itself unless it is a view.
  [[nodiscard]] VariableId holder(VariableId id) const {
    const Variable& variable = profile_.variables[id];
    return variable.live.empty() ? variable.storage : id;
  }

  void keep_alive(VariableId id) {
    if (id.valid()) profile_.variables[holder(id)].live.front().end = step_ + 1;
  }

  void add_scan(const Scan& scan) {
    const Loop& loop = *scan.loop;
    const std::uint32_t layers = scans_.stacks[scan.stack].layers;
    for (std::uint32_t trip = 0; trip < layers; ++trip) {
      const Slice slice{.stack = scan.stack, .layer = scan.is_reversed ? layers - 1 - trip : trip};
      if (trip > 0) carry(loop);
      for (NodeId id = loop.first; id < loop.end; ++id, ++step_) add_operation(id, slice, true);
    }
    for (const ValueId value : flow_.nodes[loop.end].inputs) {
      for (const VariableId variable : variables_of(value, {})) keep_alive(variable);
    }
  }

  /// Hands one iteration's state to the next. A stack needs no handing on, as each iteration has its own slice.
  void carry(const Loop& loop) {
    std::vector<std::pair<ValueId, Few<VariableId>>> state;
    for (const ValueId carried : loop.carried) {
      if (scans_.stack_of[carried] != kNone) continue;
      const auto next = variables_of(flow_.values[carried].next, {});
      grow(next.size());
      state.emplace_back(carried, Few<VariableId>(next.begin(), next.end()));
    }
    for (auto& [carried, variables] : state) {
      for (const VariableId variable : variables) {
        for (const VariableId each : {variable, holder(variable)}) {
          Variable& handed_on = profile_.variables[each];
          if (handed_on.always_live) continue;
          handed_on.is_result = false;
          if (handed_on.role == Role::output) handed_on.role = Role::activations;
        }
        StepRange& live = profile_.variables[holder(variable)].live.front();
        live.end = std::max(live.end, step_);
      }
      variables_[carried] = std::move(variables);
    }
  }

  void add_outside_scan(NodeId id) {
    for (Slice slice{.stack = stack_of_node(id)}; slice.layer < layers_of(slice); ++slice.layer) {
      add_operation(id, slice, false);
    }
  }

  /// The stack that a node works on layer by layer: it makes one, or only reduces one, as a gradient's norm does.
  [[nodiscard]] std::uint32_t stack_of_node(NodeId id) const {
    const Node& node = flow_.nodes[id];
    for (const ValueId output : node.outputs) {
      if (scans_.stack_of[output] != kNone) return scans_.stack_of[output];
    }
    std::uint32_t stack = kNone;
    for (const ValueId input : node.inputs) {
      if (scans_.stack_of[input] != kNone) {
        stack = scans_.stack_of[input];
      } else if (shape_of(input).count > 1) {
        return kNone;
      }
    }
    return meaning_.phases[id] == Phase::forward ? kNone : stack;
  }

  void add_operation(NodeId id, Slice slice, bool in_scan) {
    const Node& node = flow_.nodes[id];
    const Instruction& instruction = module_.instructions[node.instruction];
    Operation operation{.name = name_in(slice, instruction.name),
                        .scope = scope_in(slice, meaning_.scopes[id]),
                        .type = std::string(instruction.type),
                        .source = source_of(properties_.named(instruction)),
                        .steps = {step_, step_ + 1},
                        .phase = meaning_.phases[id]};
    // A fusion with a seam may read a weight for another layer.
    if (const NodeId forward = meaning_.forward[id];
        forward != kNone && !operations_[forward].empty() && !seams_.reads.contains(forward)) {
      const Few<OperationId>& copies = operations_[forward];
      if (copies.size() == layers_of(slice)) operation.forward = copies[slice.layer];
    }
    operation.inputs.reserve(node.inputs.size());
    for (const ValueId input : node.inputs) {
      for (const VariableId variable : variables_of(input, slice)) {
        if (variable.valid()) operation.inputs.push_back(variable);
        keep_alive(variable);
      }
    }
    grow(1 + operation.inputs.size());
    const std::span<const ForeignResult> foreign = add_foreign_results(id);
    for (const ValueId output : node.outputs) {
      if (std::ranges::count(foreign, output, &ForeignResult::value) > 0) continue;
      const bool is_whole = in_scan && (scans_.stack_of[output] == kNone ||
                                        scans_.stacks[scans_.stack_of[output]].layers != layers_of(slice));
      operation.outputs.push_back(add_variable(output, is_whole ? Slice{} : slice, operation.name, operation.scope));
      link_storage(node, output, operation.outputs.back(), slice);
    }
    const double runs = in_scan ? node.runs / layers_of(slice) : node.runs;
    operation.work = {.flops = properties_.flops(instruction) * node.runs / layers_of(slice),
                      .bytes_moved = bytes_moved(instruction, operation) * runs};
    if (const auto reads = seams_.reads.find(id); reads != seams_.reads.end()) {
      operation.inputs = variables_read(reads->second);
    }
    if (is_for_memory_) operation.touched = overwritable_inputs(node, operation);
    operations_[id].resize(layers_of(slice));
    operations_[id][slice.layer] = profile_.operations.add(std::move(operation));
  }

  /// The inputs that a result may be written over, in a schedule where this is their last reader. XLA leaves out those
  /// that are themselves an update in place. The one that it prefers comes last.
  [[nodiscard]] std::vector<VariableId> overwritable_inputs(const Node& node, const Operation& operation) const {
    std::vector<VariableId> found;
    const Instruction& instruction = module_.instructions[node.instruction];
    if (instruction.operands.count != node.inputs.size()) return found;
    for (std::size_t index = node.inputs.size(); index-- > 0;) {
      const OperandUse use = properties_.use(instruction, index);
      const Value& source = flow_.values[flow_.origin(node.inputs[index])];
      const VariableId variable = variables_of(node.inputs[index], {}).front();
      if (use.elementwise_on_gpu && use.reaches_result && source.kind == Value::Kind::kComputed &&
          source.base == kNone && std::ranges::count(operation.inputs, variable) > 0) {
        found.push_back(variable);
      }
    }
    return found;
  }

  /// Each is an operation of its own layer, in the same step as the rest of the fusion.
  std::span<const ForeignResult> add_foreign_results(NodeId id) {
    const auto found = seams_.foreign.find(id);
    if (found == seams_.foreign.end()) return {};
    const Node& node = flow_.nodes[id];
    for (const ForeignResult& result : found->second) {
      const Instruction& instruction = module_.instructions[result.instruction];
      Operation operation{.name = std::string(instruction.name),
                          .scope = result.scope,
                          .type = "fusion",
                          .source = source_of(instruction),
                          .inputs = variables_read(result.reads),
                          .steps = {step_, step_ + 1},
                          .phase = meaning_.phases[id]};
      operation.outputs = {
          add_variable(result.value, {}, std::string(module_.instructions[node.instruction].name), result.scope)};
      link_storage(node, result.value, operation.outputs.front(), {});
      profile_.operations.add(std::move(operation));
    }
    return found->second;
  }

  std::vector<VariableId> variables_read(const Reads& reads) {
    std::vector<VariableId> inputs;
    for (const ValueId value : reads.values) inputs.push_back(variables_of(value, {}).front());
    for (const SeamId seam : reads.seams) {
      if (!seam_variables_[seam].valid()) add_seam(seam);
      inputs.push_back(seam_variables_[seam]);
    }
    return inputs;
  }

  void add_seam(SeamId id) {
    const Seam& seam = seams_.seams[id];
    const Instruction& instruction = module_.instructions[seam.instruction];
    const Shape& shape = module_.shapes[instruction.shape];
    const bool is_activation = seam.phase == Phase::forward && (seam.needs_stash || !meaning_.has_backward);
    Operation operation{.name = std::string(instruction.name),
                        .scope = seam.scope,
                        .type = std::string(kSeamType),
                        .source = source_of(instruction),
                        .inputs = variables_read(seam.reads),
                        .steps = {step_, step_},
                        .phase = seam.phase};
    for (const ValueId value : seam.reads.reusable) operation.touched.push_back(variables_of(value, {}).front());
    count_bytes(shape.bytes);
    seam_variables_[id] = profile_.variables.add({.name = operation.name,
                                                  .scope = seam.scope,
                                                  .shape = describe(shape),
                                                  .role = is_activation ? Role::activations : Role::scratch,
                                                  .bytes = shape.bytes,
                                                  .padding = shape.padding,
                                                  .elements = shape.count,
                                                  .float_bits = float_bits(shape)});
    operation.outputs = {seam_variables_[id]};
    profile_.operations.add(std::move(operation));
  }

  [[nodiscard]] double bytes_moved(const Instruction& instruction, const Operation& operation) const {
    if (instruction.opcode == Opcode::kBitcast || operation.outputs.empty()) return 0;
    double bytes = 0;
    for (const auto* list : {&operation.inputs, &operation.outputs}) {
      for (const VariableId variable : *list) bytes += static_cast<double>(profile_.variables[variable].bytes);
    }
    return bytes;
  }

  void link_storage(const Node& node, ValueId id, VariableId result, Slice slice) {
    const Value& value = flow_.values[id];
    if (value.kind == Value::Kind::kView) {
      const auto bases = variables_of(value.base, slice);
      const auto base = std::ranges::find_if(bases, &VariableId::valid);
      if (base == bases.end()) throw Malformed("a view comes before the array that it views");
      profile_.variables[result].storage = holder(*base);
      profile_.variables[result].space = profile_.variables[holder(*base)].space;
      return;
    }
    const auto consider = [&](ValueId operand, bool is_required) {
      const auto variables = variables_of(operand, slice);
      if (variables.size() != 1 || !variables.front().valid()) return;
      const Placement* from = flow_.values[flow_.origin(operand)].placement;
      const Placement* to = value.placement;
      const bool is_known = from != nullptr && to != nullptr;
      const bool is_same_place = is_known && from->allocation == to->allocation && from->offset == to->offset;
      const bool may_reuse = id == node.outputs.front() && std::ranges::count(node.reusable, operand) > 0;
      if (is_required || is_same_place || may_reuse) {
        overwrites_.push_back({result, holder(variables.front()), is_required, is_same_place || !is_known});
      }
    };
    if (value.base != kNone) {
      consider(value.base, true);
    } else if (node.inputs.size() * node.outputs.size() <= kMaxNesting * kMaxNesting) {
      for (const ValueId operand : node.inputs) consider(operand, false);
    }
  }

  /// Now that each last use is known, lets results take over their operands, and keeps results to the end.
  void settle_storage() {
    for (Variable& variable : profile_.variables) {
      if (variable.is_result && !variable.live.empty()) variable.live.front().end = step_ + 1;
    }
    IdVector<VariableId, bool> is_taken(profile_.variables.size());
    IdVector<VariableId, bool> is_in_argument(profile_.variables.size());
    std::ranges::stable_sort(overwrites_, {}, [](const Overwrite& o) { return std::pair(o.result, !o.is_observed); });
    for (const Overwrite& overwrite : overwrites_) {
      Variable& result = profile_.variables[overwrite.result];
      Variable& operand = profile_.variables[overwrite.operand];
      const std::uint32_t step = result.live.front().begin;
      const bool in_argument = operand.always_live || is_in_argument[overwrite.operand];
      StepRange& operand_live = operand.live.front();
      if (result.storage.valid() || is_taken[overwrite.operand] || result.bytes != operand.bytes ||
          result.space != operand.space || (operand.is_result && !operand.always_live) ||
          (!overwrite.is_required && (in_argument || operand_live.end != step + 1))) {
        continue;
      }
      result.storage = overwrite.operand;
      is_taken[overwrite.operand] = true;
      is_in_argument[overwrite.result] = in_argument;
      if (overwrite.is_required || overwrite.is_observed) operand_live.end = std::min(operand_live.end, step);
      operand.always_live = false;
    }
    for (Variable& variable : std::views::reverse(profile_.variables)) {
      if (variable.always_live) variable.live.clear();
      // A stash is counted at the first variable in its storage.
      if (variable.role != Role::activations || !variable.storage.valid()) continue;
      Role& earlier = profile_.variables[variable.storage].role;
      if (earlier == Role::scratch) earlier = Role::activations;
    }
  }

  const Module& module_;
  const InstructionProperties& properties_;
  const Flow& flow_;
  const PhasesAndRoles& meaning_;
  const Scans& scans_;
  const Seams& seams_;
  Spaces& spaces_;
  bool is_for_memory_;
  Profile profile_;
  std::vector<Few<VariableId>> variables_;    ///< By value: its latest variable, or one for each layer.
  std::vector<Few<OperationId>> operations_;  ///< By node: one, or one for each layer.
  std::vector<VariableId> seam_variables_;
  std::vector<std::string> shape_names_;
  std::vector<Overwrite> overwrites_;
  std::uint32_t step_ = 0;
  std::size_t size_ = 0;
  Bytes total_ = 0;
};

}  // namespace

Profile unroll(const Module& module, const InstructionProperties& properties, const Flow& flow,
               const PhasesAndRoles& meaning, const Scans& scans, const Seams& seams, Spaces& spaces) {
  return Unroller(module, properties, flow, meaning, scans, seams, spaces).run();
}

}  // namespace pipefit::xla
