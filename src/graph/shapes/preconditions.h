#pragma once

#include <onnx/defs/schema.h>

#include "graph/shapes/node_view.h"

namespace pipefit::graph {

/// Throws `ShapeMismatch` for a value that no operator of ONNX or ONNX Runtime allows, such as a stride of 0.
void check_attributes(const onnx::NodeProto& node);

/// Throws `ShapeMismatch` unless the node meets what ONNX's shape rules take for granted. Without it, some of them
/// divide by zero, read out of bounds or never end.
void check_preconditions(const onnx::OpSchema& schema, const NodeView& node);

}  // namespace pipefit::graph
