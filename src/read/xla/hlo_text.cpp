#include "read/xla/hlo_text.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <charconv>
#include <string>
#include <utility>

#include "read/xla/cursor.h"
#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

using NameTable = boost::unordered_flat_map<std::string_view, std::uint32_t>;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// Undoes C escapes, which XLA uses for quotes and, in octal, for bytes outside ASCII.
std::string unescape(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned int byte = 0;
    if (text[i] != '\\' || i + 1 == text.size()) {
      result += text[i];
    } else if (const std::string_view octal = text.substr(i + 1, 3);
               octal.size() == 3 && std::from_chars(octal.begin(), octal.end(), byte, 8).ptr == octal.end()) {
      result += static_cast<char>(byte);
      i += octal.size();
    } else {
      result += text[++i];
    }
  }
  return result;
}

class HloParser {
 public:
  explicit HloParser(std::string_view text) : in_(text) {
    // Real lines are longer than this, and pages that stay empty cost nothing.
    module_.instructions.reserve(text.size() / 80);
  }

  Module parse() && {
    try {
      header();
      for (in_.skip_empty_lines(); !in_.at_end(); in_.skip_empty_lines()) {
        section();
      }
      if (module_.entry == kNone) {
        in_.fail("the ENTRY computation");
      }
    } catch (const Malformed& fault) {
      const bool is_last_line = in_.rest().find('\n') == std::string_view::npos;
      const bool says_cut_off = dynamic_cast<const CutOff*>(&fault) != nullptr;
      throw Malformed(fmt::format("line {}: {}{}", in_.line(),
                                  is_last_line && !says_cut_off ? "the file is cut off: " : "", fault.what()));
    }
    for (const auto& [instruction, frame] : frame_of_instruction_) {
      frames_.locate(module_.instructions[instruction], frame);
    }
    return std::move(module_);
  }

 private:
  void header() {
    in_.skip_empty_lines();
    in_.expect("HloModule");
    module_.name = in_.name();
    while (in_.take(',')) {
      const std::string_view key = key_of_attribute();
      if (key == "is_scheduled") {
        module_.is_scheduled = in_.name() == "true";
      } else if (key == "num_partitions") {
        module_.partitions = in_.integer();
      } else if (key == "input_output_alias") {
        aliases(module_.donations);
      } else {
        in_.value();
      }
    }
  }

  std::string_view key_of_attribute() {
    in_.skip_empty_lines();
    const std::string_view key = in_.name();
    in_.expect('=');
    return key;
  }

  /// As in `{ {0}: (2, {}, may-alias), {1}: (0, {1}) }`.
  void aliases(std::vector<Alias>& into) {
    in_.expect('{');
    while (!in_.take('}')) {
      Alias alias;
      alias.output = in_.braced_integers();
      in_.expect(':');
      in_.expect('(');
      alias.operand = in_.integer();
      in_.expect(',');
      alias.operand_index = in_.braced_integers();
      if (in_.take(',')) {
        in_.name();
      }
      in_.expect(')');
      in_.take(',');
      into.push_back(std::move(alias));
    }
  }

  void section() {
    const std::string_view name = in_.name();
    if (name == "ENTRY") {
      module_.entry = static_cast<ComputationId>(module_.computations.size());
      computation(in_.name());
    } else if (name == "FileNames" || name == "FunctionNames" || name == "FileLocations" || name == "StackFrames") {
      for (in_.skip_empty_lines(); is_digit(in_.peek()); in_.skip_empty_lines()) {
        table_row(name);
      }
    } else {
      computation(name);
    }
  }

  void table_row(std::string_view table) {
    in_.integer();
    if (table == "FileNames") {
      frames_.files.push_back(string());
    } else if (table == "FunctionNames") {
      in_.quoted();
    } else {
      StackFrames::Location location;
      std::int64_t location_id = 0;
      for (in_.expect('{'); !in_.take('}');) {
        const std::string_view key = key_of_attribute();
        const std::int64_t value = in_.integer();
        location.file = key == "file_name_id" ? value : location.file;
        location.line = key == "line" ? value : location.line;
        location_id = key == "file_location_id" ? value : location_id;
      }
      if (table == "FileLocations") {
        frames_.locations.push_back(location);
      } else {
        frames_.frame_locations.push_back(location_id);
      }
    }
  }

