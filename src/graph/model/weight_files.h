#pragma once

#include <filesystem>
#include <set>

#include "pipefit/graph/model.h"

namespace pipefit::graph {

/// The files in which the model's tensors say that their data is, whether or not those exist. It changes nothing.
std::set<std::filesystem::path> weight_files(onnx::ModelProto& proto, const std::filesystem::path& directory);

/// For a command that copies weights into its results. A model from a stranger may link to any of the user's files.
void warn_of_linked_weights(const Model& model);

}  // namespace pipefit::graph
