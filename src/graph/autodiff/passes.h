#pragma once

// The steps from a model to its training graph, in the order in which they run.

#include <onnx/onnx_pb.h>

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/autodiff/editor.h"
#include "pipefit/graph/training_graph.h"

namespace pipefit::graph::autodiff {

/// The model with fixed input shapes, at an opset that has every operator that the rules use.
ShapedModel fix_shapes(const Model& model, const Shapes& shapes);

/// Whether the node is an IdentityLoss or one of ONNX's two loss operators.
bool marks_loss(const onnx::NodeProto& node);

/// The model with a target input and a loss of `loss.kind` on `loss.output`. Fills in the names in `loss`.
ShapedModel attach_loss(const ShapedModel& source, const std::optional<TensorType>& target, Loss& loss);

/// The model with more terms in its loss. Updates `loss.tensor`.
ShapedModel add_to_loss(const ShapedModel& source, std::span<const AddedLoss> terms, Loss& loss);

/// The tensor that ends the model's own loss.
std::string find_loss(const ShapedModel& source);

/// Fills in how the loss behaves when the batch is divided.
void study_batch_effects(const ShapedModel& source, Loss& loss);

/// Whether a gradient flows from the node's results to this input.
bool passes_gradient(const onnx::NodeProto& node, int input);

/// `sources`, and the floating tensors that depend on them through operators that pass gradients.
NameSet varying_tensors(const ShapedModel& source, NameSet sources);

/// Whether the node computes with the input's values. It does not with a shape, a scale or a running average.
bool is_operand(const onnx::NodeProto& node, int input);

/// `tensors`, and those of any type that are computed from them, with a gradient or without.
NameSet computed_from(const Model& model, NameSet tensors);
/// `tensors`, and those from which they are computed.
NameSet operands_behind(const Model& model, NameSet tensors);

/// Terms of a loss that would reach these weights: the last floating tensors that are computed from them.
std::vector<AddedLoss> side_losses(const ShapedModel& source, NameSet weights);

/// The floating initialisers that are not scalars, in the model's order.
struct Weights {
  std::vector<std::string> free;
  std::vector<std::string> frozen;
};
Weights sort_weights(const Model& model, const std::string& freeze);

/// Makes `outputs` the graph's outputs, and drops the nodes and initialisers that they do not need.
/// Returns the former index of each node that is left.
std::vector<int> keep_only(onnx::ModelProto& model, std::span<const std::string> outputs);

struct LoweringGoal {
  std::vector<std::string> outputs;
  NameSet sources;  ///< The tensors whose gradients are wanted.
  bool fused = false;
};

/// Rewrites the forward graph into operators that have rules, with shape arithmetic folded into constants.
/// Appends the state that the forward pass updates to `state`; its parts become outputs too.
ShapedModel lower(ShapedModel source, const LoweringGoal& goal, std::vector<Parameter>& state);

/// Each appends the replacement of a node and returns true, or does nothing if the node is not of its kind.
bool lower_loss(Editor& editor, const onnx::NodeProto& node);
bool lower_layer(Editor& editor, const onnx::NodeProto& node, std::vector<Parameter>& state);
bool lower_contrib(Editor& editor, const onnx::NodeProto& node);
bool lower_branch(Editor& editor, const onnx::NodeProto& node);
/// The tensors of each sequence that the nodes so far have made.
using Sequences = std::unordered_map<std::string, std::vector<Value>>;
bool lower_sequence(Editor& editor, const onnx::NodeProto& node, Sequences& sequences);

}  // namespace pipefit::graph::autodiff
