#include "backend/onnxruntime/subgraphs.h"

#include <algorithm>
#include <vector>

#include "backend/onnxruntime/runtime_memory.h"
#include "profile/events.h"

namespace pipefit {
namespace {

/// The peak of the tensors that the subgraph's nodes make. An If's branch writes its results
/// straight into the node's outputs, so they do not count again.
Bytes subgraph_peak(const graph::SubgraphRun& run, bool owns_results) {
  const graph::Graph& body = *run.graph;
  const auto steps = static_cast<std::size_t>(body.node_count());
  std::vector<std::size_t> ends(body.tensors().size(), 0);  // The step after each tensor's last use.
  EventStream events;
  const auto hold = [&](Bytes bytes, std::size_t begin, std::size_t end) {
    events.hold({static_cast<std::uint32_t>(begin), static_cast<std::uint32_t>(end)}, bytes);
  };
  // Backwards, so that a view extends its storage's life before that is counted.
  for (std::size_t step = steps; step-- > 0;) {
    const SizedNode node{body, run.shapes, static_cast<int>(step)};
    hold(transient_bytes(node), step, step + 1);
    for (const graph::TensorId id : body.outputs(node.index)) {
      if (!id.valid()) continue;
      const graph::Tensor& tensor = body.tensor(id);
      const std::size_t last_use = tensor.consumers.empty() ? step : static_cast<std::size_t>(tensor.consumers.back());
      const std::size_t end = tensor.is_output ? steps : std::max(ends[id.index()], last_use + 1);
      if (makes_view(node)) {
        std::size_t& storage_end = ends[body.inputs(node.index)[0].index()];
        storage_end = std::max(storage_end, end);
      } else if (owns_results || !tensor.is_output) {
        hold(least_bytes(run.shapes[id]), step, end);
      }
    }
  }
  return events.peak().bytes;
}

}  // namespace

Bytes least_bytes(const graph::TensorType& type) {
  return graph::element_bits(type.element) > 0 ? type.bytes() : type.elements();
}

Bytes transient_bytes(const SizedNode& node) {
  Bytes peak = 0;
  for (const graph::SubgraphRun& run : node.shapes.runs(node.index)) {
    peak = std::max(peak, subgraph_peak(run, node.proto().op_type() != "If"));
  }
  return checked_add(peak, kernel_scratch(node));
}

}  // namespace pipefit
