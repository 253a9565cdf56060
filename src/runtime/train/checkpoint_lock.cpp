#include "runtime/train/checkpoint_lock.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/failure.h"
#include "core/temporary.h"
#include "pipefit/core/text.h"

namespace pipefit::training {
namespace {

std::filesystem::path lock_file_of(const std::filesystem::path& checkpoint) {
  std::error_code ignored;
  const std::filesystem::path real = std::filesystem::weakly_canonical(std::filesystem::absolute(checkpoint), ignored);
  return real.parent_path() / fmt::format(".pipefit-{}.lock", StableHash().add(real.filename().string()).hex());
}

/// The locked file's descriptor, or -1 if it cannot be made.
int open_locked(const std::filesystem::path& path, const std::filesystem::path& checkpoint) {
  while (true) {
    const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (descriptor < 0) return descriptor;
    if (::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      ::close(descriptor);
      throw failure("checkpoint_in_use", {checkpoint.string()});
    }
    // A run that ended just now has removed the file that this one opened.
    if (struct stat status{}; ::fstat(descriptor, &status) != 0 || status.st_nlink > 0) return descriptor;
    ::close(descriptor);
  }
}

}  // namespace

CheckpointLock::CheckpointLock(const std::filesystem::path& checkpoint) : path_(lock_file_of(checkpoint)) {
  make_temporary([&] {
    descriptor_ = open_locked(path_, checkpoint);
    return descriptor_ < 0 ? std::filesystem::path() : path_;
  });
}

CheckpointLock::~CheckpointLock() {
  if (descriptor_ < 0) return;
  remove_temporary(path_);
  ::close(descriptor_);
}

}  // namespace pipefit::training
