#include "core/temporary.h"

#include <fmt/format.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>

#include "pipefit/core/error.h"

namespace pipefit {
namespace {

namespace fs = std::filesystem;

struct Temporaries {
  std::mutex mutex;
  std::set<fs::path> paths;
  std::atomic<int> signal = 0;
  sem_t signalled{};
};

/// Never destroyed, as a signal may come while the process exits.
Temporaries& temporaries() {
  static auto* const all = new Temporaries;
  return *all;
}

/// After a signal this never returns, so no thread reports the files that vanish, or exits before they have.
std::unique_lock<std::mutex> lock_temporaries() {
  while (temporaries().signal != 0) ::pause();
  return std::unique_lock(temporaries().mutex);
}

void remove_with_contents(const fs::path& path) {
  // Another thread may still be adding to a folder.
  constexpr int kAttempts = 100;
  std::error_code problem;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    fs::remove_all(path, problem);
    if (problem != std::errc::directory_not_empty) return;
  }
}

/// A signal handler may not walk a folder, so it wakes this thread.
void clean_up_when_signalled() {
  Temporaries& all = temporaries();
  while (all.signal == 0) ::sem_wait(&all.signalled);
  const std::scoped_lock lock(all.mutex);
  for (const fs::path& path : all.paths) remove_with_contents(path);
  static_cast<void>(std::signal(all.signal, SIG_DFL));
  static_cast<void>(std::raise(all.signal));
  std::_Exit(128 + all.signal);  // The first process of a container survives that.
}

fs::path make_scratch_folder() {
  const char* const chosen = std::getenv("TMPDIR");
  const std::string parent = chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
  std::string folder = parent + "/pipefit-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) {
    throw Error(fmt::format("cannot make a folder in {}: {}", parent, std::generic_category().message(errno)),
                "set TMPDIR to a folder that you can write to");
  }
  return folder;
}

}  // namespace

fs::path make_temporary(const std::function<fs::path()>& create) {
  const auto lock = lock_temporaries();
  return *temporaries().paths.insert(create()).first;
}

void remove_temporary(const fs::path& path) {
  const auto lock = lock_temporaries();
  if (temporaries().paths.erase(path) > 0) remove_with_contents(path);
}

void forget_temporary(const fs::path& path) {
  const auto lock = lock_temporaries();
  temporaries().paths.erase(path);
}

void remove_all_temporaries() {
  const auto lock = lock_temporaries();
  for (const fs::path& path : temporaries().paths) remove_with_contents(path);
  temporaries().paths.clear();
}

void clean_up_on_signals() {
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  ::sem_init(&temporaries().signalled, 0, 0);
  try {
    std::thread(clean_up_when_signalled).detach();
  } catch (const std::system_error&) {
    return;  // With no thread to spare, the command can still do its work.
  }
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    temporaries().signal = signal;
    ::sem_post(&temporaries().signalled);
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU}) {
    struct sigaction previous{};
    ::sigaction(signal, nullptr, &previous);
    if (previous.sa_handler == SIG_DFL) ::sigaction(signal, &action, nullptr);
  }
}

ScratchFolder::ScratchFolder() : path_(make_temporary(make_scratch_folder)) {}

}  // namespace pipefit
