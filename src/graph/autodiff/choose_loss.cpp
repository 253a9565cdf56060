// Finds the loss that a model carries, or adds the one that the caller names.

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "core/failure.h"
#include "graph/autodiff/algebra.h"
#include "graph/autodiff/passes.h"
#include "pipefit/core/text.h"

namespace pipefit::graph::autodiff {
namespace {

Dims without_axis(Dims dims, std::size_t axis) {
  dims.erase(dims.begin() + static_cast<std::ptrdiff_t>(axis));
  return dims;
}

Dims without_ones(Dims dims) {
  std::erase(dims, 1);
  return dims;
}

/// An output and its target, ready to be compared.
struct Comparison {
  Value output;
  Dims dims;
  Value target;
  TensorType target_type;
  LossKind kind = LossKind::mse;
  std::string subject;  ///< Names the output in messages.

  [[noreturn]] void refuse(std::string_view needed) const {
    throw failure("target_shape", {to_string(target_type), name_of(kind), subject, needed});
  }
};

std::string regression_loss(Editor& editor, const Comparison& pair) {
  if (without_ones(pair.target_type.dims) != without_ones(pair.dims)) pair.refuse("the same shape");
  const Value target = reshape(cast(pair.target, pair.output.element), pair.target_type.dims, pair.dims);
  const auto add = pair.kind == LossKind::mse ? mse_loss : l1_loss;
  return add(editor.proto(), pair.output.name, target.name, Reduction::mean);
}

/// Against a probability for each class, on the last axis.
std::string soft_label_loss(Editor& editor, const Comparison& pair) {
  const Value logarithms = pair.kind == LossKind::nll ? pair.output : unary("LogSoftmax", pair.output);
  const Value each = -reduce("ReduceSum", logarithms * cast(pair.target, logarithms.element), {-1});
  return identity_loss(editor.proto(), each.name, Reduction::mean);
}

std::string hard_label_loss(Editor& editor, const Comparison& pair) {
  const Dims& given = pair.target_type.dims;
  const std::size_t rank = pair.dims.size();
  const auto fits = [&](std::size_t axis) {
    return axis < rank && without_ones(without_axis(pair.dims, axis)) == without_ones(given);
  };
  if (is_floating(pair.target_type.element) || (!fits(rank - 1) && !fits(1))) {
    pair.refuse(
        "integer labels with that shape less its class axis (the last, or axis 1), or probabilities with all of it");
  }
  Value scores = pair.output;
  Dims label_dims = fits(rank - 1) ? Dims{element_count(given)} : without_axis(pair.dims, 1);
  if (fits(rank - 1)) scores = reshape(scores, pair.dims, {label_dims.front(), pair.dims.back()});
  const Value labels = reshape(cast(pair.target, onnx::TensorProto::INT64), given, label_dims);
  const auto add = pair.kind == LossKind::nll ? nll_loss : cross_entropy_loss;
  return add(editor.proto(), scores.name, labels.name, Reduction::mean);
}

/// The nodes that mark a loss and feed no other such node.
std::vector<int> final_markers(const Model& model) {
  std::vector<bool> feeds_marker(static_cast<std::size_t>(model.node_count()), false);
  std::vector<int> markers;
  for (int node = model.node_count() - 1; node >= 0; --node) {
    const bool feeds = feeds_marker[static_cast<std::size_t>(node)];
    if (!feeds && !marks_loss(model.node(node))) continue;
    if (!feeds) markers.insert(markers.begin(), node);
    for (const auto inputs : {model.inputs(node), model.implicit_inputs(node)}) {
      for (const TensorId id : inputs) {
        if (id.valid() && model.tensor(id).producer >= 0)
          feeds_marker[static_cast<std::size_t>(model.tensor(id).producer)] = true;
      }
    }
  }
  return markers;
}

[[noreturn]] void refuse_several(std::string_view what, const Model& model, std::span<const std::string> names) {
  throw Error(fmt::format("{} in {}: {}", what, model.name(), list_some(names)),
              "a graph must have one final loss: wrap the final loss in identity_loss (an IdentityLoss node)");
}

}  // namespace

bool marks_loss(const onnx::NodeProto& node) {
  const std::string& type = node.op_type();
  return type == kIdentityLoss ||
         (is_standard(node) && (type == "SoftmaxCrossEntropyLoss" || type == "NegativeLogLikelihoodLoss"));
}

ShapedModel attach_loss(const ShapedModel& source, const std::optional<TensorType>& target, Loss& loss) {
  Editor editor(source, false);
  for (const onnx::NodeProto& node : source.model().graph().node()) editor.keep(node);
  const onnx::NodeProto origin = make_node("Loss", {}, {"loss"}, {}, "loss");
  editor.begin_replacement(origin);

  const TensorType& type = source.shapes().at(loss.output);
  const bool classifies = loss.kind == LossKind::nll || loss.kind == LossKind::cross_entropy;
  Comparison pair{editor.value(loss.output),
                  editor.dims(loss.output),
                  {},
                  type,
                  loss.kind,
                  fmt::format("{} ({})", loss.output, to_string(type))};
  if (!is_floating(type.element) || (classifies && pair.dims.empty())) {
    throw failure("loss_cannot_be_taken", {source.model().name(), name_of(loss.kind), pair.subject});
  }
  if (classifies)
    pair.target_type = TensorType::of(onnx::TensorProto::INT64, without_axis(pair.dims, pair.dims.size() - 1));
  if (target) pair.target_type = *target;
  loss.target = editor.fresh_name("target");
  *editor.graph().add_input() = make_value_info(loss.target, pair.target_type.element, pair.target_type.dims);
  pair.target = {&editor, loss.target, pair.target_type.element};
  if (element_bits(type.element) < 32) pair.output = cast(pair.output, onnx::TensorProto::FLOAT);

  if (!classifies) {
    loss.tensor = regression_loss(editor, pair);
  } else if (is_floating(pair.target_type.element) && pair.target_type.dims == pair.dims) {
    loss.tensor = soft_label_loss(editor, pair);
  } else {
    loss.tensor = hard_label_loss(editor, pair);
  }
  return {std::move(editor.proto()), source.model()};
}

ShapedModel add_to_loss(const ShapedModel& source, std::span<const AddedLoss> terms, Loss& loss) {
  Editor editor(source, false);
  for (const onnx::NodeProto& node : source.model().graph().node()) editor.keep(node);
  const onnx::NodeProto origin = make_node("Loss", {}, {"total_loss"}, {}, "total_loss");
  editor.begin_replacement(origin);
  Value total = editor.value(loss.tensor);
  if (!editor.dims(loss.tensor).empty()) total = reduce("ReduceSum", total, {}, false);
  for (const auto& [tensor, weight] : terms) {
    if (!source.model().find(tensor) || !is_floating(editor.value(tensor).element)) {
      throw failure("added_loss_not_found", {source.model().name(), tensor});
    }
    const Value term = cast(editor.value(tensor), total.element);
    total = total + (editor.dims(tensor).empty() ? term : reduce("ReduceMean", term, {}, false)) * weight;
  }
  loss.tensor = total.name;
  return {std::move(editor.proto()), source.model()};
}

std::string find_loss(const ShapedModel& source) {
  const Model& model = source.model();
  const std::string marked = final_loss_marker(model);
  // A loss may feed further arithmetic. Unless the marked value is an output itself, the output that it leads to
  // counts.
  const NameSet later = varying_tensors(source, {marked});
  std::vector<std::string> ends;
  for (const onnx::ValueInfoProto& output : model.graph().output()) {
    if (output.name() == marked) return output.name();
    if (later.contains(output.name())) ends.push_back(output.name());
  }
  if (ends.size() > 1) refuse_several("Several outputs are computed from the loss", model, ends);
  return ends.empty() ? marked : ends.front();
}

}  // namespace pipefit::graph::autodiff

namespace pipefit::graph {

std::string loss_output(const Model& model, const std::string& chosen) {
  if (model.outputs().empty()) throw Error(model.name() + " has no output to train on");
  if (chosen.empty()) return model.graph().output(0).name();
  if (!model.find(chosen)) {
    throw failure("loss_output_not_found", {model.name(), chosen});
  }
  return chosen;
}

LossKind default_loss(const Model& model, const std::string& output) {
  if (std::ranges::any_of(model.graph().node(), autodiff::marks_loss)) return LossKind::graph;
  return to_lower(loss_output(model, output)).find("logit") != std::string::npos ? LossKind::cross_entropy
                                                                                 : LossKind::mse;
}

std::string final_loss_marker(const Model& model) {
  std::vector<std::string> marked;
  for (const int node : autodiff::final_markers(model)) marked.push_back(model.node(node).output(0));
  if (marked.empty()) {
    throw failure("no_loss", {model.name()});
  }
  if (marked.size() > 1) autodiff::refuse_several("Multiple independent losses found", model, marked);
  return marked.front();
}

}  // namespace pipefit::graph
