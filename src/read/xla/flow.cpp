#include "read/xla/flow.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <span>
#include <utility>

#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

/// The arrays of one instruction's result, in order.
using Leaves = Few<ValueId>;

void append(Leaves& to, const Leaves& more) { to.insert(to.end(), more.begin(), more.end()); }

/// Where a `-start` instruction keeps its operands, and where its result will be, as elements of its tuple.
struct AsyncElements {
  std::int64_t operands = 0;
  std::int64_t result = 1;
};

AsyncElements async_elements(std::string_view type) {
  if (type.starts_with("copy-")) return {.operands = 1, .result = 0};
  if (type.starts_with("recv")) return {.operands = Instruction::kUnknown, .result = 0};
  return {};
}

class Flattener {
 public:
  Flattener(const Module& module, const InstructionProperties& properties) : module_(module), properties_(properties) {}

  Flow run() && {
    const Computation& entry = module_.computations[module_.entry];
    flow_.nodes.reserve(entry.end - entry.first);
    flow_.results = walk(module_.entry, nullptr);
    // Replacements point backwards, so one pass resolves a chain of them.
    for (ValueId& replacement : replacement_) replacement = replacement_[replacement];
    const auto replace = [this](ValueId& id) { id = id == kNone ? id : replacement_[id]; };
    for (Node& node : flow_.nodes) {
      std::ranges::for_each(node.inputs, replace);
      std::ranges::for_each(node.reusable, replace);
    }
    for (Value& value : flow_.values) {
      replace(value.base);
      replace(value.next);
    }
    for (Loop& loop : flow_.loops) std::ranges::for_each(loop.sliced, replace);
    for (ValueId& result : flow_.results) {
      result = flow_.origin(result);
      flow_.values[result].is_result = true;
    }
    for (const Alias& donation : module_.donations) donate(donation);
    return std::move(flow_);
  }

 private:
  /// The results of the instructions of one computation as it is walked.
  struct Frame {
    InstructionId first = 0;
    Few<Leaves> results;
    [[nodiscard]] const Leaves& of(InstructionId id) const { return results[id - first]; }
  };

  struct SlicedUse {
    ValueId value;
    std::int64_t extent;
  };

  /// `arguments` is null for the entry computation.
  Leaves walk(ComputationId id, const Few<Leaves>* arguments) {
    if (++depth_ > kMaxNesting) throw Malformed(fmt::format("calls and loops nest more than {} deep", kMaxNesting));
    const Computation& computation = module_.computations[id];
    Frame frame{.first = computation.first};
    frame.results.reserve(computation.end - computation.first);
    for (InstructionId at = computation.first; at < computation.end; ++at) {
      const Instruction& instruction = module_.instructions[at];
      Leaves result = instruction.opcode == Opcode::kParameter ? parameter(at, arguments) : evaluate(at, frame);
      require(result.size() == module_.shape_of(at).leaf_count(), at, "has a shape that its operands do not give");
      grow(1 + result.size());
      frame.results.push_back(std::move(result));
    }
    --depth_;
    return frame.of(computation.root);
  }

  void require(bool holds, InstructionId id, std::string_view fault) const {
    if (!holds) throw Malformed(fmt::format("{} {}", module_.instructions[id].name, fault));
  }

  void grow(std::size_t amount) {
    size_ += amount;
    if (size_ > kMaxExpansion) {
      throw Malformed(fmt::format("the program has more than {} operations and arrays", kMaxExpansion));
    }
  }

  Leaves parameter(InstructionId id, const Few<Leaves>* arguments) {
    const std::int64_t number = module_.instructions[id].number;
    if (arguments == nullptr) {
      parameters_[number] = {id, static_cast<ValueId>(flow_.values.size())};
      return define(id, Value::Kind::kParameter);
    }
    require(number >= 0 && number < std::ssize(*arguments), id, "is a parameter that its caller does not pass");
    return (*arguments)[number];
  }

