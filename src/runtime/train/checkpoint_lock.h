#pragma once

#include <filesystem>

namespace pipefit::training {

/// Keeps a second run from a checkpoint. Each save replaces the checkpoint, so the lock is on a file beside it. The
/// system releases the lock however the process ends. Where the file system has no locks, it does nothing.
class CheckpointLock {
 public:
  /// Throws `Error` if another run has it.
  explicit CheckpointLock(const std::filesystem::path& checkpoint);
  ~CheckpointLock();
  CheckpointLock(const CheckpointLock&) = delete;
  CheckpointLock& operator=(const CheckpointLock&) = delete;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

}  // namespace pipefit::training
