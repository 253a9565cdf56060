#pragma once

#include <onnx/onnx_pb.h>

#include <string>
#include <string_view>

namespace pipefit {

/// The modules that enclose a node, as Operation::scope: from the metadata of PyTorch's dynamo
/// exporter, else from a path in the node's name or, if it has none, in its output's name.
std::string node_scope(const onnx::NodeProto& node);

/// The module of a weight: "model.layers.3.mlp.weight" gives "model/layers/3/mlp".
std::string weight_scope(std::string_view name);

/// "file.py:12" from the innermost frame of the exporter's stack trace; empty if there is none.
std::string node_source(const onnx::NodeProto& node);

}  // namespace pipefit
