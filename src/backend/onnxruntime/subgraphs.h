#pragma once

#include "backend/onnxruntime/sized_node.h"
#include "pipefit/core/bytes.h"

namespace pipefit {

/// The most that a node holds while it runs, beyond its inputs, outputs and weights: its kernel's
/// scratch, and the tensors inside its subgraphs at their peak.
Bytes transient_bytes(const SizedNode& node);

/// The bytes of a tensor. Where its size is unknown, at least one for each element it surely has.
Bytes least_bytes(const graph::TensorType& type);

}  // namespace pipefit
