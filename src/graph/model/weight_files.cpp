#include "graph/model/weight_files.h"

#include <algorithm>
#include <string>
#include <system_error>

#include "pipefit/core/log.h"
#include "pipefit/core/note.h"
#include "pipefit/graph/extract.h"

namespace pipefit::graph {
namespace {

/// The Hugging Face cache keeps each file as models--OWNER--NAME/blobs/HASH, and its snapshots link there.
bool is_hub_blob(const std::filesystem::path& file) {
  const std::filesystem::path folder = file.parent_path();
  return folder.filename() == "blobs" && folder.parent_path().filename().string().starts_with("models--");
}

}  // namespace

std::set<std::filesystem::path> weight_files(onnx::ModelProto& proto, const std::filesystem::path& directory) {
  std::set<std::string> locations;
  const auto add = [&](const onnx::TensorProto& tensor) {
    for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
      if (entry.key() == "location") locations.insert(entry.value());
    }
  };
  for_each_stored_tensor(*proto.mutable_graph(), add);
  for (onnx::FunctionProto& function : *proto.mutable_functions()) {
    for (onnx::NodeProto& node : *function.mutable_node()) for_each_stored_tensor(node, add);
  }
  std::set<std::filesystem::path> files;
  for (const std::string& location : locations) {
    files.insert(directory / std::filesystem::path(location).lexically_normal());
  }
  return files;
}

void warn_of_linked_weights(const Model& model) {
  std::error_code ignored;
  const std::filesystem::path folder = std::filesystem::canonical(model.directory() / ".", ignored);
  onnx::ModelProto proto = model.proto();
  for (const std::filesystem::path& file : weight_files(proto, model.directory())) {
    const std::filesystem::path target = std::filesystem::canonical(file, ignored);
    const bool is_inside =
        std::mismatch(folder.begin(), folder.end(), target.begin(), target.end()).first == folder.end();
    if (target.empty() || is_inside || is_hub_blob(target)) continue;
    if (std::filesystem::equivalent(file, model.file(), ignored)) continue;
    log_warning(in_words({"weights_are_linked", {file.string(), target.string()}}));
  }
}

}  // namespace pipefit::graph