  Leaves evaluate(InstructionId id, const Frame& frame) {
    const Instruction& instruction = module_.instructions[id];
    Few<Leaves> operands;
    if (instruction.opcode == Opcode::kGetTupleElement) {
      require(instruction.operands.count == 1, id, "needs one operand");
      const InstructionId tuple = module_.operands_of(instruction).front();
      return part(frame.of(tuple), tuple, std::span(&instruction.number, 1));
    }
    for (const InstructionId operand : module_.operands_of(instruction)) {
      grow(frame.of(operand).size());
      operands.push_back(frame.of(operand));
    }
    switch (instruction.opcode) {
      case Opcode::kConstant:
        return define(id, Value::Kind::kConstant);
      case Opcode::kTuple:
        return joined(operands);
      case Opcode::kForward:
        require(!operands.empty(), id, "needs an operand");
        return operands.front();
      case Opcode::kBitcast:
        return view(id, operands);
      case Opcode::kCall:
        require(instruction.callees.count == 1, id, "must call one computation");
        return walk(module_.callees_of(instruction).front(), &operands);
      case Opcode::kWhile:
        return loop(id, operands, frame);
      case Opcode::kConditional:
        return conditional(id, operands);
      case Opcode::kAsyncStart:
        return start(id, operands);
      case Opcode::kAsyncDone:
        return finish(id, operands);
      default:
        return compute(id, operands);
    }
  }

  static Leaves joined(const Few<Leaves>& operands) {
    Leaves all;
    for (const Leaves& operand : operands) append(all, operand);
    return all;
  }

  [[nodiscard]] LeafRange range(InstructionId id, std::span<const std::int64_t> index) const {
    const std::optional<LeafRange> found = leaves_at(module_.shapes, module_.instructions[id].shape, index);
    require(found.has_value(), id, "has no tuple element at an index that the program uses");
    return *found;
  }

  [[nodiscard]] Leaves part(const Leaves& whole, InstructionId id, std::span<const std::int64_t> index) const {
    const LeafRange found = range(id, index);
    return {whole.nth(found.first), whole.nth(found.first + found.count)};
  }

  /// Fills the leaves of `result` that are still kNone with new values.
  Leaves define(InstructionId id, Value::Kind kind, Leaves result = {}) {
    const Shape& shape = module_.shape_of(id);
    result.resize(shape.leaf_count(), kNone);
    for (std::uint32_t leaf = 0; leaf < result.size(); ++leaf) {
      if (result[leaf] != kNone) continue;
      result[leaf] = static_cast<ValueId>(flow_.values.size());
      replacement_.push_back(result[leaf]);
      flow_.values.push_back({.kind = kind,
                              .instruction = id,
                              .leaf = leaf,
                              .shape = shape.is_tuple() ? shape.leaves[leaf] : module_.instructions[id].shape});
    }
    return result;
  }

  /// Adds the node that makes the values from `first_output` on.
  Node& add_node(InstructionId id, Leaves inputs, std::size_t first_output) {
    Node node{.instruction = id, .inputs = std::move(inputs), .runs = runs_};
    for (auto value = static_cast<ValueId>(first_output); value < flow_.values.size(); ++value) {
      flow_.values[value].producer = static_cast<NodeId>(flow_.nodes.size());
      node.outputs.push_back(value);
    }
    return flow_.nodes.emplace_back(std::move(node));
  }

  Leaves view(InstructionId id, const Few<Leaves>& operands) {
    require(operands.size() == 1 && operands[0].size() == 1 && !module_.shape_of(id).is_tuple(), id,
            "must view one array as another");
    Leaves result = define(id, Value::Kind::kView);
    flow_.values[result.front()].base = operands[0].front();
    add_node(id, operands[0], result.front());
    return result;
  }

