#include "solve/graph/graph_costs.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "cost/devices.h"

namespace pipefit::graph_search {
namespace {

constexpr std::size_t kMostSharedVariables = 6;  // A tied weight or two, with gradient and optimiser state.

Device host_device() { return {.name = "cpu", .host = true}; }

int in_flight_on(const GraphSplitRequest& request, std::size_t device) {
  return device < request.in_flight.size() ? request.in_flight[device] : 1;
}

}  // namespace

double true_cost(const StageModel& model, const GraphSplitRequest& request, const GraphStage& stage) {
  const Device device = stage.host ? host_device() : request.devices[stage.device];
  const auto needs_host = [&](OperationId id) { return model.profile().operations[id].host_only; };
  if (!stage.host && std::ranges::any_of(stage.operations, needs_host)) return kImpossible;
  if (request.objective == Objective::memory || device.memory) {
    const Bytes used =
        model.memory(stage.operations, stage.host ? 1 : in_flight_on(request, stage.device)).fullest_tile;
    if (device.memory && used > *device.memory) return kImpossible;
    if (request.objective == Objective::memory)
      return static_cast<double>(used) * fullness_weight(model.rules(), device, request.devices);
  }
  return model.time(stage.operations, device);
}

Knapsack::Knapsack(std::span<const double> weights, std::span<const double> prices) {
  std::vector<std::pair<double, std::size_t>> ratios;
  for (std::size_t unit = 0; unit < weights.size(); ++unit) {
    if (weights[unit] > 0) ratios.emplace_back(prices[unit] / weights[unit], unit);
  }
  std::ranges::sort(ratios);
  for (const auto& [price_of_weight, unit] : ratios) {
    spent_.push_back(spent_.back() + prices[unit]);
    gained_.push_back(gained_.back() + weights[unit]);
  }
}

double Knapsack::most_weight(double budget) const {
  const std::size_t beyond = std::ranges::upper_bound(spent_, std::max(budget, 0.0)) - spent_.begin();
  if (beyond == spent_.size()) return gained_.back();
  const double share = (std::max(budget, 0.0) - spent_[beyond - 1]) / (spent_[beyond] - spent_[beyond - 1]);
  return gained_[beyond - 1] + (share * (gained_[beyond] - gained_[beyond - 1]));
}

GraphCosts::GraphCosts(const StageModel& model, const GraphSplitRequest& request, const UnitGraph& graph,
                       const MemoryLowerBound& least_bytes, Check check)
    : model_(&model),
      request_(&request),
      graph_(&graph),
      check_(check),
      hosts_(std::min(static_cast<std::size_t>(request.host_devices), graph.size())),
      working_(graph.size()),
      host_only_(graph.size()) {
  for (const OperationId id : model.profile().operations.ids()) {
    const Unit unit = graph.unit_of[id];
    working_[unit] = std::max(working_[unit], least_bytes.working[id]);
    if (model.profile().operations[id].host_only) host_only_[unit] = 1;
  }
  for (Unit unit = 0; unit < graph.size(); ++unit) {
    if (working_[unit] > 0) by_working_.push_back(unit);
  }
  std::ranges::stable_sort(by_working_, std::greater{}, [&](Unit unit) { return working_[unit]; });
  for (std::size_t slot = 0; slot < accelerators(); ++slot) {
    add_slot(request.devices[slot], in_flight_on(request, slot), least_bytes);
  }
  add_slot(host_device(), 1, least_bytes);
  find_shared_bytes(least_bytes);
  weigh_units();
  if (by_time()) nets_ = nets_of(model.profile(), model.flow(), graph);
}

void GraphCosts::find_shared_bytes(const MemoryLowerBound& least_bytes) {
  for (const auto& [bytes, readers] : least_bytes.shared) {
    SharedBytes shared{.bytes = bytes, .owner = graph_->unit_of[readers.front()]};
    for (const OperationId reader : readers) {
      if (graph_->unit_of[reader] != shared.owner) shared.others.push_back(graph_->unit_of[reader]);
    }
    if (!shared.others.empty()) shared_.push_back(std::move(shared));
  }
  std::ranges::stable_sort(shared_, std::greater{}, &SharedBytes::bytes);
  shared_.resize(std::min(shared_.size(), kMostSharedVariables));
}

void GraphCosts::add_slot(const Device& device, int in_flight, const MemoryLowerBound& least_bytes) {
  const auto same = [&](const Kind& kind) { return kind.device == device && kind.in_flight == in_flight; };
  kind_of_slot_.push_back(std::ranges::find_if(kinds_, same) - kinds_.begin());
  if (kind_of_slot_.back() < kinds_.size()) return;
  const std::vector<double> zeros(graph_->size());
  Kind kind{.device = device, .in_flight = in_flight, .times = zeros, .bytes = zeros};
  if (device.memory) kind.capacity = static_cast<double>(*device.memory);
  kind.fullness = fullness_weight(model_->rules(), device, request_->devices);
  const bool is_timed = by_time() && (!device.host || hosts_ > 0);
  for (const OperationId id : graph_->unit_of.ids()) {
    const Unit unit = graph_->unit_of[id];
    kind.bytes[unit] += least_bytes.resident[id] + ((in_flight - 1 + least_bytes.own_stash) * least_bytes.stash[id]);
    if (is_timed) kind.times[unit] += model_->operation_time(id, device);
  }
  kinds_.push_back(std::move(kind));
}

void GraphCosts::weigh_units() {
  const auto prices = by_time() ? &Kind::times : &Kind::bytes;
  // The host's kind is the last, so it is the first only if there are no accelerators.
  weights_ = kinds_.front().*prices;
  for (const Kind& kind : kinds_) {
    if (kind.device.host) continue;
    for (Unit unit = 0; unit < graph_->size(); ++unit) weights_[unit] = std::min(weights_[unit], (kind.*prices)[unit]);
  }
  for (Unit unit = 0; unit < graph_->size(); ++unit) {
    if (by_time() && host_only_[unit] != 0) weights_[unit] = 0;  // Its accelerator time means nothing.
    total_weight_ += weights_[unit];
  }
  for (Kind& kind : kinds_) {
    kind.weight_for_time = Knapsack(weights_, kind.times);
    kind.weight_for_bytes = Knapsack(weights_, kind.bytes);
  }
}

double GraphCosts::most_weight(std::size_t slot, double limit) const {
  const Kind& kind = kinds_[kind_of_slot_[slot]];
  if (!by_time()) return kind.weight_for_bytes.most_weight(std::min(limit / kind.fullness, kind.capacity));
  return std::min(kind.weight_for_time.most_weight(limit), kind.weight_for_bytes.most_weight(kind.capacity));
}

double GraphCosts::max_unit_cost() const {
  double highest = 0;
  for (Unit unit = 0; unit < graph_->size(); ++unit) {
    double cheapest = kImpossible;
    for (const Kind& kind : kinds_) {
      const double bytes = kind.bytes[unit] + working_[unit];
      const bool allowed = kind.device.host ? hosts_ > 0 : host_only_[unit] == 0;
      if (allowed && bytes <= kind.capacity)
        cheapest = std::min(cheapest, by_time() ? kind.times[unit] : bytes * kind.fullness);
    }
    highest = std::max(highest, cheapest);
  }
  return highest;
}

GraphStage GraphCosts::stage_of(std::span<const Unit> units, std::size_t slot) const {
  GraphStage stage{.host = slot == host_slot(), .device = slot == host_slot() ? 0 : slot};
  for (const Unit unit : units) {
    stage.operations.insert(stage.operations.end(), graph_->members[unit].begin(), graph_->members[unit].end());
  }
  std::ranges::sort(stage.operations);
  return stage;
}

}  // namespace pipefit::graph_search
