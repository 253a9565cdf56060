#include "read/xla/module.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <unordered_map>

#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

constexpr auto kElementwiseOpcodes = std::to_array<std::string_view>({
    "abs",
    "acos",
    "acosh",
    "add",
    "and",
    "asin",
    "asinh",
    "atan2",
    "atanh",
    "bitcast-convert",
    "cbrt",
    "ceil",
    "clamp",
    "compare",
    "complex",
    "cosh",
    "cosine",
    "count-leading-zeros",
    "divide",
    "erf",
    "exponential",
    "exponential-minus-one",
    "floor",
    "imag",
    "is-finite",
    "log",
    "log-plus-one",
    "logistic",
    "maximum",
    "minimum",
    "multiply",
    "negate",
    "not",
    "or",
    "popcnt",
    "power",
    "real",
    "reduce-precision",
    "remainder",
    "round-nearest-afz",
    "round-nearest-even",
    "rsqrt",
    "select",
    "shift-left",
    "shift-right-arithmetic",
    "shift-right-logical",
    "sign",
    "sine",
    "sinh",
    "sqrt",
    "stochastic-convert",
    "subtract",
    "tan",
    "tanh",
    "xor",
});

std::unordered_map<std::string_view, Opcode> opcode_table() {
  std::unordered_map<std::string_view, Opcode> table = {
      {"parameter", Opcode::kParameter},
      {"constant", Opcode::kConstant},
      {"tuple", Opcode::kTuple},
      {"get-tuple-element", Opcode::kGetTupleElement},
      {"bitcast", Opcode::kBitcast},
      {"opt-barrier", Opcode::kForward},
      {"add-dependency", Opcode::kForward},
      {"domain", Opcode::kForward},
      {"copy", Opcode::kCopy},
      {"convert", Opcode::kConvert},
      {"reshape", Opcode::kRelayout},
      {"transpose", Opcode::kRelayout},
      {"fusion", Opcode::kFusion},
      {"call", Opcode::kCall},
      {"while", Opcode::kWhile},
      {"conditional", Opcode::kConditional},
      {"dot", Opcode::kDot},
      {"convolution", Opcode::kConvolution},
      {"custom-call", Opcode::kCustomCall},
      {"dynamic-slice", Opcode::kDynamicSlice},
      {"dynamic-update-slice", Opcode::kDynamicUpdateSlice},
      {"scatter", Opcode::kScatter},
      {"send", Opcode::kAsyncStart},
      {"recv", Opcode::kAsyncStart},
  };
  for (const std::string_view name : kElementwiseOpcodes) {
    table.emplace(name, Opcode::kElementwise);
  }
  return table;
}

/// The first number after `key`, unless a list or an object closes first. Configurations are long and many, so they
/// are searched and not parsed; this also reads the escaped form of older dumps.
std::optional<std::int64_t> number_after(std::string_view config, std::string_view key) {
  const std::size_t found = config.find(key);
  const std::size_t start = found == std::string_view::npos ? found : config.find_first_of("0123456789]}", found);
  std::int64_t value = 0;
  if (start == std::string_view::npos || std::from_chars(&config[start], config.end(), value).ec != std::errc{}) {
    return std::nullopt;
  }
  return value;
}

template <typename Entry>
const Entry* entry_from_one(const std::vector<Entry>& table, std::int64_t id) {
  return id >= 1 && id <= std::ssize(table) ? &table[static_cast<std::size_t>(id - 1)] : nullptr;
}

}  // namespace

Opcode classify_opcode(std::string_view name) {
  static const std::unordered_map<std::string_view, Opcode> kOpcodes = opcode_table();
  if (const auto found = kOpcodes.find(name); found != kOpcodes.end()) {
    return found->second;
  }
  if (name.ends_with("-start")) {
    return Opcode::kAsyncStart;
  }
  if (name.ends_with("-update")) {
    return Opcode::kForward;
  }
  return name.ends_with("-done") ? Opcode::kAsyncDone : Opcode::kOther;
}

std::int64_t contracted_length(const Module& module, const Instruction& instruction,
                               std::span<const std::int64_t> axes) {
  if (instruction.operands.count == 0) {
    throw Malformed("a matrix product has no operands");
  }
  const std::vector<std::int64_t>& extents = module.shape_of(module.operands_of(instruction).front()).dimensions;
  std::int64_t length = 1;
  for (const std::int64_t axis : axes) {
    const auto index = static_cast<std::size_t>(axis);
    if (index >= extents.size() || __builtin_mul_overflow(length, extents[index], &length)) {
      throw Malformed("a matrix product sums over a dimension that its operand lacks");
    }
  }
  return length;
}

void read_backend_config(const Module& module, Instruction& instruction, std::string_view config) {
  instruction.has_gpu_config = config.find("operation_queue_id") != std::string_view::npos;
  if (instruction.opcode == Opcode::kWhile) {
    instruction.number = number_after(config, "known_trip_count").value_or(Instruction::kUnknown);
  } else if (instruction.opcode == Opcode::kCustomCall && instruction.operands.count > 0) {
    const std::optional<std::int64_t> axis = number_after(config, "lhs_contracting_dimensions");
    if (axis && *axis < std::ssize(module.shape_of(module.operands_of(instruction).front()).dimensions)) {
      instruction.number = contracted_length(module, instruction, std::array{*axis});
    }
  }
}

void StackFrames::locate(Instruction& instruction, std::int64_t frame) const {
  const std::int64_t* location_id = entry_from_one(frame_locations, frame);
  const Location* location = location_id == nullptr ? nullptr : entry_from_one(locations, *location_id);
  const std::string_view* file = location == nullptr ? nullptr : entry_from_one(files, location->file);
  if (file != nullptr) {
    instruction.source_file = *file;
    instruction.source_line = static_cast<std::uint32_t>(location->line);
  }
}

}  // namespace pipefit::xla