  std::string_view string() {
    const std::string_view text = in_.quoted();
    return text.find('\\') == std::string_view::npos ? text : module_.owned.emplace_back(unescape(text));
  }

  void computation(std::string_view name) {
    if (in_.take('(')) {
      skip_list(')');
      in_.expect("->");
      shape(0);
    }
    in_.skip_empty_lines();
    in_.expect('{');
    Computation computation{.first = next_instruction(), .end = 0, .root = kNone};
    for (in_.skip_empty_lines(); !in_.take('}'); in_.skip_empty_lines()) {
      const bool is_root = in_.take("ROOT ");
      instruction();
      if (is_root) computation.root = next_instruction() - 1;
    }
    computation.end = next_instruction();
    if (computation.first == computation.end) {
      throw Malformed(fmt::format("computation {} is empty", name));
    }
    computation.root = std::min(computation.root, computation.end - 1);
    while (in_.take(',')) {
      in_.value();
    }
    computation_ids_[name] = static_cast<ComputationId>(module_.computations.size());
    module_.computations.push_back(computation);
    // Clearing takes time in proportion to the capacity, so a large table is not kept for small computations.
    if (instruction_ids_.size() > 256) {
      instruction_ids_ = NameTable();
    }
    instruction_ids_.clear();
  }

  void skip_list(char close) {
    in_.value();
    while (in_.take(',') || in_.take('\n')) {
      in_.value();
    }
    in_.expect(close);
  }

  [[nodiscard]] InstructionId next_instruction() const {
    return static_cast<InstructionId>(module_.instructions.size());
  }

  void instruction() {
    Instruction instruction;
    instruction.name = in_.name();
    in_.expect('=');
    instruction.shape = shape(0);
    in_.skip_empty_lines();
    instruction.type = in_.name();
    const auto [known, is_new] = opcodes_.try_emplace(instruction.type);
    if (is_new) {
      known->second = classify_opcode(instruction.type);
    }
    instruction.opcode = known->second;
    instruction.callees.first = static_cast<std::uint32_t>(module_.callees.size());
    instruction.aliases.first = static_cast<std::uint32_t>(module_.aliases.size());
    in_.expect('(');
    arguments(instruction);
    while (in_.take(',')) {
      attribute(instruction);
    }
    instruction.callees.count = static_cast<std::uint32_t>(module_.callees.size()) - instruction.callees.first;
    instruction.aliases.count = static_cast<std::uint32_t>(module_.aliases.size()) - instruction.aliases.first;
    if (!instruction_ids_.emplace(instruction.name, next_instruction()).second) {
      throw Malformed(fmt::format("{} is defined twice", instruction.name));
    }
    module_.instructions.push_back(instruction);
  }

  void arguments(Instruction& instruction) {
    if (instruction.opcode == Opcode::kParameter || instruction.opcode == Opcode::kConstant) {
      const Shape& result = module_.shapes[instruction.shape];
      if (instruction.opcode == Opcode::kParameter ||
          (!result.is_tuple() && !result.type->is_float && is_digit(in_.peek()))) {
        const std::string_view digits = in_.value();
        std::from_chars(digits.begin(), digits.end(), instruction.number);
      }
      skip_list(')');
      return;
    }
    operands_.clear();
    for (in_.skip_empty_lines(); !in_.take(')'); in_.skip_empty_lines()) {
      if (at_shape()) {  // Older dumps repeat each operand's shape.
        shape(0);
      }
      operands_.push_back(operand());
      in_.take(',');
    }
    instruction.operands = add_operands(operands_);
  }

  Run add_operands(std::span<const InstructionId> operands) {
    const auto first = static_cast<std::uint32_t>(module_.operands.size());
    module_.operands.insert(module_.operands.end(), operands.begin(), operands.end());
    return {.first = first, .count = static_cast<std::uint32_t>(operands.size())};
  }

