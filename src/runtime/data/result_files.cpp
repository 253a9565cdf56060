#include "runtime/data/result_files.h"

#include <set>

#include "core/command_files.h"
#include "pipefit/runtime/npy.h"

namespace pipefit {

ResultFiles declare_result_files(std::span<const std::string> tensors, const std::filesystem::path& folder) {
  std::set<std::string> taken(tensors.begin(), tensors.end());
  ResultFiles files;
  for (const std::string& name : tensors) {
    if (!files.contains(name)) declare_output(files[name] = folder / output_file_name(name, taken));
  }
  return files;
}

}  // namespace pipefit
