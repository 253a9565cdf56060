#include "backend/onnxruntime/work.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "backend/onnxruntime/runtime_memory.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"

namespace pipefit {
namespace {

double elements_of(const graph::TensorType& type) { return static_cast<double>(type.elements()); }

/// 1 if the axis is missing or its size unknown or 0, so that it is safe to divide by.
double extent(const graph::TensorType& type, int axis) {
  const int position = axis < 0 ? axis + type.rank() : axis;
  if (position < 0 || position >= type.rank()) return 1;
  return static_cast<double>(std::max<std::int64_t>(type.dims[static_cast<std::size_t>(position)], 1));
}

double matmul_depth(const SizedNode& node) {
  const bool transposed = graph::get_int(node.proto(), "transA", 0) != 0 && node.input(0).rank() > 1;
  return extent(node.input(0), transposed ? -2 : -1);
}

double matmul_flops(const SizedNode& node) { return 2 * elements_of(node.output(0)) * matmul_depth(node); }

/// Against a single matrix, the leading axes of the first operand are all rows.
ProductSize product_size(const SizedNode& node) {
  const graph::TensorType& result = node.output(0);
  const auto columns = static_cast<std::int64_t>(extent(result, -1));
  const auto rows =
      node.input(1).rank() > 2 ? static_cast<std::int64_t>(extent(result, -2)) : result.elements() / columns;
  return {result.elements() / columns / std::max<std::int64_t>(rows, 1), rows, columns,
          static_cast<std::int64_t>(matmul_depth(node)),
          static_cast<std::uint8_t>(graph::element_bits(node.input(1).element))};
}

template <std::size_t kWeight>
double conv_flops(const SizedNode& node) {
  return 2 * elements_of(node.output(0)) * elements_of(node.input(kWeight)) / extent(node.input(kWeight), 0);
}

double conv_transpose_flops(const SizedNode& node) {
  return 2 * elements_of(node.input(0)) * elements_of(node.input(1)) / extent(node.input(1), 0);
}

/// One multiply-add for each combination of the labels.
double einsum_flops(const SizedNode& node) {
  std::string equation = graph::get_string(node.proto(), "equation", "");
  std::erase(equation, ' ');
  const auto terms = split(std::string_view(equation).substr(0, equation.find("->")), ',');
  std::map<char, double> sizes;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const std::size_t ellipsis = terms[i].find('.');
    double rest = elements_of(node.input(i));
    for (std::size_t k = 0; k < terms[i].size(); ++k) {
      if (terms[i][k] == '.') continue;
      const double size =
          extent(node.input(i), static_cast<int>(k) - (k < ellipsis ? 0 : static_cast<int>(terms[i].size())));
      sizes[terms[i][k]] = std::max(sizes[terms[i][k]], size);
      rest /= size;
    }
    sizes['.'] = std::max(sizes['.'], rest);
  }
  double flops = terms.size() > 1 ? 2 : 1;
  for (const auto& [label, size] : sizes) flops *= size;
  return flops;
}

/// Scores and their product with the values, for a query against `keys` positions.
double attention_flops(const SizedNode& node) {
  const bool projects = node.proto().op_type().ends_with("Attention") && node.input(1).rank() == 2;
  double keys = extent(node.input(0), -2);
  if (node.output(1).rank() >= 4) {
    keys = extent(node.output(1), -2);
  } else if (!projects && node.input(1).rank() >= 3) {
    keys = extent(node.input(1), node.input(1).rank() == 4 ? 2 : 1);
  }
  const double projection = projects ? 2 * elements_of(node.input(0)) * extent(node.input(1), 1) : 0;
  return projection + (4 * elements_of(node.output(0)) * keys);
}

double recurrent_flops(const SizedNode& node) {
  const double rows = elements_of(node.input(0)) / extent(node.input(0), -1);
  return 2 * rows * (elements_of(node.input(1)) + elements_of(node.input(2)));
}

/// Each token passes through k experts' matrices, which may be packed several weights to a byte.
template <std::size_t kStride>
double expert_flops(const SizedNode& node) {
  const double tokens = elements_of(node.input(0)) / extent(node.input(0), -1);
  const auto bits =
      static_cast<double>(std::max<std::int64_t>(graph::get_int(node.proto(), "expert_weight_bits", 4), 1));
  const double weights =
      elements_of(node.input(2)) + elements_of(node.input(2 + kStride)) + elements_of(node.input(2 + (2 * kStride)));
  const double per_expert = weights / extent(node.input(2), 0) * (node.proto().op_type() == "QMoE" ? 8 / bits : 1);
  return 2 * tokens * static_cast<double>(graph::get_int(node.proto(), "k", 1)) * per_expert;
}

double pool_flops(const SizedNode& node) {
  double flops = elements_of(node.output(0));
  for (const std::int64_t size : graph::get_ints(node.proto(), "kernel_shape")) flops *= static_cast<double>(size);
  return flops;
}

template <int kPerElement>
double elementwise_flops(const SizedNode& node) {
  return kPerElement * std::max(elements_of(node.input(0)), elements_of(node.output(0)));
}

/// How much of its inputs an operator reads.
enum class Reads : std::uint8_t { all, selection, nothing };

struct WorkRule {
  double (*flops)(const SizedNode&) = elementwise_flops<1>;
  Reads reads = Reads::all;
};

WorkRule work_rule(std::string_view type) {
  static const auto kRules = [] {
    std::unordered_map<std::string_view, WorkRule> rules;
    const auto add = [&](WorkRule rule, std::initializer_list<std::string_view> types) {
      for (const std::string_view name : types) rules.emplace(name, rule);
    };
    add({matmul_flops},
        {"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "FusedMatMul", "TransposeMatMul", "FusedGemm", "QGemm",
         "MatMulNBits", "MatMulBnb4", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "GemmFastGelu"});
    add({conv_flops<1>}, {"Conv", "ConvInteger", "FusedConv", "DeformConv"});
    add({conv_flops<3>}, {"QLinearConv"});
    add({conv_transpose_flops}, {"ConvTranspose"});
    add({einsum_flops}, {"Einsum"});
    add({attention_flops}, {"Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention", "SparseAttention",
                            "DecoderMaskedSelfAttention"});
    add({recurrent_flops}, {"RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"});
    add({expert_flops<2>}, {"MoE"});
    add({expert_flops<3>}, {"QMoE"});
    add({pool_flops}, {"MaxPool", "AveragePool", "LpPool"});
    add({elementwise_flops<5>}, {"Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization",
                                 "GroupNormalization", "InstanceNormalization", "SimplifiedLayerNormalization",
                                 "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"});
    add({elementwise_flops<0>}, {"Cast", "Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Split",
                                 "Squeeze", "Tile", "Transpose", "Unsqueeze", "ConstantOfShape"});
    add({elementwise_flops<0>, Reads::selection}, {"Gather", "GatherElements", "GatherND", "GatherBlockQuantized",
                                                   "Slice", "SequenceAt", "EmbedLayerNormalization"});
    add({elementwise_flops<0>, Reads::nothing}, {"Shape", "Size", "SequenceLength", "If", "Loop", "Scan"});
    return rules;
  }();
  const auto found = kRules.find(type);
  return found != kRules.end() ? found->second : WorkRule();
}

double bytes_of(const graph::Shapes& shapes, std::span<const graph::TensorId> tensors) {
  double bytes = 0;
  for (const graph::TensorId id : tensors) bytes += id.valid() ? static_cast<double>(shapes[id].bytes()) : 0;
  return bytes;
}

/// The iterations of a loop add up; of an If's branches, the dearer one counts.
Work subgraph_work(const SizedNode& node) {
  Work total;
  for (const graph::SubgraphRun& run : node.shapes.runs(node.index)) {
    Work once;
    for (int index = 0; index < run.graph->node_count(); ++index) {
      const Work work = node_work({*run.graph, run.shapes, index});
      once.flops += work.flops;
      once.bytes_moved += work.bytes_moved;
    }
    const auto combine = [&](double sum, double one) {
      return node.proto().op_type() == "If" ? std::max(sum, one) : sum + (one * static_cast<double>(run.repeats));
    };
    total.flops = combine(total.flops, once.flops);
    total.bytes_moved = combine(total.bytes_moved, once.bytes_moved);
  }
  return total;
}

}  // namespace

Work node_work(const SizedNode& node) {
  if (node.proto().op_type() == "Constant" || makes_view(node)) return {};
  const WorkRule rule = work_rule(node.proto().op_type());
  const double written = bytes_of(node.shapes, node.graph.outputs(node.index));
  double read = rule.reads == Reads::nothing ? 0 : bytes_of(node.shapes, node.graph.inputs(node.index));
  if (rule.reads == Reads::selection) read = std::min(read, written);
  Work work = subgraph_work(node);
  work.flops += std::max(rule.flops(node), 0.0);
  work.bytes_moved += read + written;
  if (node.proto().op_type() == "MatMul" || node.proto().op_type() == "Gemm") {
    work.kind = WorkKind::product;
    work.product = product_size(node);
  }
  return work;
}

}  // namespace pipefit
