#include "read/xla/instruction_properties.h"

#include <algorithm>

namespace pipefit::xla {
namespace {

/// An operation's name has a path. Parameters, and copies that inherit their names, have none.
bool has_operation_name(const Instruction& instruction) {
  return instruction.op_name.find('/') != std::string_view::npos;
}

/// A pad that the compiler adds, as for a convolution's uneven edges, has its operand's name or none.
bool is_compilers_pad(const Instruction& instruction) {
  return instruction.type == "pad" && !instruction.op_name.ends_with("/pad");
}

}  // namespace

InstructionProperties::InstructionProperties(const Module& module)
    : module_(&module), fused_(module.computations.size()) {
  std::vector<bool> is_fused(module.computations.size());
  for (const Instruction& instruction : module.instructions) {
    if (instruction.opcode == Opcode::kFusion && instruction.callees.count == 1) {
      is_fused[module.callees_of(instruction).front()] = true;
    }
  }
  for (std::size_t id = 0; id < fused_.size(); ++id) {
    if (is_fused[id]) fused_[id] = study(module.computations[id]);
  }
}

const InstructionProperties::Fused* InstructionProperties::inside(const Instruction& instruction) const {
  const bool is_fusion = instruction.opcode == Opcode::kFusion && instruction.callees.count == 1;
  return is_fusion ? &fused_[module_->callees_of(instruction).front()] : nullptr;
}

InstructionProperties::Fused InstructionProperties::study(const Computation& computation) const {
  Fused fused;
  std::vector<OperandUse> uses(computation.end - computation.first, {.elementwise = true, .elementwise_on_gpu = true});
  uses[computation.root - computation.first].reaches_result = true;
  const Instruction& root = module_->instructions[computation.root];
  const auto results = root.opcode == Opcode::kTuple ? module_->operands_of(root) : std::span<const InstructionId>();
  const auto reduction = std::ranges::find(results, "reduce", [&](auto id) { return module_->instructions[id].type; });
  for (InstructionId id = computation.end; id-- > computation.first;) {
    const Instruction& instruction = module_->instructions[id];
    const OperandUse result = uses[id - computation.first];
    const auto operands = module_->operands_of(instruction);
    const bool keeps_stack = moves_elements(instruction.opcode) || instruction.opcode == Opcode::kConvert;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const OperandUse here = use(instruction, i);
      OperandUse& operand = uses[operands[i] - computation.first];
      operand.elementwise &= result.elementwise && (here.elementwise || instruction.opcode == Opcode::kTuple);
      const bool passes =
          here.elementwise || instruction.opcode == Opcode::kTuple || instruction.opcode == Opcode::kBitcast;
      operand.elementwise_on_gpu &=
          (passes && result.elementwise_on_gpu) || (reduction != results.end() && id == *reduction);
      operand.reaches_result |= passes && result.reaches_result;
      operand.sliced_extent = std::max(operand.sliced_extent, keeps_stack ? result.sliced_extent : here.sliced_extent);
    }
    if (instruction.opcode == Opcode::kParameter) {
      const auto number = static_cast<std::size_t>(instruction.number);
      if (number >= uses.size()) continue;
      fused.uses.resize(std::max(fused.uses.size(), number + 1));
      fused.uses[number] = result;
      continue;
    }
    fused.flops += flops(instruction);
    fused.only_moves &= instruction.opcode == Opcode::kConstant || only_moves(instruction);
    if (fused.named == nullptr && has_operation_name(named(instruction))) fused.named = &named(instruction);
  }
  const bool is_view = root.opcode == Opcode::kBitcast && root.operands.count == 1;
  const Opcode last = is_view ? module_->instructions[module_->operands_of(root).front()].opcode : root.opcode;
  fused.ends_in_move = last == Opcode::kCopy || last == Opcode::kRelayout;
  if (root.opcode != Opcode::kTuple) {
    fused.updated.push_back(updated_parameter(computation.root));
  } else {
    for (const InstructionId element : module_->operands_of(root)) fused.updated.push_back(updated_parameter(element));
  }
  return fused;
}

