#pragma once

#include <filesystem>
#include <vector>

namespace pipefit::graph {

/// The files in the folder that write_split may replace or remove.
std::vector<std::filesystem::path> files_of_earlier_split(const std::filesystem::path& folder);

}  // namespace pipefit::graph