  Leaves compute(InstructionId id, const Few<Leaves>& operands) {
    const Instruction& instruction = module_.instructions[id];
    const std::size_t first_output = flow_.values.size();
    Leaves result = define(id, Value::Kind::kComputed);
    Node& node = add_node(id, joined(operands), first_output);
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].size() != 1) continue;
      const ValueId operand = operands[i].front();
      const OperandUse use = properties_.use(instruction, i);
      if (use.sliced_extent > 0) sliced_.push_back({operand, use.sliced_extent});
      if (use.elementwise && !result.empty() && flow_.values[operand].shape == flow_.values[result.front()].shape) {
        node.reusable.push_back(operand);
      }
    }
    for (std::size_t leaf = 0; leaf < result.size(); ++leaf) {
      const std::uint32_t operand = properties_.updated_operand(instruction, leaf);
      if (operand != kNone && operands[operand].size() == 1) flow_.values[result[leaf]].base = operands[operand][0];
    }
    for (const Alias& alias : module_.aliases_of(instruction)) {
      require(alias.operand >= 0 && alias.operand < std::ssize(operands), id, "aliases an operand that it lacks");
      const Leaves from =
          part(operands[alias.operand], module_.operands_of(instruction)[alias.operand], alias.operand_index);
      const Leaves to = part(result, id, alias.output);
      if (from.size() == 1 && to.size() == 1) flow_.values[to.front()].base = from.front();
    }
    return result;
  }

  void overlay(Leaves& result, InstructionId id, std::int64_t element, const Leaves& with) const {
    const auto found = leaves_at(module_.shapes, module_.instructions[id].shape, std::span(&element, 1));
    if (found && found->count == with.size()) std::ranges::copy(with, result.begin() + std::ptrdiff_t(found->first));
  }

  /// The tuple of a `-start` holds its operands, so they stay alive until its `-done` reads it.
  Leaves start(InstructionId id, const Few<Leaves>& operands) {
    const Instruction& instruction = module_.instructions[id];
    Leaves inputs = joined(operands);
    Leaves result(module_.shape_of(id).leaf_count(), kNone);
    if (instruction.type != "all-reduce-start") {
      const bool is_send = instruction.type == "send" && !operands.empty();
      overlay(result, id, async_elements(instruction.type).operands, is_send ? operands.front() : inputs);
    }
    // One wrapped instruction is the same as the short form; a wrapped call has temporaries of its own.
    if (instruction.type == "async-start" && instruction.callees.count == 1) {
      overlay(result, id, AsyncElements{}.result, walk(module_.callees_of(instruction).front(), &operands));
    }
    const std::size_t first_output = flow_.values.size();
    result = define(id, Value::Kind::kComputed, std::move(result));
    add_node(id, inputs, first_output);
    if (instruction.type == "all-reduce-start" && !result.empty()) in_flight_[result.front()] = std::move(inputs);
    return result;
  }

  Leaves finish(InstructionId id, const Few<Leaves>& operands) {
    const Instruction& instruction = module_.instructions[id];
    require(!operands.empty(), id, "needs an operand");
    const InstructionId started = module_.operands_of(instruction).front();
    Leaves inputs = joined(operands);
    Leaves result;
    if (instruction.type == "all-reduce-done") {
      result = operands.front();
      if (!result.empty()) append(inputs, in_flight_[result.front()]);
    } else if (instruction.type != "send-done") {
      const std::int64_t element = async_elements(instruction.type).result;
      result = part(operands.front(), started, std::span(&element, 1));
    }
    const std::size_t first_output = flow_.values.size();
    result = define(id, Value::Kind::kComputed, std::move(result));
    add_node(id, std::move(inputs), first_output);
    return result;
  }

  Leaves conditional(InstructionId id, const Few<Leaves>& operands) {
    const auto branches = module_.callees_of(module_.instructions[id]);
    require(!branches.empty() && operands.size() == branches.size() + 1, id, "needs one operand for each branch");
    Leaves inputs = operands.front();
    Leaves result;
    for (std::size_t branch = 0; branch < branches.size(); ++branch) {
      const Few<Leaves> arguments = {operands[branch + 1]};
      const auto first_own = static_cast<ValueId>(flow_.values.size());
      const Leaves earlier = std::exchange(result, walk(branches[branch], &arguments));
      require(branch == 0 || earlier.size() == result.size(), id, "has branches with different shapes");
      // All branches write their results to the same place.
      for (std::size_t leaf = 0; leaf < earlier.size(); ++leaf) {
        Value& value = flow_.values[flow_.origin(result[leaf])];
        if (value.kind == Value::Kind::kComputed && value.base == kNone && flow_.origin(result[leaf]) >= first_own) {
          value.base = earlier[leaf];
          flow_.nodes[value.producer].inputs.push_back(earlier[leaf]);
        } else {
          inputs.push_back(earlier[leaf]);
        }
      }
    }
    append(inputs, result);
    add_node(id, std::move(inputs), flow_.values.size());
    return result;
  }

  Leaves loop(InstructionId id, const Few<Leaves>& operands, const Frame& frame) {
    const auto callees = module_.callees_of(module_.instructions[id]);
    require(callees.size() == 2 && operands.size() == 1 && operands[0].size() == module_.shape_of(id).leaf_count(), id,
            "needs a body, a condition and a state of its own shape");
    Loop loop{.first = static_cast<NodeId>(flow_.nodes.size()), .trips = trip_count(id, frame)};
    const Few<Leaves> state = {define(id, Value::Kind::kCarried)};
    for (std::size_t leaf = 0; leaf < state[0].size(); ++leaf) flow_.values[state[0][leaf]].base = operands[0][leaf];
    const double outer_runs = runs_;
    runs_ = std::min(runs_ * static_cast<double>(std::max<std::int64_t>(loop.trips, 1)), 1e18);
    const std::size_t first_sliced = sliced_.size();
    walk(callees[1], &state);
    Leaves result = walk(callees[0], &state);
    runs_ = outer_runs;
    require(result.size() == state[0].size(), id, "has a body of another shape");

    for (std::size_t leaf = 0; leaf < result.size(); ++leaf) {
      const ValueId carried = state[0][leaf];
      if (result[leaf] == carried) {
        replacement_[carried] = result[leaf] = operands[0][leaf];
      } else {
        flow_.values[carried].next = result[leaf];
        loop.carried.push_back(carried);
      }
    }
    for (const SlicedUse& use : std::span(sliced_).subspan(first_sliced)) {
      if (use.extent == loop.trips) loop.sliced.push_back(use.value);
    }
    sliced_.resize(first_sliced);
    loop.end = static_cast<NodeId>(flow_.nodes.size());
    add_node(id, result, flow_.values.size());
    flow_.loops.push_back(std::move(loop));
    return result;
  }

  /// The back end's count or, as a scan counts up from zero, the constant that the condition compares with.
  [[nodiscard]] std::int64_t trip_count(InstructionId id, const Frame& frame) const {
    const Instruction& instruction = module_.instructions[id];
    if (instruction.number != Instruction::kUnknown) return instruction.number;
    const Computation& condition = module_.computations[module_.callees_of(instruction)[1]];
    const InstructionId state = module_.operands_of(instruction).front();
    const Instruction& comparison = module_.instructions[condition.root];
    if (comparison.type != "compare" && comparison.opcode != Opcode::kFusion) return Instruction::kUnknown;
    std::int64_t bound = Instruction::kUnknown;
    const auto consider = [&bound](const Instruction& candidate) {
      if (candidate.opcode == Opcode::kConstant) bound = std::max(bound, candidate.number);
    };
    for (const InstructionId operand_id : module_.operands_of(comparison)) {
      const Instruction& operand = module_.instructions[operand_id];
      consider(operand);
      if (operand.opcode != Opcode::kGetTupleElement) continue;
      for (const ValueId value : part(frame.of(state), state, std::span(&operand.number, 1))) {
        consider(module_.instructions[flow_.values[value].instruction]);
      }
    }
    for (const ComputationId callee : module_.callees_of(comparison)) {
      const Computation& fused = module_.computations[callee];
      const InstructionId end = std::min<InstructionId>(fused.end, fused.first + kMaxNesting);
      for (InstructionId at = fused.first; at < end; ++at) consider(module_.instructions[at]);
    }
    return bound;
  }

  void donate(const Alias& donation) {
    const auto parameter = parameters_.find(donation.operand);
    if (parameter == parameters_.end()) throw Malformed("an output aliases a parameter that the module lacks");
    const LeafRange from = range(parameter->second.first, donation.operand_index);
    const LeafRange to = range(module_.computations[module_.entry].root, donation.output);
    if (!from.is_array || !to.is_array) return;
    const auto donated = static_cast<ValueId>(parameter->second.second + from.first);
    // A chain of updates in place lies in the donated buffer from its first link.
    ValueId first_link = flow_.results[to.first];
    while (flow_.values[first_link].base != kNone) {
      grow(1);
      first_link = flow_.values[first_link].base;
    }
    if (flow_.values[first_link].kind == Value::Kind::kComputed) flow_.values[first_link].base = donated;
  }

  const Module& module_;
  const InstructionProperties& properties_;
  Flow flow_;
  std::vector<ValueId> replacement_;  ///< Loop state that the body never changes is the value that came in.
  std::vector<SlicedUse> sliced_;
  boost::unordered_flat_map<std::int64_t, std::pair<InstructionId, ValueId>> parameters_;
  boost::unordered_flat_map<ValueId, Leaves> in_flight_;
  double runs_ = 1;
  int depth_ = 0;
  std::size_t size_ = 0;
};

