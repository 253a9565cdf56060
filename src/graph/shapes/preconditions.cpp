#include "graph/shapes/preconditions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string_view>
#include <vector>

#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

constexpr std::int64_t kMaxRank = 1024;
constexpr std::int64_t kMaxFactor = std::int64_t{1} << 24;

struct AttributeRange {
  std::string_view name;
  std::int64_t low;
  std::int64_t high = std::numeric_limits<std::int64_t>::max();
};

/// Of a number, or of each in a list.
constexpr auto kAttributeRanges = std::to_array<AttributeRange>({
    {"K", 1},
    {"N", 1},
    {"axis", -kMaxRank, kMaxRank},
    {"batch_dims", 0, kMaxRank},
    {"bits", 1},
    {"block_size", 0},
    {"blocksize", 1, kMaxFactor},
    {"dilations", 0},
    {"groups", 1},
    {"hidden_size", 1},
    {"kernel_shape", 1},
    {"kv_num_heads", 1, kMaxFactor},
    {"num_groups", 1},
    {"num_heads", 0, kMaxFactor},  // RotaryEmbedding takes 0 for "not given".
    {"num_outputs", 1},
    {"output_height", 1},
    {"output_width", 1},
    {"pooled_shape", 1},
    {"q_num_heads", 1, kMaxFactor},
    {"qkv_hidden_sizes", 1},
    {"sampling_ratio", 0},
    {"size", 1},
    {"strides", 1},
});

struct AttributeWords {
  std::string_view name;
  std::string_view words;  ///< Each between spaces.
};

constexpr auto kAttributeWords = std::to_array<AttributeWords>({
    {"auto_pad", " NOTSET SAME_UPPER SAME_LOWER VALID "},
    {"direction", " forward reverse bidirectional LEFT RIGHT "},
});

void check_required(const onnx::OpSchema& schema, const NodeView& node) {
  const auto& formal = schema.inputs();
  const std::size_t count = std::max(node.inputs.size(), static_cast<std::size_t>(schema.min_input()));
  for (std::size_t i = 0; i < count && !formal.empty(); ++i) {
    const auto& parameter = formal[std::min(i, formal.size() - 1)];
    if (!node.has_input(i) && parameter.GetOption() != onnx::OpSchema::Optional) {
      throw ShapeMismatch(fmt::format("input {} is missing", parameter.GetName()));
    }
  }
  for (const auto& [name, attribute] : schema.attributes()) {
    if (attribute.required && find_attribute(*node.proto, name) == nullptr) {
      throw ShapeMismatch(fmt::format("attribute {} is missing", name));
    }
  }
}

/// ONNX's rules read only the kernel's size, and from `kernel_shape` if the node has that.
void check_convolution(std::string_view type, const NodeView& node) {
  constexpr std::array<std::string_view, 5> kTypes{"Conv", "ConvInteger", "ConvTranspose", "DeformConv", "QLinearConv"};
  if (std::ranges::find(kTypes, type) == kTypes.end()) return;
  const auto refuse = [&](std::string_view fault) {
    throw ShapeMismatch(fmt::format("it is a {} with {}", type, fault));
  };
  const std::int64_t groups = get_int(*node.proto, "group", 1);
  if (groups < 1) refuse("no groups");
  const TensorType& image = node.input(0);
  const TensorType& weights = node.input(type == "QLinearConv" ? 3 : 1);
  if (!image.resolved() || !weights.resolved()) return;
  if (weights.rank() < 3 || weights.rank() != image.rank()) refuse("a kernel of the wrong rank");
  const std::vector kernel(weights.dims.begin() + 2, weights.dims.end());
  if (std::ranges::count(kernel, 0) > 0) refuse("an empty kernel");
  if (const auto stated = get_ints(*node.proto, "kernel_shape"); !stated.empty() && stated != kernel)
    refuse("a kernel_shape that is not that of its weights");
  const std::int64_t channels = type == "ConvTranspose" ? weights.dims[0] : multiply_dims(weights.dims[1], groups);
  if (channels != image.dims[1]) refuse(fmt::format("weights for {} channels, not {}", channels, image.dims[1]));
  if (weights.dims[0] % groups != 0) refuse(fmt::format("{} filters in {} groups", weights.dims[0], groups));
}

/// These operators take their output's shape as an input, with one element for each axis.
void check_rank(std::string_view type, const NodeView& node) {
  constexpr std::array<std::string_view, 5> kShaped{"AffineGrid", "ConstantOfShape", "Expand", "Reshape", "Resize"};
  if (std::ranges::find(kShaped, type) == kShaped.end()) return;
  for (std::size_t i = type == "ConstantOfShape" ? 0 : 1; i < node.inputs.size(); ++i) {
    if (node.has_input(i) && node.input(i).rank() > 0 && node.dim(i, 0) > kMaxRank) {
      throw ShapeMismatch(fmt::format("a tensor cannot have {} axes", node.dim(i, 0)));
    }
  }
}

}  // namespace

void check_attributes(const onnx::NodeProto& node) {
  for (const onnx::AttributeProto& attribute : node.attribute()) {
    const auto refuse = [&](const auto& value) {
      throw ShapeMismatch(fmt::format("attribute {} cannot be {}", attribute.name(), value));
    };
    if (const auto range = std::ranges::find(kAttributeRanges, attribute.name(), &AttributeRange::name);
        range != kAttributeRanges.end()) {
      const auto is_outside = [&](std::int64_t value) { return value < range->low || value > range->high; };
      if (attribute.type() != onnx::AttributeProto::INTS && attribute.ints().empty() && is_outside(attribute.i()))
        refuse(attribute.i());
      if (std::ranges::any_of(attribute.ints(), is_outside))
        refuse(fmt::format("[{}]", fmt::join(attribute.ints(), ", ")));
    }
    const auto choice = std::ranges::find(kAttributeWords, attribute.name(), &AttributeWords::name);
    if (choice != kAttributeWords.end() && !attribute.s().empty() &&
        choice->words.find(' ' + attribute.s() + ' ') == std::string_view::npos) {
      refuse(fmt::format("'{}'", printable(attribute.s())));
    }
  }
}

void check_preconditions(const onnx::OpSchema& schema, const NodeView& node) {
  check_required(schema, node);
  check_convolution(schema.Name(), node);
  check_rank(schema.Name(), node);
}

}  // namespace pipefit::graph
