#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "graph/autodiff/editor.h"

namespace pipefit::graph::autodiff {

/// What the backward pass knows as it walks from the loss to the inputs.
struct Tape {
  /// The tensors that depend on something whose gradient is wanted.
  NameSet varying;
  /// The tensors that get a gradient even through an operator that passes none. See PlannedGraph.
  NameSet assumed;
  /// The tensors whose gradients the caller named.
  NameSet requested;
  /// For each activation, the sum of the gradients from the consumers that were visited.
  std::unordered_map<std::string, Value> gradients;
  /// For each weight, one gradient for each use. For FP8 state, amaxes.
  std::unordered_map<std::string, std::vector<Value>> parts;
  /// For each weight, the graph inputs that its parts add to.
  std::unordered_map<std::string, std::vector<std::string>> sums;
};

/// One forward node, as its gradient rule sees it.
class Site {
 public:
  Site(Editor& editor, Tape& tape, int index);

  [[nodiscard]] Editor& editor() const { return editor_; }
  [[nodiscard]] const onnx::NodeProto& node() const { return node_; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int inputs() const { return node_.input_size(); }
  [[nodiscard]] bool has_input(int input) const;
  /// Whether anything needs the gradient of this input.
  [[nodiscard]] bool wants(int input) const;

  [[nodiscard]] bool is_constant(const std::string& tensor) const { return !tape_.varying.contains(tensor); }

  /// A forward input. Reading it makes the forward pass stash it.
  Value x(int input = 0) { return recall(node_.input(input)); }
  Value y(int output = 0) { return recall(node_.output(output)); }
  Value recall(const std::string& name);
  /// An optional output, which is added to the forward node if the model omits it.
  Value optional_y(int output, ElementType element);
  /// The gradient of an output; zeros if the loss does not depend on it.
  Value dy(int output = 0);
  [[nodiscard]] bool has_dy(int output) const;

  [[nodiscard]] const Dims& x_dims(int input = 0) const { return editor_.dims(node_.input(input)); }
  [[nodiscard]] const Dims& y_dims(int output = 0) const { return editor_.dims(node_.output(output)); }
  /// The node's `axis` attribute, resolved against its first input.
  [[nodiscard]] std::size_t axis(std::int64_t fallback) const;
  /// An input that must be a constant, such as axes.
  [[nodiscard]] Dims constant_input(int input) const;

  /// Adds to the gradient of an input.
  void give(int input, const Value& gradient) { give(node_.input(input), gradient); }
  void give(const std::string& tensor, const Value& gradient);
  /// As `give`, for a gradient that still has the shape of the output.
  void give_broadcast(int input, const Value& gradient);
  /// As `give`, for a gradient of shape `dims` that broadcasts to the input.
  void give_spread(int input, const Value& gradient, const Dims& dims);
  /// If the input is a weight with a gradient sum, a new graph input for that sum. Report it with the gradient added.
  std::optional<Value> sum_of(int input) { return sum_of(node_.input(input)); }
  /// Hands a result of this node's backward pass to the update of an initialiser.
  void report(const std::string& initializer, const Value& part);
  /// Whether only this node reads the input, and nobody asked for its gradient.
  [[nodiscard]] bool owns(int input) const;

  /// Reports a variant of the operator that has no rule, such as "with reduction max".
  [[noreturn]] void refuse(std::string_view variant) const;

 private:
  std::optional<Value> sum_of(const std::string& tensor);
  [[nodiscard]] bool is_initializer(const std::string& tensor) const;
  [[nodiscard]] bool is_cheap_to_redo(const std::string& name) const;

  Editor& editor_;
  Tape& tape_;
  int index_;
  const onnx::NodeProto& node_;
  std::unordered_map<std::string, Value> recalled_;
};

/// The type in which a tensor's gradient is carried: its own, or float32 for an 8-bit float.
ElementType gradient_element(ElementType element);

}  // namespace pipefit::graph::autodiff