void attach(const Module& module, const Assignment& assignment, Flow& flow) {
  boost::unordered_flat_map<std::string_view, InstructionId> instructions(flow.values.size());
  for (const Value& value : flow.values) instructions[module.instructions[value.instruction].name] = value.instruction;
  using Leaf = std::pair<InstructionId, std::size_t>;
  boost::unordered_flat_map<Leaf, const Placement*> placements(flow.values.size());
  for (const Placement& placement : assignment.placements) {
    const auto found = instructions.find(placement.instruction);
    if (found == instructions.end()) continue;
    const auto leaves = leaves_at(module.shapes, module.instructions[found->second].shape, placement.index);
    if (leaves && leaves->is_array) placements[{found->second, leaves->first}] = &placement;
  }
  for (Value& value : flow.values) {
    if (value.kind == Value::Kind::kView || value.kind == Value::Kind::kCarried) continue;
    const Instruction& instruction = module.instructions[value.instruction];
    if (const auto found = placements.find(Leaf{value.instruction, value.leaf}); found != placements.end()) {
      value.placement = found->second;
    } else if (value.kind == Value::Kind::kParameter && module.shapes[value.shape].bytes > 0) {
      throw Malformed(fmt::format("the buffer assignment is of another module: it lacks {}", instruction.name));
    }
  }
}

}  // namespace