std::uint32_t InstructionProperties::updated_parameter(InstructionId result) const {
  const Instruction* at = &module_->instructions[result];
  bool is_updated = false;
  for (int depth = 0; depth < kMaxNesting && at->operands.count > 0; ++depth) {
    const std::uint32_t operand = at->opcode == Opcode::kBitcast ? 0 : updated_operand(*at, 0);
    if (operand == kNone) return kNone;
    is_updated |= at->opcode != Opcode::kBitcast;
    at = &module_->instructions[module_->operands_of(*at)[operand]];
  }
  return is_updated && at->opcode == Opcode::kParameter ? static_cast<std::uint32_t>(at->number) : kNone;
}

std::int64_t InstructionProperties::sliced_extent(const Instruction& instruction) const {
  const auto operands = module_->operands_of(instruction);
  const bool writes = instruction.opcode == Opcode::kDynamicUpdateSlice;
  const std::size_t first_index = writes ? 2 : 1;
  const std::vector<std::int64_t>& whole = module_->shape_of(operands[0]).dimensions;
  if (operands.size() != first_index + whole.size()) return 0;
  const Shape& slice = writes ? module_->shape_of(operands[1]) : module_->shapes[instruction.shape];
  for (std::size_t axis = 0; axis < std::min(whole.size(), slice.dimensions.size()); ++axis) {
    const bool is_computed = module_->instructions[operands[first_index + axis]].opcode != Opcode::kConstant;
    if (is_computed && slice.dimensions[axis] == 1 && whole[axis] > 1) return whole[axis];
  }
  return 0;
}

OperandUse InstructionProperties::use(const Instruction& instruction, std::size_t operand) const {
  if (const Fused* fused = inside(instruction)) {
    return operand < fused->uses.size() ? fused->uses[operand] : OperandUse{};
  }
  const Opcode opcode = instruction.opcode;
  if (opcode == Opcode::kDynamicSlice || opcode == Opcode::kDynamicUpdateSlice) {
    return {.sliced_extent = operand == 0 ? sliced_extent(instruction) : 0};
  }
  const bool elementwise = is_elementwise(opcode);
  return {.elementwise = elementwise, .elementwise_on_gpu = elementwise, .reaches_result = elementwise};
}

std::uint32_t InstructionProperties::updated_operand(const Instruction& instruction, std::size_t leaf) const {
  std::size_t operand = kNone;
  if (instruction.opcode == Opcode::kDynamicUpdateSlice || instruction.opcode == Opcode::kScatter) {
    operand = leaf;
  } else if (const Fused* fused = inside(instruction); fused != nullptr && leaf < fused->updated.size()) {
    operand = fused->updated[leaf];
  }
  return operand < instruction.operands.count ? static_cast<std::uint32_t>(operand) : kNone;
}

double InstructionProperties::flops(const Instruction& instruction) const {
  if (const Fused* fused = inside(instruction)) return fused->flops;
  const Shape& shape = module_->shapes[instruction.shape];
  const auto results =
      static_cast<double>(shape.leaves.empty() ? shape.count : module_->shapes[shape.leaves.front()].count);
  if (instruction.opcode == Opcode::kDot || instruction.opcode == Opcode::kCustomCall) {
    return 2 * results * static_cast<double>(std::max<std::int64_t>(instruction.number, 0));
  }
  if (instruction.opcode == Opcode::kConvolution && instruction.operands.count >= 2) {
    const Shape& kernel = module_->shape_of(module_->operands_of(instruction)[1]);
    const auto axis = static_cast<std::size_t>(instruction.number);
    if (axis >= kernel.dimensions.size() || kernel.count == 0) return 0;
    return 2 * results * static_cast<double>(kernel.count) / static_cast<double>(kernel.dimensions[axis]);
  }
  return instruction.opcode == Opcode::kElementwise ? results : 0;
}

bool InstructionProperties::only_moves(const Instruction& instruction) const {
  if (is_compilers_pad(instruction)) return true;
  const Fused* fused = inside(instruction);
  return instruction.operands.count == 1 && (fused != nullptr ? fused->only_moves : moves_elements(instruction.opcode));
}

bool InstructionProperties::ends_in_move(const Instruction& instruction) const {
  const Fused* fused = inside(instruction);
  return fused != nullptr && fused->ends_in_move;
}

const Instruction& InstructionProperties::named(const Instruction& instruction) const {
  const Fused* fused = inside(instruction);
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): instructions live in the module.
  return fused != nullptr && fused->named != nullptr && !has_operation_name(instruction) ? *fused->named : instruction;
}

}  // namespace pipefit::xla
