#include "cost/schedule/actions.h"

#include <algorithm>

namespace pipefit {
namespace {

/// Forward passes that a device runs before it starts to alternate with backward passes.
int warm_up_passes(const Schedule& schedule, int device) {
  const int later_devices = schedule.devices - device - 1;
  const int all = schedule.micro_batches * schedule.chunks;
  switch (schedule.kind) {
    case ScheduleKind::one_f_one_b:
      return std::min(later_devices, all);
    case ScheduleKind::interleaved:  // Narayanan et al., "Efficient Large-Scale Language Model Training", 2021.
      return std::min((2 * later_devices) + ((schedule.chunks - 1) * schedule.devices), all);
    default:
      return all;
  }
}

/// A device's nth pass in one direction. With chunks, it takes `devices` micro-batches through each chunk in turn.
Action nth_pass(const Schedule& schedule, int device, int nth, bool backward) {
  const int turn = (nth / schedule.devices) % schedule.chunks;
  const int chunk = backward ? schedule.chunks - 1 - turn : turn;
  const int round = nth / schedule.stages();
  return {(chunk * schedule.devices) + device, (round * schedule.devices) + (nth % schedule.devices),
          backward ? ActionKind::backward : ActionKind::forward};
}

}  // namespace

std::vector<Action> actions_of(const Schedule& schedule, int device) {
  const int count = schedule.micro_batches * schedule.chunks;
  const int warm_up = warm_up_passes(schedule, device);
  std::vector<Action> actions;
  for (int nth = 0; nth < count + warm_up; ++nth) {
    if (nth < count) actions.push_back(nth_pass(schedule, device, nth, false));
    if (nth >= warm_up && schedule.kind != ScheduleKind::inference) {
      actions.push_back(nth_pass(schedule, device, nth - warm_up, true));
    }
  }
  return actions;
}

ActionTable actions_of(const Schedule& schedule) {
  ActionTable table(schedule.devices);
  for (int device = 0; device < schedule.devices; ++device) table[device] = actions_of(schedule, device);
  return table;
}

int in_flight(const Schedule& schedule, int stage) {
  if (schedule.kind == ScheduleKind::inference) return 1;
  if (schedule.kind != ScheduleKind::interleaved) {
    return std::min(warm_up_passes(schedule, stage) + 1, schedule.micro_batches);
  }
  int open = 0;
  int most = 0;
  for (const Action& action : actions_of(schedule, stage % schedule.devices)) {
    if (action.stage == stage && action.kind == ActionKind::forward) most = std::max(most, ++open);
    if (action.stage == stage && frees_stash(action.kind)) --open;
  }
  return most;
}

}  // namespace pipefit
