#pragma once

#include <cstddef>
#include <span>

#include "pipefit/graph/model.h"
#include "pipefit/graph/shapes.h"

namespace pipefit {

/// A node of a model or of a subgraph, with the types of its tensors.
struct SizedNode {
  const graph::Graph& graph;
  const graph::Shapes& shapes;
  int index;

  [[nodiscard]] const onnx::NodeProto& proto() const { return graph.node(index); }

  /// An omitted tensor has no elements.
  [[nodiscard]] const graph::TensorType& input(std::size_t i) const { return type_at(graph.inputs(index), i); }
  [[nodiscard]] const graph::TensorType& output(std::size_t i) const { return type_at(graph.outputs(index), i); }

 private:
  [[nodiscard]] const graph::TensorType& type_at(std::span<const graph::TensorId> ids, std::size_t i) const {
    static const auto kOmitted = graph::TensorType::of(onnx::TensorProto::FLOAT, {0});
    return i < ids.size() && ids[i].valid() ? shapes[ids[i]] : kOmitted;
  }
};

}  // namespace pipefit
