#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>

namespace pipefit {

using ResultFiles = std::map<std::string, std::filesystem::path>;

/// A .npy file of its own in the folder for each of the tensors, declared as an output of the command.
ResultFiles declare_result_files(std::span<const std::string> tensors, const std::filesystem::path& folder);

}  // namespace pipefit
