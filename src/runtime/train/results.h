#pragma once

#include <filesystem>

#include "pipefit/graph/model.h"

namespace pipefit {

/// The second file that save_model writes for this model, or an empty path if one file can hold it. It changes nothing.
std::filesystem::path weight_file_for(onnx::ModelProto& model, const std::filesystem::path& path);

}  // namespace pipefit
