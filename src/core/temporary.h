#pragma once

#include <filesystem>
#include <functional>

namespace pipefit {

/// Calls `create`, which makes a file or a folder and returns its path, and notes that path as temporary. No signal's
/// clean-up comes between the two.
std::filesystem::path make_temporary(const std::function<std::filesystem::path()>& create);

/// Removes it, with its contents.
void remove_temporary(const std::filesystem::path& path);

/// For one that was renamed.
void forget_temporary(const std::filesystem::path& path);

/// For a process that is about to end without unwinding.
void remove_all_temporaries();

/// For a program, not a library. A signal that would end the process first removes what is temporary, and a write past
/// `ulimit -f` fails like any other. A signal that is ignored, as under nohup, stays ignored.
void clean_up_on_signals();

/// A private folder in TMPDIR, removed with its contents.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder() { remove_temporary(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace pipefit
