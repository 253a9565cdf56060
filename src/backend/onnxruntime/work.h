#pragma once

#include "backend/onnxruntime/sized_node.h"
#include "pipefit/profile/profile.h"

namespace pipefit {

/// FLOPs (a multiply-add is two) and bytes read and written by one node, its subgraphs included.
Work node_work(const SizedNode& node);

}  // namespace pipefit
