#include "runtime/train/half_precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "pipefit/graph/nodes.h"
#include "profile/live_ranges.h"
#include "runtime/train/routing.h"

namespace pipefit::training {
namespace {

/// They only move or convert elements, whatever their type, or their result's type is not their input's.
constexpr auto kAnyWidth = std::to_array<std::string_view>({"Cast", "Concat", "EyeLike", "Flatten", "Gather",
                                                            "Identity", "Reshape", "Shape", "Size", "Slice", "Split",
                                                            "Squeeze", "Transpose", "Unsqueeze", "If", "Loop", "Scan"});

bool is_half(graph::ElementType type) {
  return type == onnx::TensorProto::FLOAT16 || type == onnx::TensorProto::BFLOAT16;
}

bool takes_any_width(const onnx::NodeProto& node) {
  return std::ranges::count(kAnyWidth, node.op_type()) > 0 || node.op_type().find("Sequence") != std::string::npos;
}

onnx::NodeProto cast_node(const std::string& from, const std::string& to, graph::ElementType type) {
  return graph::make_node("Cast", {from}, {to}, {graph::int_attribute("to", type)});
}

}  // namespace

void compute_in_float32(onnx::GraphProto& graph, const graph::ShapedModel& whole) {
  const auto type_of = [&](std::string_view name) {
    if (name.ends_with(kCopySuffix)) name.remove_suffix(kCopySuffix.size());
    return whole.shapes().at(name).element;
  };
  const auto is_narrow = [&](const std::string& name) { return !name.empty() && is_half(type_of(name)); };
  google::protobuf::RepeatedPtrField<onnx::NodeProto> nodes;
  nodes.Swap(graph.mutable_node());
  for (onnx::NodeProto& node : nodes) {
    std::vector<onnx::NodeProto> roundings;
    if (!takes_any_width(node) && std::ranges::any_of(node.input(), is_narrow)) {
      const auto wide_name = [&](const std::string& name) {
        return fmt::format("{} (float32 {})", name, graph.node_size());
      };
      std::map<std::string, std::string> widened;
      for (std::string& name : *node.mutable_input()) {
        if (!is_narrow(name)) continue;
        const auto [wide, is_new] = widened.try_emplace(name, wide_name(name));
        if (is_new) *graph.add_node() = cast_node(name, wide->second, onnx::TensorProto::FLOAT);
        name = wide->second;
      }
      for (std::string& name : *node.mutable_output()) {
        if (!is_narrow(name)) continue;
        roundings.push_back(cast_node(wide_name(name), name, type_of(name)));
        name = roundings.back().input(0);
      }
    }
    *graph.add_node() = std::move(node);
    for (onnx::NodeProto& rounding : roundings) *graph.add_node() = std::move(rounding);
  }
}

void count_float32_copies(Profile& profile, const graph::ShapedModel& whole) {
  const graph::Model& model = whole.model();
  const auto narrow_bytes = [&](std::span<const graph::TensorId> ids) {
    Bytes bytes = 0;
    for (const graph::TensorId id : std::unordered_set(ids.begin(), ids.end())) {
      if (id.valid() && is_half(whole.shapes()[id].element)) bytes += whole.shapes()[id].bytes();
    }
    return bytes;
  };
  for (int node = 0; node < model.node_count(); ++node) {
    const Bytes in = narrow_bytes(model.inputs(node));
    if (in == 0 || takes_any_width(model.node(node))) continue;
    // The narrow results, which the profile counts, appear once the wide inputs are gone.
    const Bytes out = narrow_bytes(model.outputs(node));
    Operation& operation = profile.operations[OperationId(static_cast<std::size_t>(node))];
    operation.touched.push_back(profile.variables.add(
        {.name = operation.name + " (float32)", .role = Role::scratch, .bytes = std::max(2 * in, out) + out}));
  }
  set_live_ranges(profile);
}

}  // namespace pipefit::training