  /// Newer dumps leave `get-tuple-element` out and write its result as `%tuple#1`. It is put back, with no name.
  InstructionId operand() {
    const std::string_view name = in_.name();
    InstructionId id = find(instruction_ids_, name);
    while (in_.take('#')) {
      const std::int64_t index = in_.integer();
      const std::vector<ShapeId>& elements = module_.shape_of(id).elements;
      if (index < 0 || index >= std::ssize(elements)) throw Malformed(fmt::format("{} has no element {}", name, index));
      module_.instructions.push_back({.type = "get-tuple-element",
                                      .number = index,
                                      .operands = add_operands(std::span(&id, 1)),
                                      .shape = elements[index],
                                      .opcode = Opcode::kGetTupleElement});
      id = next_instruction() - 1;
    }
    return id;
  }

  bool at_shape() {
    const char first = in_.peek();
    if (first == '%' || first == '(') {
      return first == '(';
    }
    const std::size_t stop = in_.rest().find_first_of("[,) \n");
    return stop != std::string_view::npos && in_.rest()[stop] == '[';
  }

  static std::uint32_t find(const NameTable& table, std::string_view name) {
    const auto found = table.find(name);
    if (found == table.end()) {
      throw Malformed(fmt::format("{} is used before it is defined", name));
    }
    return found->second;
  }

  void attribute(Instruction& instruction) {
    const std::string_view key = key_of_attribute();
    if (key == "metadata") {
      metadata(instruction);
    } else if (key == "backend_config") {
      read_backend_config(module_, instruction, in_.value());
    } else if (key == "calls" || key == "to_apply" || key == "condition" || key == "false_computation") {
      module_.callees.push_back(find(computation_ids_, in_.name()));
    } else if (key == "body" || key == "true_computation") {
      module_.callees.insert(module_.callees.begin() + instruction.callees.first, find(computation_ids_, in_.name()));
    } else if (key == "branch_computations") {
      for (in_.expect('{'); !in_.take('}'); in_.take(',')) {
        module_.callees.push_back(find(computation_ids_, in_.name()));
      }
    } else if (key == "index" && instruction.opcode == Opcode::kGetTupleElement) {
      instruction.number = in_.integer();
    } else if (key == "lhs_contracting_dims" && instruction.opcode == Opcode::kDot) {
      instruction.number = contracted_length(module_, instruction, in_.braced_integers());
    } else if (key == "dim_labels" && instruction.opcode == Opcode::kConvolution) {
      const std::string_view labels = in_.value();  // As in b01f_01io->b01f.
      const std::size_t axis = labels.substr(labels.find('_') + 1).find('o');
      instruction.number = axis == std::string_view::npos ? Instruction::kUnknown : static_cast<std::int64_t>(axis);
    } else if (key == "output_to_operand_aliasing") {
      aliases(module_.aliases);
    } else {
      in_.value();
    }
  }

  void metadata(Instruction& instruction) {
    for (in_.expect('{'); !in_.take('}');) {
      const std::string_view key = key_of_attribute();
      if (key == "op_name") {
        instruction.op_name = string();
      } else if (key == "stack_frame_id") {
        frame_of_instruction_.emplace_back(next_instruction(), static_cast<std::uint32_t>(in_.integer()));
      } else if (key == "source_file") {
        instruction.source_file = string();
      } else if (key == "source_line") {
        instruction.source_line = static_cast<std::uint32_t>(in_.integer());
      } else if (in_.peek() == '"') {
        in_.quoted();
      } else if (in_.take('{')) {
        skip_list('}');
      } else {
        in_.name();
      }
    }
  }

  /// A program repeats a few shapes many times, so each spelling is parsed once.
  ShapeId shape(int depth) {
    if (depth > kMaxNesting) {
      throw Malformed(fmt::format("tuples nest more than {} deep", kMaxNesting));
    }
    if (in_.peek() == '(') {
      return tuple(depth);
    }
    const std::string_view start = in_.rest();
    if (const auto known = shape_ids_.find(likely_array(start)); known != shape_ids_.end()) {
      in_.advance(known->first.size());
      return known->second;
    }
    Shape parsed = array();
    return intern(start, std::move(parsed));
  }

