#pragma once

#include <utility>

#include "pipefit/core/callbacks.h"

namespace pipefit {

/// While it lives, work that starts on this thread reports to these callbacks.
class CallbackScope {
 public:
  explicit CallbackScope(const Callbacks& callbacks) : outer_(std::exchange(current_, &callbacks)) {}
  ~CallbackScope() { current_ = outer_; }
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;

  static const Callbacks& current() { return *current_; }

 private:
  static inline const Callbacks kNone;
  static inline thread_local const Callbacks* current_ = &kNone;
  const Callbacks* outer_;
};

/// A piece of long work. Any thread may use it.
class Task {
 public:
  /// Work of unknown length, which can only be cancelled.
  Task() = default;
  Task(const std::string& name, std::int64_t total)
      : advance_(callbacks_->begin_task ? callbacks_->begin_task(name, total) : nullptr) {}

  void throw_if_cancelled() const {
    if (callbacks_->cancelled && callbacks_->cancelled()) throw Cancelled();
  }

  /// Call it for a batch of small items, not for each.
  void advance(std::int64_t amount = 1) const {
    throw_if_cancelled();
    if (advance_) advance_(amount);
  }

 private:
  const Callbacks* callbacks_ = &CallbackScope::current();
  Callbacks::Advance advance_;
};

}  // namespace pipefit
