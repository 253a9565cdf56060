#include "pipefit/core/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/command_files.h"
#include "core/failure.h"
#include "core/temporary.h"
#include "pipefit/core/error.h"

namespace pipefit {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  declare_input(path);
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  std::string problem;
  if (descriptor < 0 || ::fstat(descriptor, &status) != 0) {
    problem = last_system_error();
  } else if (!S_ISREG(status.st_mode)) {
    problem = S_ISDIR(status.st_mode) ? "it is a directory" : "it is not a regular file";
  } else if (status.st_size > 0) {
    const auto size = static_cast<std::size_t>(status.st_size);
    void* const address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (address == MAP_FAILED) {
      problem = last_system_error();
    } else {
      bytes_ = {static_cast<const char*>(address), size};
    }
  }
  if (descriptor >= 0) ::close(descriptor);
  if (!problem.empty()) throw failure("cannot_read", {path.string(), problem});
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

void MappedFile::release(std::string_view part) const {
  if (part.empty()) return;
  const auto offset = static_cast<std::size_t>(part.data() - bytes_.data());
  const std::size_t into_page = offset % static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  ::madvise(const_cast<char*>(part.data()) - into_page, part.size() + into_page, MADV_DONTNEED);
}

AtomicFile::AtomicFile(std::filesystem::path path) : path_(std::move(path)), destination_(path_) {
  std::error_code ignored;
  const auto existing = std::filesystem::status(path_, ignored);
  if (std::filesystem::exists(existing) && !std::filesystem::is_regular_file(existing)) {
    file_ = std::fopen(path_.c_str(), "wbe");
    if (file_ == nullptr) fail();
    return;
  }
  refuse_if_input(path_);
  // Through a symbolic link, replace the file that it names and keep the link.
  if (auto real = std::filesystem::canonical(path_, ignored); !real.empty()) destination_ = std::move(real);
  temporary_ = make_temporary([this] {
    for (int attempt = 0;; ++attempt) {
      auto name = destination_.parent_path() / fmt::format(".pipefit-{}-{}.tmp", ::getpid(), attempt);
      file_ = std::fopen(name.c_str(), "wbxe");
      if (file_ != nullptr) return name;
      if (errno != EEXIST) fail();
    }
  });
  if (std::filesystem::exists(existing)) std::filesystem::permissions(temporary_, existing.permissions(), ignored);
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) static_cast<void>(std::fclose(file_));
  if (!temporary_.empty()) remove_temporary(temporary_);
}

void AtomicFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) fail();
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0) fail();
  if (!temporary_.empty() && ::fsync(::fileno(file_)) != 0 && errno != EINVAL) fail();
  if (std::fclose(std::exchange(file_, nullptr)) != 0) fail();
  if (temporary_.empty()) return;
  if (std::rename(temporary_.c_str(), destination_.c_str()) != 0) fail();
  forget_temporary(std::exchange(temporary_, {}));
}

void AtomicFile::fail() const {
  const bool is_too_large = errno == EFBIG;
  const std::string problem = last_system_error();
  throw Error(fmt::format("cannot write {}: {}", path_.string(), problem),
              is_too_large ? "raise the limit on a file's size (ulimit -f), or use another file system"
                           : "check that its folder exists, is writable and has free space");
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace pipefit
