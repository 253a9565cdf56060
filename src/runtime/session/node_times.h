#pragma once

#include <filesystem>
#include <vector>

namespace pipefit {

/// The median seconds of each node, from ONNX Runtime's profile of a graph whose nodes are named by position and
/// anchored. What ONNX Runtime added for a node (casts, the body of a function) counts towards it.
std::vector<double> read_node_times(const std::filesystem::path& profile, int nodes);

}  // namespace pipefit
