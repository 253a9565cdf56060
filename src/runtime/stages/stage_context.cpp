
#include <utility>

#include "core/failure.h"
#include "pipefit/core/text.h"
#include "pipefit/runtime/failure.h"
#include "pipefit/runtime/stages.h"
#include "runtime/stages/transport.h"

namespace pipefit {

StageContext::StageContext(int index, int count, Meter meter, Transport& transport, std::stop_token stop)
    : index_(index),
      count_(count),
      meter_(std::move(meter)),
      transport_(&transport),
      stop_(std::move(stop)),
      start_(std::chrono::steady_clock::now()) {}

void StageContext::send(int to, const std::string& tag, std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) tensor = queued_.adopt_once(tensor);
  transport_->send(index_, to, tag, std::move(tensors));
}

std::vector<Tensor> StageContext::receive(int from, const std::string& tag, bool counted) {
  std::vector<Tensor> tensors = transport_->receive(from, index_, tag, stop_);
  for (Tensor& tensor : tensors) tensor = counted ? meter_.adopt(tensor) : tensor.uncharged();
  return tensors;
}

void StageContext::wait_for_receiver(int to, std::size_t pending) {
  transport_->wait_for_receiver(index_, to, pending, stop_);
}

void StageContext::barrier() {
  const std::string tag = "pipefit/barrier";
  if (index_ != 0) {
    send(0, tag, {});
    receive(0, tag);
    return;
  }
  for (int stage = 1; stage < count_; ++stage) receive(stage, tag);
  for (int stage = 1; stage < count_; ++stage) send(stage, tag, {});
}

void StageContext::require_agreement(const std::string& fingerprint) {
  const std::string tag = "pipefit/agreement";
  // Straight to the transport: these bytes are no part of any queue.
  if (index_ != 0) transport_->send(index_, 0, tag, {text_tensor(fingerprint)});
  for (int stage = 1; stage < count_ && index_ == 0; ++stage) {
    if (text_of(receive(stage, tag, false).at(0)) == fingerprint) continue;
    throw failure("ranks_disagree", {stage});
  }
}

void StageContext::start_clock() {
  using Clock = std::chrono::steady_clock;
  const std::string tag = "pipefit/clock";
  const Clock::time_point arrived = Clock::now();
  if (index_ == 0) {
    for (int stage = 1; stage < count_; ++stage) receive(stage, tag);
    start_ = Clock::now();
    const Tensor ticks = text_tensor(std::to_string(start_.time_since_epoch().count()));
    for (int stage = 1; stage < count_; ++stage) transport_->send(0, stage, tag, {ticks});
    return;
  }
  send(0, tag, {});
  const Clock::time_point first(Clock::duration(parse_integer(text_of(receive(0, tag, false).at(0))).value_or(0)));
  // Stage 0's reading lies within this wait if the two share a clock. On another machine it means nothing.
  start_ = Clock::now();
  if (arrived <= first && first <= start_) start_ = first;
}

void StageContext::stop_clock() { seconds_ = elapsed(); }

void StageContext::busy(std::string name, const std::function<void()>& work) {
  throw_if_stopped(stop_);
  const double start = elapsed();
  work();
  const double seconds = elapsed() - start;
  busy_seconds_ += seconds;
  if (spans_.size() < kMostSpans) spans_.push_back({std::move(name), start, seconds});
}

StageReport StageContext::report() const {
  return {.measured_peak = meter_.peak(),
          .queued_peak = queued_.peak(),
          .seconds = seconds_.value_or(elapsed()),
          .busy_seconds = busy_seconds_,
          .spans = spans_};
}

double StageContext::elapsed() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

}  // namespace pipefit