  /// The text up to the end of the dimensions and of the layout, if one follows.
  static std::string_view likely_array(std::string_view text) {
    text = text.substr(0, 256);
    std::size_t end = text.find(']') + 1;
    if (end > 0 && end < text.size() && text[end] == '{') {
      end = text.find('}', end) + 1;
    }
    return text.substr(0, end);
  }

  ShapeId intern(std::string_view start, Shape&& shape) {
    const std::string_view text = start.substr(0, start.size() - in_.rest().size());
    const auto [entry, is_new] = shape_ids_.try_emplace(text, static_cast<ShapeId>(module_.shapes.size()));
    if (is_new) {
      module_.shapes.push_back(std::move(shape));
    }
    return entry->second;
  }

  ShapeId tuple(int depth) {
    const std::string_view start = in_.rest();
    std::vector<ShapeId> elements;
    in_.expect('(');
    for (in_.skip_empty_lines(); !in_.take(')'); in_.skip_empty_lines()) {
      elements.push_back(shape(depth + 1));
      in_.take(',');
    }
    return intern(start, tuple_shape(std::move(elements), module_.shapes));
  }

  Shape array() {
    const std::string_view name = in_.name();
    const ElementType* type = find_element_type(name);
    if (type == nullptr) {
      throw Malformed(fmt::format("{} is not a known element type", name));
    }
    std::vector<std::int64_t> dimensions;
    for (in_.expect('['); !in_.take(']'); in_.take(',')) {
      in_.take("<=");  // A dynamic dimension is allocated at its bound.
      dimensions.push_back(in_.take('?') ? -1 : in_.integer());
    }
    return array_shape(*type, std::move(dimensions), at_layout() ? layout() : Layout{});
  }

  /// A layout follows its dimensions at once; a brace after a blank opens a computation.
  [[nodiscard]] bool at_layout() const {
    const std::string_view rest = in_.rest();
    return rest.size() > 1 && rest[0] == '{' && (is_digit(rest[1]) || rest[1] == ':' || rest[1] == '}');
  }

  /// As in `{1,0:T(8,128)(2,1)E(4)S(1)}`.
  Layout layout() {
    Layout layout;
    in_.expect('{');
    layout.minor_to_major = in_.integers();
    in_.take(':');
    while (!in_.take('}')) {
      if (in_.take("T(") || in_.take('(')) {
        std::vector<std::int64_t>& tile = layout.tiles.emplace_back();
        for (; !in_.take(')'); in_.take(',')) {
          tile.push_back(in_.take('*') ? Layout::kMerge : in_.integer());
        }
        continue;
      }
      if (in_.take("E(")) {
        layout.element_bits = in_.integer();
      } else if (in_.take("S(")) {
        layout.memory_space = in_.integer();
      } else if (in_.take("L(")) {
        layout.tail_alignment = in_.integer();
      } else {
        skip_layout_attribute();
        continue;
      }
      in_.expect(')');
    }
    return layout;
  }

  /// Index types, split configurations and the like leave the size as it is.
  void skip_layout_attribute() {
    if (!in_.take('#') && !in_.take('*')) {
      in_.name();
    }
    in_.expect('(');
    skip_list(')');
    while (in_.take('(')) {
      skip_list(')');
    }
  }

  Cursor in_;
  Module module_;
  NameTable shape_ids_;
  NameTable computation_ids_;
  NameTable instruction_ids_;            ///< Of the computation being read.
  std::vector<InstructionId> operands_;  ///< Of the instruction being read.
  boost::unordered_flat_map<std::string_view, Opcode> opcodes_;
  StackFrames frames_;
  std::vector<std::pair<InstructionId, std::uint32_t>> frame_of_instruction_;
};

}  // namespace

Module parse_hlo_text(std::string_view text) { return HloParser(text).parse(); }

}  // namespace pipefit::xla
