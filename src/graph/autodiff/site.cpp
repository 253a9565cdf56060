#include "graph/autodiff/site.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/failure.h"
#include "graph/autodiff/algebra.h"
#include "pipefit/graph/no_gradient_rule.h"

namespace pipefit::graph::autodiff {
namespace {

/// A dequantisation is a cast, a scaling and a few changes of layout.
constexpr int kLongestConversion = 8;
constexpr std::array<std::string_view, 3> kConversions{"Cast", "DequantizeLinear", "Transpose"};

bool quantizes_weight(const Editor& editor, const onnx::NodeProto& node) {
  const auto id = node.op_type() == "QuantizeLinear" ? editor.model().find(node.input(0)) : std::nullopt;
  return id && editor.model().tensor(*id).initializer != nullptr;
}

/// The input that `node` merely converts or scales, or -1 if it does more.
int converted_input(const Editor& editor, const onnx::NodeProto& node) {
  if (!is_standard(node)) return -1;
  const std::string& type = node.op_type();
  if (is_view(node) || std::ranges::count(kConversions, type) > 0) return 0;
  if ((type == "Sum" && node.input_size() == 1) || quantizes_weight(editor, node)) return 0;
  const auto is_scale = [&](int input) { return element_count(editor.dims(node.input(input))) == 1; };
  if ((type == "Mul" || type == "Div") && is_scale(1)) return 0;
  return type == "Mul" && is_scale(0) ? 1 : -1;
}

}  // namespace

ElementType gradient_element(ElementType element) { return is_float8(element) ? onnx::TensorProto::FLOAT : element; }

Site::Site(Editor& editor, Tape& tape, int index)
    : editor_(editor), tape_(tape), index_(index), node_(editor.model().node(index)) {}

bool Site::has_input(int input) const { return autodiff::has_input(node_, input); }

bool Site::wants(int input) const { return has_input(input) && tape_.varying.contains(node_.input(input)); }

bool Site::has_dy(int output) const {
  return output < node_.output_size() && tape_.gradients.contains(node_.output(output));
}

Value Site::dy(int output) {
  if (has_dy(output)) return tape_.gradients.at(node_.output(output));
  const ElementType element = gradient_element(editor_.value(node_.output(output)).element);
  return filled(editor_, element, y_dims(output), 0);
}

Value Site::optional_y(int output, ElementType element) {
  onnx::NodeProto& forward = *editor_.graph().mutable_node(index_);
  while (forward.output_size() <= output) forward.add_output("");
  if (forward.output(output).empty()) {
    forward.set_output(output, editor_.fresh_name(fmt::format("{}_{}", node_.output(0), output)));
  }
  return {&editor_, forward.output(output), element};
}

std::size_t Site::axis(std::int64_t fallback) const {
  return resolve_axis(get_int(node_, "axis", fallback), x_dims().size());
}

Dims Site::constant_input(int input) const {
  auto numbers = editor_.known_integers(node_.input(input));
  if (!numbers) refuse(fmt::format("whose input {} depends on data", node_.input(input)));
  return *numbers;
}

bool Site::is_initializer(const std::string& tensor) const {
  const auto id = editor_.model().find(tensor);
  return id && editor_.model().tensor(*id).initializer != nullptr;
}

std::optional<Value> Site::sum_of(const std::string& tensor) {
  if (!editor_.fused() || !is_initializer(tensor)) return std::nullopt;
  Value sum{&editor_, editor_.fresh_name(tensor + "_gradient_sum"), at_least_float32(editor_.value(tensor).element)};
  *editor_.graph().add_input() = make_value_info(sum.name, sum.element, editor_.dims(tensor));
  tape_.sums[tensor].push_back(sum.name);
  return sum;
}

void Site::give(const std::string& tensor, const Value& gradient) {
  if (is_initializer(tensor)) {
    const std::optional<Value> sum = sum_of(tensor);
    report(tensor, sum ? *sum + cast(gradient, sum->element) : gradient);
    return;
  }
  // Summing at once keeps one partial gradient alive, and makes one tensor cross each stage.
  const auto [entry, first] = tape_.gradients.try_emplace(tensor, gradient);
  if (!first) entry->second = entry->second + gradient;
}

void Site::give_broadcast(int input, const Value& gradient) { give(input, sum_to(gradient, y_dims(), x_dims(input))); }

void Site::give_spread(int input, const Value& gradient, const Dims& dims) {
  // Adding it to an earlier gradient broadcasts it.
  give(input, tape_.gradients.contains(node_.input(input)) ? gradient : expand(gradient, dims, x_dims(input)));
}

void Site::report(const std::string& initializer, const Value& part) {
  // A part comes from a node of this site, so that it arises in a stage that holds the initialiser.
  tape_.parts[initializer].push_back(editor_.is_new(part) ? part : unary("Identity", part));
}

bool Site::owns(int input) const {
  const Model& model = editor_.model();
  const Tensor& tensor = model.tensor(model.inputs(index_)[static_cast<std::size_t>(input)]);
  return tensor.consumers.size() == 1 && !tape_.requested.contains(node_.input(input));
}

void Site::refuse(std::string_view variant) const {
  throw failure<NoGradientRule>("no_gradient_rule_for_form",
                                {node_.op_type(), variant, describe(node_), editor_.model().name()});
}

/// A tensor converted from an 8-bit float or from a weight is converted again, not stashed.
bool Site::is_cheap_to_redo(const std::string& name) const {
  std::string current = name;
  for (int length = 0; length < kLongestConversion; ++length) {
    // Fake quantisation in a framework stashes its result.
    if (tape_.assumed.contains(current) && !tape_.varying.contains(current)) return false;
    const onnx::NodeProto* node = editor_.producer(current);
    if (node == nullptr || (is_float8(editor_.value(current).element) && !quantizes_weight(editor_, *node))) {
      const auto id = editor_.model().find(current);
      const bool is_input = id && editor_.model().tensor(*id).source == Tensor::Source::input;
      return length > 0 && (!is_input || is_float8(editor_.value(current).element));
    }
    const int input = converted_input(editor_, *node);
    if (input < 0) return false;
    current = node->input(input);
  }
  return false;
}

Value Site::recall(const std::string& name) {
  if (const auto found = recalled_.find(name); found != recalled_.end()) return found->second;
  // A view is made again from its storage: stashing the view itself would copy it.
  std::string storage = name;
  while (editor_.producer(storage) != nullptr && is_view(*editor_.producer(storage))) {
    storage = editor_.producer(storage)->input(0);
  }
  if (storage != name) return recalled_[name] = reshape(recall(storage), editor_.dims(storage), editor_.dims(name));
  if (name.empty() || !is_cheap_to_redo(name)) return editor_.value(name);
  const onnx::NodeProto& node = *editor_.producer(name);
  const int converted = converted_input(editor_, node);
  std::vector<Value> operands;
  operands.reserve(static_cast<std::size_t>(node.input_size()));
  for (int input = 0; input < node.input_size(); ++input) {
    operands.push_back(input == converted ? recall(node.input(input)) : editor_.value(node.input(input)));
  }
  return recalled_[name] = editor_.repeat(node, operands, editor_.value(name).element);
}

}  // namespace pipefit::graph::autodiff
