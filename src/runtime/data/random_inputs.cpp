
#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <optional>
#include <unordered_set>

#include "core/failure.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"
#include "pipefit/graph/shapes.h"
#include "pipefit/graph/tensor_data.h"
#include "pipefit/runtime/inputs.h"
#include "runtime/data/random.h"

namespace pipefit {
namespace {

bool only_moves_values(const onnx::NodeProto& node) {
  constexpr std::array<std::string_view, 12> kMovers = {"Cast",    "Concat",   "Expand",    "Flatten",
                                                        "Reshape", "Slice",    "Split",     "Squeeze",
                                                        "Tile",    "Identity", "Transpose", "Unsqueeze"};
  return std::ranges::find(kMovers, node.op_type()) != kMovers.end();
}

/// The size of the smallest table that the input's values index, if they are seen to index one.
std::optional<std::int64_t> smallest_table(const graph::Model& model, const graph::Shapes& shapes,
                                           graph::TensorId input) {
  std::optional<std::int64_t> smallest;
  std::unordered_set<graph::TensorId> seen = {input};
  for (std::vector<graph::TensorId> pending = {input}; !pending.empty();) {
    const graph::TensorId indices = pending.back();
    pending.pop_back();
    for (const int consumer : model.tensor(indices).consumers) {
      const onnx::NodeProto& node = model.node(consumer);
      const std::span operands = model.inputs(consumer);
      const bool gathers = node.op_type() == "Gather" || node.op_type() == "GatherElements";
      if (gathers && operands.size() == 2 && operands[0].valid() && operands[1] == indices) {
        const graph::TensorType& table = shapes[operands[0]];
        std::int64_t axis = graph::get_int(node, "axis", 0);
        if (axis < 0) axis += table.rank();
        const std::int64_t size = axis >= 0 && axis < table.rank() ? std::max<std::int64_t>(table.dims[axis], 1) : 1;
        smallest = std::min(smallest.value_or(size), size);
      } else if (only_moves_values(node)) {
        for (const graph::TensorId result : model.outputs(consumer)) {
          if (result.valid() && seen.insert(result).second) pending.push_back(result);
        }
      }
    }
  }
  return smallest;
}

Interval plausible_input(const graph::Model& model, const graph::Shapes& shapes, graph::TensorId input) {
  const std::int32_t type = shapes[input].element;
  if (graph::is_floating(type)) return {-1, 1};
  if (const std::optional<std::int64_t> table = smallest_table(model, shapes, input)) {
    return {0, std::min(static_cast<double>(*table), std::ldexp(1, graph::element_bits(type) - 1))};
  }
  // A mask of ones hides nothing. Zero is a valid index into anything.
  return to_lower(model.tensor(input).name).find("mask") != std::string::npos ? Interval{1, 2} : Interval{0, 1};
}

void add_missing_inputs(NamedTensors& inputs, const graph::Model& model, const graph::Shapes& shapes,
                        std::uint64_t seed) {
  for (const graph::TensorId input : model.inputs()) {
    const std::string name(model.tensor(input).name);
    if (inputs.contains(name)) continue;
    if (!shapes[input].resolved()) {
      throw failure("input_shape_unknown", {name});
    }
    const Tensor& tensor = inputs[name] = Tensor(TensorLayout{shapes[input].element, shapes[input].dims});
    fill_random(tensor.bytes(), tensor.layout().type, plausible_input(model, shapes, input), seed, name);
  }
}

}  // namespace

void add_random_inputs(std::span<NamedTensors> batches, const graph::Model& model, const Dimensions& dimensions,
                       std::uint64_t seed) {
  std::map<Dimensions, graph::Shapes> shapes;
  for (NamedTensors& batch : batches) {
    if (batch.size() == model.inputs().size()) continue;
    Dimensions own = dimensions_of(model.graph(), batch);
    own.insert(dimensions.begin(), dimensions.end());
    if (!shapes.contains(own)) shapes.emplace(own, graph::infer_shapes(model, own));
    // An odd multiplier gives each micro-batch its own seed, far from those of other runs.
    seed = (seed * 6364136223846793005U) + 1;
    add_missing_inputs(batch, model, shapes.at(own), seed);
  }
}

}  // namespace pipefit