ValueId Flow::origin(ValueId value) const {
  for (int depth = 0; values[value].kind == Value::Kind::kView || values[value].kind == Value::Kind::kCarried;) {
    if (++depth > 4 * kMaxNesting) throw Malformed(fmt::format("views nest more than {} deep", 4 * kMaxNesting));
    value = values[value].base;
  }
  return value;
}

Flow flatten(const Module& module, const InstructionProperties& properties,
             const std::optional<Assignment>& assignment) {
  Flow flow = Flattener(module, properties).run();
  if (assignment) attach(module, *assignment, flow);
  return flow;
}

bool is_breadth_first(const Module& module) {
  // A queue hands instructions out in the order in which their last operands ran. Control edges make rare exceptions.
  const Computation& entry = module.computations[module.entry];
  InstructionId latest = 0;
  std::size_t exceptions = 0;
  for (InstructionId id = entry.first; id < entry.end; ++id) {
    const auto operands = module.operands_of(module.instructions[id]);
    // Text that writes `%tuple#1` does not say when the element was taken.
    const auto is_unplaced = [&](InstructionId each) { return module.instructions[each].name.empty(); };
    if (is_unplaced(id) || std::ranges::any_of(operands, is_unplaced)) continue;
    const InstructionId ready = operands.empty() ? 0 : std::ranges::max(operands) + 1;
    exceptions += ready < latest ? 1 : 0;
    latest = std::max(latest, ready);
  }
  return module.is_scheduled && exceptions * 100 <= entry.end - entry.first;
}

bool is_ordered_for_memory(const Module& module) {
  return module.is_scheduled && std::ranges::any_of(module.instructions, &Instruction::has_gpu_config) &&
         std::ranges::count(module.instructions, Opcode::kAsyncStart, &Instruction::opcode) == 0;
}

}  // namespace pipefit::xla
