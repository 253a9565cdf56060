#include "core/command_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <system_error>

#include "core/failure.h"
#include "pipefit/core/file.h"

namespace pipefit {
namespace {

namespace fs = std::filesystem;

/// Paths are kept, not inodes: a new file may get the inode of an unpacked input that is gone.
struct DeclaredFiles {
  std::set<fs::path> inputs;
  std::set<fs::path> updated;
  std::map<fs::path, fs::path> outputs;  ///< From the path without links to the one given.
  std::map<fs::path, std::string> pipes;
};

/// Visits the files of the command, if there is one.
class CurrentCommand {
 public:
  static void set(std::optional<DeclaredFiles> files) {
    const std::scoped_lock lock(mutex_);
    files_ = std::move(files);
  }

  static void visit(const auto& visitor) {
    const std::scoped_lock lock(mutex_);
    if (files_) visitor(*files_);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::optional<DeclaredFiles> files_;
};

void refuse_if_same(const fs::path& input, const fs::path& output) {
  std::error_code ignored;
  if (!fs::is_regular_file(output, ignored) || !fs::equivalent(input, output, ignored)) return;
  throw failure("output_is_input", {output.string(), fs::weakly_canonical(input, ignored).string()});
}

std::string read_pipe(const fs::path& path, Bytes most_bytes) {
  if (is_standard_input(path) && ::isatty(STDIN_FILENO) != 0) throw failure("standard_input_is_terminal");
  const int descriptor = is_standard_input(path) ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  std::string bytes;
  std::array<char, 65536> buffer{};
  ssize_t size = descriptor < 0 ? -1 : 1;
  while (size > 0 && std::ssize(bytes) <= most_bytes) {
    size = ::read(descriptor, buffer.data(), buffer.size());
    if (size > 0) bytes.append(buffer.data(), static_cast<std::size_t>(size));
  }
  const int problem = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (size < 0) throw failure("cannot_read", {path.string(), std::generic_category().message(problem)});
  return bytes;
}

}  // namespace

CommandFiles::CommandFiles() { CurrentCommand::set(DeclaredFiles{}); }

CommandFiles::~CommandFiles() { CurrentCommand::set(std::nullopt); }

void declare_input(const fs::path& path) {
  CurrentCommand::visit([&](DeclaredFiles& files) {
    if (files.updated.contains(path) || !files.inputs.insert(path).second) return;
    for (const auto& [real, output] : files.outputs) refuse_if_same(path, output);
  });
}

void declare_output(const fs::path& path) {
  std::error_code ignored;
  if (path.empty() || fs::is_other(path, ignored)) return;
  refuse_if_input(path);
  CurrentCommand::visit([&](DeclaredFiles& files) {
    const fs::path real = fs::weakly_canonical(fs::absolute(path), ignored);
    if (!files.outputs.emplace(real.empty() ? path : real, path).second) {
      throw failure("two_results_in_one_file", {path.string()});
    }
  });
}

void refuse_if_input(const fs::path& path) {
  CurrentCommand::visit([&](const DeclaredFiles& files) {
    for (const fs::path& input : files.inputs) refuse_if_same(input, path);
  });
}

void allow_update(const fs::path& path) {
  CurrentCommand::visit([&](DeclaredFiles& files) { files.updated.insert(path); });
}

bool is_standard_input(const fs::path& path) { return path == "-" || path == "/dev/stdin"; }

std::string read_file_or_pipe(const fs::path& path, Bytes most_bytes) {
  if (std::error_code ignored; !is_standard_input(path) && !fs::is_fifo(path, ignored)) {
    return std::string(MappedFile(path).bytes().substr(0, static_cast<std::size_t>(most_bytes) + 1));
  }
  declare_input(path == "-" ? "/dev/stdin" : path);
  std::optional<std::string> bytes;
  CurrentCommand::visit([&](DeclaredFiles& files) {
    if (!files.pipes.contains(path)) files.pipes.emplace(path, read_pipe(path, most_bytes));
    bytes = files.pipes.at(path);
  });
  return bytes ? *std::move(bytes) : read_pipe(path, most_bytes);
}

}  // namespace pipefit
