#include "backend/onnxruntime/runtime_memory.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"

// The rules below describe ONNX Runtime 1.24's CPU kernels on one thread. tests/runtime checks each of them against the
// allocator, to the byte.

namespace pipefit {
namespace {

using ScratchDims = std::vector<std::int64_t>;

/// The product of the sizes from axis `first` on.
std::int64_t elements_from(const graph::TensorType& type, std::size_t first) {
  return graph::element_count(std::span(type.dims).subspan(std::min(first, type.dims.size())));
}

ScratchDims broadcast_dims(ScratchDims left, ScratchDims right) {
  if (left.size() < right.size()) left.swap(right);
  const std::size_t lead = left.size() - right.size();
  for (std::size_t axis = 0; axis < right.size(); ++axis) {
    if (left[lead + axis] == 1) left[lead + axis] = right[axis];
  }
  return left;
}

/// Whether a float32 convolution is one matrix product on its input as it lies, with no patches to unfold.
bool is_direct_convolution(const SizedNode& node) {
  const auto all_are = [&](std::string_view attribute, std::int64_t wanted) {
    return std::ranges::all_of(graph::get_ints(node.proto(), attribute), [&](auto value) { return value == wanted; });
  };
  const ScratchDims& input = node.input(0).dims;
  const ScratchDims& filter = node.input(1).dims;
  const bool pointwise = elements_from(node.input(1), 2) == 1;
  const bool padded = graph::get_string(node.proto(), "auto_pad", "").starts_with("SAME");
  if (!all_are("strides", 1) || !all_are("pads", 0)) return false;
  if (pointwise) return true;
  // With one channel, so is a filter as wide as the image, or a column as tall as it.
  if (padded || input.size() > 4 || filter[1] != 1 || !all_are("dilations", 1)) return false;
  return filter.back() == input.back() || (filter.back() == 1 && filter[2] == input[2]);
}

/// The unfolded patches of one image and group, or a fixed panel of them.
Bytes convolution_scratch(const SizedNode& node) {
  constexpr std::int64_t kPanel = 128 * 128;
  const graph::TensorType& input = node.input(0);
  const graph::TensorType& filter = node.input(1);
  if (input.rank() < 3 || filter.rank() != input.rank() || node.output(0).elements() == 0) return 0;
  const std::int64_t groups = std::max<std::int64_t>(graph::get_int(node.proto(), "group", 1), 1);
  const std::int64_t positions = elements_from(node.output(0), 2);
  const std::int64_t filters = filter.dims[0] / groups;
  std::int64_t elements = checked_multiply(positions, elements_from(filter, 1));
  if (input.element == onnx::TensorProto::FLOAT && input.rank() <= 5) {
    if (is_direct_convolution(node)) return 0;
    if (filters <= positions) {
      elements = input.dims[0] > 1 || groups > 1 ? std::max({elements, filters * positions, kPanel}) : kPanel;
    }
  }
  return graph::tensor_bytes(input.element, ScratchDims{elements});
}

/// The patches of one image and group, before they are added into the output.
Bytes transposed_convolution_scratch(const SizedNode& node) {
  return graph::tensor_bytes(node.input(0).element,
                             ScratchDims{elements_from(node.input(1), 1), elements_from(node.input(0), 2)});
}

/// Each branch is selected into a tensor of its own, and the two are merged.
Bytes where_scratch(const SizedNode& node) {
  const auto selection = [&](std::size_t branch) {
    return graph::tensor_bytes(node.output(0).element, broadcast_dims(node.input(0).dims, node.input(branch).dims));
  };
  return checked_add(selection(1), selection(2));
}

/// Since opset 13, an axis other than the last is transposed to the end, and the result back.
Bytes softmax_scratch(const SizedNode& node) {
  const std::int64_t axis = graph::get_int(node.proto(), "axis", -1);
  if (axis == -1 || axis == node.input(0).rank() - 1) return 0;
  return checked_multiply(2, node.input(0).bytes());
}

/// More than two operands are folded in pairs, through partial results.
Bytes fold_scratch(const SizedNode& node) {
  const std::size_t operands = node.graph.inputs(node.index).size();
  ScratchDims dims = node.input(0).dims;
  Bytes partial = 0;
  Bytes most = 0;
  for (std::size_t operand = 1; operand + 1 < operands; ++operand) {
    dims = broadcast_dims(dims, node.input(operand).dims);
    const Bytes next = graph::tensor_bytes(node.output(0).element, dims);
    // The output exists only from the last step on.
    most = std::max({most, next, checked_add(partial, next) - node.output(0).bytes()});
    partial = next;
  }
  return most;
}

/// A scale for each element, and the padded squares of one image.
Bytes local_response_scratch(const SizedNode& node) {
  const graph::TensorType& input = node.input(0);
  if (input.rank() < 3) return 0;
  const std::int64_t channels =
      checked_add(input.dims[1], std::max<std::int64_t>(graph::get_int(node.proto(), "size", 1), 1) - 1);
  return checked_add(input.bytes(), graph::tensor_bytes(input.element, ScratchDims{channels, elements_from(input, 2)}));
}

/// An activation with no kernel runs as its definition, which multiplies the input by a gate of the same size.
Bytes gate_scratch(const SizedNode& node) { return node.output(0).bytes(); }

/// Its definition also holds alpha.
Bytes swish_scratch(const SizedNode& node) { return checked_add(gate_scratch(node), sizeof(float)); }

/// The scores of every head, and a copy of the mask if it has to be converted or made causal.
Bytes attention_scratch(const SizedNode& node) {
  const graph::TensorType& query = node.input(0);
  const graph::TensorType& mask = node.input(3);
  const graph::TensorType& past = node.input(4);
  if (query.rank() < 3 || node.input(1).rank() != query.rank()) return 0;
  const std::int64_t heads = query.rank() == 4 ? query.dims[1] : graph::get_int(node.proto(), "q_num_heads", 1);
  const std::int64_t queries = query.dims[query.rank() - 2];
  const std::int64_t keys = checked_add(node.input(1).dims[query.rank() - 2], past.rank() == 4 ? past.dims[2] : 0);
  const Bytes scores = graph::tensor_bytes(query.element, ScratchDims{query.dims[0], heads, queries, keys});
  if (graph::get_int(node.proto(), "is_causal", 0) == 0 && mask.element != onnx::TensorProto::BOOL) return scores;
  return checked_add(scores,
                     graph::tensor_bytes(query.element, mask.elements() > 0 ? mask.dims : ScratchDims{queries, keys}));
}

struct ScratchRule {
  std::string_view type;
  Bytes (*bytes)(const SizedNode&);
};

constexpr auto kScratchRules = std::to_array<ScratchRule>({
    {"Attention", attention_scratch},
    {"Conv", convolution_scratch},
    {"ConvTranspose", transposed_convolution_scratch},
    {"HardSwish", gate_scratch},
    {"Hardmax", softmax_scratch},
    {"LRN", local_response_scratch},
    {"LogSoftmax", softmax_scratch},
    {"Max", fold_scratch},
    {"Mean", fold_scratch},
    {"Min", fold_scratch},
    {"Mish", gate_scratch},
    {"Softmax", softmax_scratch},
    {"Sum", fold_scratch},
    {"Swish", swish_scratch},
    {"Where", where_scratch},
});

bool is_fully_sized(const SizedNode& node) {
  for (std::size_t input = 0; input < node.graph.inputs(node.index).size(); ++input) {
    if (!node.input(input).resolved()) return false;
  }
  return node.output(0).resolved();
}

}  // namespace

bool makes_view(const SizedNode& node) {
  constexpr std::array<std::string_view, 5> kViews{"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"};
  const auto inputs = node.graph.inputs(node.index);
  const auto outputs = node.graph.outputs(node.index);
  if (inputs.empty() || outputs.empty() || !inputs[0].valid() || !outputs[0].valid()) return false;
  // A result gets storage of its own, which the caller keeps.
  return graph::is_standard(node.proto()) && std::ranges::find(kViews, node.proto().op_type()) != kViews.end() &&
         !node.graph.tensor(outputs[0]).is_output;
}

Bytes kernel_scratch(const SizedNode& node) {
  const auto* const rule = std::ranges::find(kScratchRules, node.proto().op_type(), &ScratchRule::type);
  if (rule == kScratchRules.end() || !graph::is_standard(node.proto()) || !is_fully_sized(node)) return 0;
  return rule->bytes(node);
}

std::optional<Note> uncounted_scratch_note(const graph::Graph& graph) {
  constexpr auto kUncounted = std::to_array<std::string_view>(
      {"ConvInteger", "DFT", "Einsum", "GRU", "GroupNormalization", "LSTM", "MatMulNBits", "NegativeLogLikelihoodLoss",
       "QLinearConv", "RNN", "STFT", "SoftmaxCrossEntropyLoss"});
  std::set<std::string> types;
  for (const onnx::NodeProto& node : graph.graph().node()) {
    const bool is_fused_attention = !graph::is_standard(node) && node.op_type().ends_with("Attention");
    if (is_fused_attention || std::ranges::find(kUncounted, node.op_type()) != kUncounted.end())
      types.insert(node.op_type());
  }
  if (types.empty()) return std::nullopt;
  return Note{"scratch_not_counted", {list_some(std::vector(types.begin(), types.end()))}};
}

}  // namespace pipefit
