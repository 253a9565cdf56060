#pragma once

#include <optional>

#include "backend/onnxruntime/sized_node.h"
#include "pipefit/core/bytes.h"
#include "pipefit/core/note.h"

namespace pipefit {

/// Whether the node's first output shares the storage of its first input.
bool makes_view(const SizedNode& node);

/// What ONNX Runtime's kernel allocates, beyond its outputs, only while the node runs. The tensors
/// of the node's subgraphs are counted elsewhere.
Bytes kernel_scratch(const SizedNode& node);

/// Names the graph's operators whose kernels are known to allocate more than kernel_scratch says, if there are any.
std::optional<Note> uncounted_scratch_note(const graph::Graph& graph);

}  // namespace pipefit
