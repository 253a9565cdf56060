#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace pipefit::xla {

/// The files that hold one module, or the file of all the modules of a trace.
struct DumpFiles {
  std::string label;                         ///< As in `module_0005.jit_step`.
  std::vector<std::filesystem::path> paths;  ///< The best first.
};

/// For each module of an `--xla_dump_to` folder, its optimised forms, those with a buffer assignment first; or if it
/// has none, the module as it came in. For a profiler's log folder, its traces. Sorted by label.
[[nodiscard]] std::vector<DumpFiles> dump_files(const std::filesystem::path& folder);

/// The `-buffer-assignment.txt` beside a module's text, or the reverse.
[[nodiscard]] std::optional<std::filesystem::path> assignment_beside(const std::filesystem::path& module);
[[nodiscard]] std::optional<std::filesystem::path> module_beside(const std::filesystem::path& assignment);

/// The `-buffer-assignment-values.txt` beside a `-buffer-assignment.txt`.
[[nodiscard]] std::optional<std::filesystem::path> values_beside(const std::filesystem::path& assignment);

}  // namespace pipefit::xla
