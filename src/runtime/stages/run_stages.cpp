#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "core/failure.h"
#include "core/temporary.h"
#include "pipefit/core/text.h"
#include "pipefit/runtime/failure.h"
#include "pipefit/runtime/stages.h"
#include "runtime/stages/transport.h"

namespace pipefit {
namespace {

using Limits = std::vector<std::optional<Bytes>>;
using StageBody = std::function<void(StageContext&)>;

/// Notes Ctrl-C, SIGTERM and SIGHUP while it lives. A second signal ends the process at once.
class InterruptWatch {
 public:
  InterruptWatch() {
    const std::scoped_lock lock(mutex_);
    if (watchers_++ > 0) return;
    signal_ = 0;
    struct sigaction action{};
    action.sa_handler = note;
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    for (const int signal : kSignals) {
      ::sigaction(signal, nullptr, &previous_.at(signal));
      const bool under_nohup = signal == SIGHUP && previous_.at(signal).sa_handler == SIG_IGN;
      if (!under_nohup) ::sigaction(signal, &action, nullptr);
    }
  }
  ~InterruptWatch() {
    const std::scoped_lock lock(mutex_);
    if (--watchers_ > 0) return;
    for (const int signal : kSignals) ::sigaction(signal, &previous_.at(signal), nullptr);
  }
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  static int signal() { return signal_; }

 private:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP};

  /// The second signal goes to the program's own handler, which removes temporary files.
  static void note(int signal) {
    signal_ = signal;
    if (previous_.at(signal).sa_handler != SIG_IGN) ::sigaction(signal, &previous_.at(signal), nullptr);
  }

  // A handler can reach nothing but statics.
  static inline std::atomic<int> signal_ = 0;
  static inline std::array<struct sigaction, NSIG> previous_{};
  static inline std::mutex mutex_;
  static inline int watchers_ = 0;  ///< Runs on several threads share the handlers.
};

/// The exception being handled, as an Error of the same kind that names the stage.
std::exception_ptr failure_of_stage(int stage) {
  const auto named = [&](const std::exception& error) { return fmt::format("stage {}: {}", stage, error.what()); };
  try {
    throw;
  } catch (const OutOfMemory& error) {
    return std::make_exception_ptr(OutOfMemory(named(error), error.next_step()));
  } catch (const Error& error) {
    return std::make_exception_ptr(Error(named(error), error.next_step()));
  } catch (const std::bad_alloc&) {
    return std::make_exception_ptr(Error(fmt::format("stage {}: this machine is out of memory", stage),
                                         "use smaller micro-batches, or more machines with mpirun"));
  } catch (const std::exception& error) {
    return std::make_exception_ptr(Error(named(error)));
  }
}

/// Runs `work` for each of the stages first..last-1, and throws the first failure once all have ended.
/// Stages wait for each other, so each needs a thread of its own: a task scheduler does not promise that.
void run_on_threads(int first, int last, const std::function<void(int, const std::stop_token&)>& work) {
  const InterruptWatch watch;
  std::stop_source stop;
  std::mutex mutex;
  std::condition_variable ended;
  int running = last - first;
  std::exception_ptr failure;
  const auto fail = [&](const std::exception_ptr& error) {
    if (const std::scoped_lock lock(mutex); !failure) failure = error;
    stop.request_stop();
  };
  const auto run_stage = [&](int stage) {
    try {
      work(stage, stop.get_token());
    } catch (...) {
      fail(failure_of_stage(stage));
    }
    const std::scoped_lock lock(mutex);
    --running;
    ended.notify_one();
  };

  std::vector<std::jthread> threads;
  try {
    for (int stage = first; stage < last; ++stage) threads.emplace_back(run_stage, stage);
    std::unique_lock lock(mutex);
    while (!ended.wait_for(lock, std::chrono::milliseconds(50), [&] { return running == 0; })) {
      if (const int signal = InterruptWatch::signal(); signal != 0) {
        throw Stopped(signal == SIGINT ? "interrupted" : "terminated before the run was complete");
      }
    }
  } catch (...) {
    fail(std::current_exception());
  }
  threads.clear();
  if (failure) std::rethrow_exception(failure);
}

/// A line of /proc/self/status, such as VmRSS. Nothing on a system without that file.
std::optional<Bytes> process_size(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (Bytes kibibytes = 0; word.starts_with(field) && status >> kibibytes) return kibibytes * 1024;
  }
  return std::nullopt;
}

StageReport run_stage_body(StageContext& stage, const StageBody& body, bool has_own_process) {
  const std::optional<Bytes> before = has_own_process ? process_size("VmRSS") : std::nullopt;
  body(stage);
  StageReport report = stage.report();
  if (const std::optional<Bytes> peak = before ? process_size("VmHWM") : std::nullopt) {
    report.resident = Resident{*before, *peak};
  }
  return report;
}

