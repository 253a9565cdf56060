#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>

namespace pipefit {

/// How a caller follows long work, and stops it. Either may be empty. Worker threads call them, so they must be
/// thread-safe.
struct Callbacks {
  /// Is told of each further amount of work done, and is destroyed when its task ends.
  using Advance = std::function<void(std::int64_t amount)>;

  std::function<Advance(const std::string& task, std::int64_t total)> begin_task;
  std::function<bool()> cancelled;  ///< Once it returns true, the work throws Cancelled.
};

/// Not an Error, so that no search mistakes it for a choice that the model refuses.
class Cancelled : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "cancelled"; }
};

}  // namespace pipefit
