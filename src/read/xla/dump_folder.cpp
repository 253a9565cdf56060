#include "read/xla/dump_folder.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string_view>
#include <system_error>
#include <utility>

namespace pipefit::xla {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAssignmentSuffix = "-buffer-assignment.txt";
/// The profiler writes to plugins/profile/<run>/ under the folder that it is given.
constexpr int kTraceDepth = 3;

std::optional<fs::path> if_present(fs::path path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) ? std::optional(std::move(path)) : std::nullopt;
}

/// Which file of a module to read: a later one is better. The text comes before the proto, which may have been dumped
/// without its assignment.
enum class Form : std::uint8_t { kNone, kAssignment, kUnoptimized, kRenamedProto, kText, kProto, kAssignedText };

Form form_of(const fs::path& path) {
  const std::string name = path.filename().string();
  const bool is_proto = name.ends_with(".hlo.pb") || name.ends_with(".hlo_proto.pb");
  if (name.ends_with("after_optimizations.txt")) return assignment_beside(path) ? Form::kAssignedText : Form::kText;
  if (is_proto && name.find("after_optimizations") != std::string::npos) return Form::kProto;
  if (name.ends_with("after_optimizations-buffer-assignment.txt")) return Form::kAssignment;
  if (name.find("before_optimizations.") != std::string::npos) {
    return is_proto || name.ends_with(".txt") ? Form::kUnoptimized : Form::kNone;
  }
  return is_proto && !name.starts_with("module_") ? Form::kRenamedProto : Form::kNone;
}

/// `module_0005.jit_step.sm_8.0_gpu_after_optimizations.txt` is of `module_0005.jit_step`.
std::string label_of(const std::string& name) {
  const std::size_t number = name.find("module_");
  if (number == std::string::npos) return name.substr(0, name.rfind(".hlo"));
  const std::size_t dot = name.find('.', number);
  return name.substr(0, dot == std::string::npos ? dot : name.find('.', dot + 1));
}

void add_traces(const fs::path& folder, int depth, std::vector<DumpFiles>& traces) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (name.ends_with(".xplane.pb")) {
      traces.push_back({.label = entry.path().string(), .paths = {entry.path()}});
    } else if (depth < kTraceDepth && (name == "plugins" || name == "profile" || folder.filename() == "profile")) {
      add_traces(entry.path(), depth + 1, traces);
    }
  }
}

}  // namespace

std::vector<DumpFiles> dump_files(const fs::path& folder) {
  std::map<std::string, std::set<std::pair<Form, fs::path>, std::greater<>>> modules;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const Form form = form_of(entry.path());
    if (form != Form::kNone) modules[label_of(entry.path().filename().string())].emplace(form, entry.path());
  }
  std::vector<DumpFiles> files;
  for (const auto& [label, forms] : modules) {
    // The module before optimisation is another program, so it never stands in for a damaged optimised one.
    const Form least = std::min(forms.begin()->first, Form::kText);
    files.push_back({.label = label});
    for (const auto& [form, path] : forms) {
      if (form >= least) files.back().paths.push_back(path);
    }
  }
  if (files.empty()) {
    add_traces(folder, 0, files);
    std::ranges::sort(files, {}, &DumpFiles::label);
  }
  return files;
}

std::optional<fs::path> assignment_beside(const fs::path& module) {
  return if_present(fs::path(module).replace_extension() += kAssignmentSuffix);
}

std::optional<fs::path> module_beside(const fs::path& assignment) {
  const std::string name = assignment.string();
  if (!name.ends_with(kAssignmentSuffix)) return std::nullopt;
  const std::string stem = name.substr(0, name.size() - kAssignmentSuffix.size());
  const std::optional<fs::path> text = if_present(stem + ".txt");
  return text ? text : if_present(stem + ".hlo.pb");
}

std::optional<fs::path> values_beside(const fs::path& assignment) {
  return if_present(fs::path(assignment).replace_extension() += "-values.txt");
}

}  // namespace pipefit::xla