Tensor pack_report(const StageReport& report) {
  nlohmann::json fields = {{"peak", report.measured_peak},
                           {"queued", report.queued_peak},
                           {"seconds", report.seconds},
                           {"busy", report.busy_seconds},
                           {"spans", nlohmann::json::array()}};
  if (report.resident) fields["resident"] = {report.resident->before, report.resident->peak};
  for (const Span& span : report.spans) fields["spans"].push_back({span.name, span.start, span.seconds});
  std::string bytes;
  nlohmann::json::to_cbor(fields, bytes);
  return text_tensor(bytes);
}

StageReport unpack_report(const Tensor& packed) {
  const nlohmann::json fields = nlohmann::json::from_cbor(text_of(packed));
  StageReport report{.measured_peak = fields.at("peak"),
                     .queued_peak = fields.at("queued"),
                     .seconds = fields.at("seconds"),
                     .busy_seconds = fields.at("busy")};
  if (fields.contains("resident")) report.resident = Resident{fields["resident"].at(0), fields["resident"].at(1)};
  for (const nlohmann::json& span : fields.at("spans")) report.spans.push_back({span.at(0), span.at(1), span.at(2)});
  return report;
}

std::vector<StageReport> run_in_this_process(const Limits& limits, const StageBody& body) {
  const int count = static_cast<int>(limits.size());
  const std::unique_ptr<Transport> transport = make_local_transport(count);
  std::vector<StageReport> reports(count);
  run_on_threads(0, count, [&](int index, const std::stop_token& stop) {
    StageContext stage(index, count, Meter(limits[index]), *transport, stop);
    reports[index] = run_stage_body(stage, body, count == 1);
  });
  return reports;
}

/// Rank 0 gets the reports of all stages.
std::vector<StageReport> run_as_rank(int rank, const Limits& limits, const StageBody& body) {
  const int count = static_cast<int>(limits.size());
  const std::unique_ptr<MpiTransport> transport = make_mpi_transport();
  std::vector<StageReport> reports;
  try {
    if (transport->ranks() != count) {
      throw Error(fmt::format("the launcher started {} ranks, but MPI sees {}", count, transport->ranks()),
                  "use the mpirun of the MPI library that pipefit was built with");
    }
    run_on_threads(rank, rank + 1, [&](int index, const std::stop_token& stop) {
      StageContext stage(index, count, Meter(limits[index]), *transport, stop);
      const std::string tag = "pipefit/report";
      stage.send(0, tag, {pack_report(run_stage_body(stage, body, true))});
      for (int other = 0; other < count && index == 0; ++other) {
        reports.push_back(unpack_report(stage.receive(other, tag, false).front()));
      }
      stage.barrier();
      for (int other = 0; other < count; ++other) stage.wait_for_receiver(other, 0);
    });
  } catch (const Error& error) {
    // Returning would leave the other ranks waiting for this one.
    remove_all_temporaries();
    transport->abort(report_failure(error));
    throw;
  }
  return reports;
}

}  // namespace

std::optional<Rank> launched_rank() {
  // Open MPI's mpirun, then launchers that speak PMI, such as MPICH's and Slurm's.
  constexpr std::array kVariables = {std::pair{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                     std::pair{"PMI_RANK", "PMI_SIZE"}, std::pair{"PMIX_RANK", "SLURM_STEP_NUM_TASKS"}};
  const auto number = [](const char* name) {
    const char* const text = std::getenv(name);
    return text == nullptr ? std::nullopt : parse_integer(text);
  };
  for (const auto& [index_name, count_name] : kVariables) {
    const auto index = number(index_name);
    const auto count = number(count_name);
    if (index && count && *index >= 0 && *index < *count) {
      return Rank{static_cast<int>(*index), static_cast<int>(*count)};
    }
  }
  return std::nullopt;
}

std::optional<RunReport> run_stages(const Limits& limits, const StageBody& body) {
  const Rank rank = launched_rank().value_or(Rank{});
  if (rank.count > 1 && rank.count != std::ssize(limits)) {
    throw failure("ranks_and_stages_differ", {std::ssize(limits), rank.count, limits.size()});
  }
  RunReport report{.stages =
                       rank.count > 1 ? run_as_rank(rank.index, limits, body) : run_in_this_process(limits, body)};
  if (rank.index != 0) return std::nullopt;
  for (const StageReport& stage : report.stages) report.seconds = std::max(report.seconds, stage.seconds);
  return report;
}

}  // namespace pipefit
