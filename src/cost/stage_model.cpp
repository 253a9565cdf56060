#include "pipefit/stage/stage_model.h"

#include <algorithm>
#include <map>

#include "cost/memory/allocator.h"
#include "cost/memory/holding.h"
#include "cost/time/time_model.h"

namespace pipefit {

void Traffic::count(const Variable& variable, bool incoming, int sign) {
  (incoming ? in : out) += sign * variable.bytes;
  if (variable.transfer_time >= 0) {
    measured_time += sign * variable.transfer_time;
  } else {
    untimed += sign * variable.bytes;
  }
}

int dominant_float_bits(const Profile& profile) {
  std::map<int, Bytes> bytes_by_width = {{0, 0}};
  for (const Variable& variable : profile.variables) {
    if (variable.role == Role::weights) bytes_by_width[variable.float_bits] += variable.bytes;
  }
  return std::ranges::max_element(bytes_by_width, {}, [](const auto& entry) { return entry.second; })->first;
}

StageModel::StageModel(const Profile& profile, const CostRules& rules)
    : profile_(&profile),
      flow_(profile),
      rules_(std::make_shared<CostRules>(rules)),
      allocator_(rules.allocator),
      times_(std::make_shared<TimeModel>(profile, dominant_float_bits(profile))) {
  for (const Variable& variable : profile.variables) {
    if (variable.every_stage && variable.space == 0)
      charge(overhead_, variable.role, variable.bytes, variable.category);
  }
}

bool StageModel::bound_is_exact(int in_flight) const { return allocator_->bound_is_exact(in_flight); }

MemoryUse StageModel::memory(std::span<const OperationId> operations, int in_flight) const {
  return allocator_->memory(*this, operations, in_flight);
}

std::vector<MemoryUse> StageModel::memory_of_each(std::span<const std::vector<OperationId>> sets) const {
  return allocator_->memory_of_each(*this, sets);
}

Traffic StageModel::traffic(std::span<const OperationId> operations) const {
  const Timeline timeline(*this, operations);
  Traffic traffic;
  for (const UsedVariable& variable : collect_uses(*this, operations, timeline.position)) {
    const Holding holding = holding_of(*this, timeline, variable.id, variable.uses);
    if (holding.received || holding.sent) traffic.count(profile_->variables[variable.id], holding.received);
  }
  return traffic;
}

double StageModel::operation_time(OperationId operation, const Device& device) const {
  return times_->seconds(profile_->operations[operation].work, device);
}

Origin StageModel::time_origin() const { return times_->origin(); }

bool StageModel::uses_roofline() const { return times_->uses_roofline(); }

double StageModel::time(std::span<const OperationId> operations, const Device& device) const {
  double sum = transfer_time(traffic(operations), device);
  for (const OperationId operation : operations) sum += operation_time(operation, device);
  return sum;
}

double transfer_time(const Traffic& traffic, const Device& device) {
  if (device.host) return 0;
  const double estimated = device.link_bandwidth > 0 ? static_cast<double>(traffic.untimed) / device.link_bandwidth : 0;
  return traffic.measured_time + estimated;
}

}  // namespace pipefit
