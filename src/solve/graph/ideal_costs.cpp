#include "solve/graph/ideal_costs.h"

#include <tbb/parallel_for.h>

#include <algorithm>
#include <utility>

#include "cost/memory/allocator.h"

namespace pipefit::graph_search {
namespace {

constexpr std::size_t kMostRemembered = 2'000'000;

// Looking further would cost more than the stage model does.
constexpr std::size_t kMostWorkingSetsTried = 512;

}  // namespace

IdealCosts::IdealCosts(const GraphCosts& costs, Ideals ideals)
    : costs_(&costs), ideals_(std::move(ideals)), host_only_(ideals_.sums(costs.host_only_)) {
  for (const GraphCosts::Kind& kind : costs.kinds_) bytes_.push_back(ideals_.sums(kind.bytes));
  if (!costs.by_time()) return;
  for (const GraphCosts::Kind& kind : costs.kinds_) times_.push_back(ideals_.sums(kind.times));
  list_cut_nets();
}

void IdealCosts::tabulate_chain(double limit) {
  const Profile& profile = costs_->model_->profile();
  if (costs_->check_ == GraphCosts::Check::sums_only || costs_->model_->allocator().is_by_tile()) return;
  Layering links;
  links.layer_of.resize(profile.operations.size());
  for (std::size_t end = 1; end < ideals_.size(); ++end) {
    const LayerId link =
        links.layers.add({.operations = costs_->stage_of(ideals_.difference(end - 1, end), 0).operations});
    for (const OperationId id : links.layers[link].operations) links.layer_of[id] = link;
  }
  double most_weight = 0;
  for (std::size_t slot = 0; slot < costs_->accelerators(); ++slot) {
    most_weight = std::max(most_weight, costs_->most_weight(slot, limit));
  }
  most_weight += costs_->total_weight() * kWeightSlack;
  chain_.emplace(*costs_->model_, links, [&](std::size_t begin, std::size_t end, Bytes /*floor*/) {
    return ideals_.weights()[end] - ideals_.weights()[begin] <= most_weight;
  });
}

void IdealCosts::list_cut_nets() {
  std::vector<std::pair<Unit, Unit>> extents;
  extents.reserve(costs_->nets_.size());
  for (const Net& net : costs_->nets_) extents.emplace_back(net.pins.front(), net.pins.back());
  cut_nets_.resize(ideals_.size());
  tbb::parallel_for(std::size_t{0}, ideals_.size(), [&](std::size_t ideal) {
    const Unit first_missing = ideals_.first_missing(ideal);
    const Unit end = ideals_.end(ideal);
    for (std::uint32_t net = 0; net < extents.size(); ++net) {
      if (extents[net].first >= end || extents[net].second < first_missing) continue;
      const std::vector<Unit>& pins = costs_->nets_[net].pins;
      const auto inside =
          static_cast<std::uint32_t>(std::ranges::count_if(pins, [&](Unit pin) { return ideals_.holds(ideal, pin); }));
      if (inside > 0 && inside < pins.size()) cut_nets_[ideal].push_back({net, inside});
    }
  });
}

/// A net that the stage cuts is cut by one of its two ideals. If both cut it, it may only pass by.
Traffic IdealCosts::traffic(std::size_t from, std::size_t to) const {
  Traffic traffic;
  const auto pay = [&](const CutNet& cut) {
    traffic.count(costs_->model_->profile().variables[costs_->nets_[cut.net].variable], true);
  };
  auto before = cut_nets_[from].begin();
  const auto last = cut_nets_[from].end();
  for (const CutNet& after : cut_nets_[to]) {
    for (; before != last && before->net < after.net; ++before) pay(*before);
    const bool in_both = before != last && before->net == after.net;
    if (!in_both || before->pins_inside != after.pins_inside) pay(after);
    if (in_both) ++before;
  }
  std::for_each(before, last, pay);
  return traffic;
}

/// What a sum over units misses: copies of shared weights, and the largest working set.
double IdealCosts::further_bytes(std::size_t from, std::size_t to) const {
  const auto in_stage = [&](Unit unit) { return ideals_.holds(to, unit) && !ideals_.holds(from, unit); };
  double bytes = 0;
  for (const GraphCosts::SharedBytes& shared : costs_->shared_) {
    if (!in_stage(shared.owner) && std::ranges::any_of(shared.others, in_stage)) bytes += shared.bytes;
  }
  const auto tried = std::span(costs_->by_working_).first(std::min(costs_->by_working_.size(), kMostWorkingSetsTried));
  const auto largest = std::ranges::find_if(tried, in_stage);
  return largest == tried.end() ? bytes : bytes + costs_->working_[*largest];
}

double IdealCosts::cost(std::size_t from, std::size_t to, std::size_t slot, double limit) const {
  const std::size_t kind = costs_->kind_of_slot_[slot];
  const Device& device = costs_->kinds_[kind].device;
  const double capacity = costs_->kinds_[kind].capacity;
  if (!device.host && host_only_[to] != host_only_[from]) return kImpossible;
  double bytes = bytes_[kind][to] - bytes_[kind][from];
  if (chain_) {
    if (to > chain_->reach(from)) return kImpossible;
    const RangeCost& range = chain_->at(from, to);
    bytes = static_cast<double>(range.memory + ((costs_->kinds_[kind].in_flight - 1) * range.stash));
  } else if (!costs_->by_time() || device.memory) {
    bytes += further_bytes(from, to);
  }
  if (bytes > capacity) return kImpossible;
  double least = bytes * costs_->kinds_[kind].fullness;
  if (costs_->by_time()) {
    least = times_[kind][to] - times_[kind][from];
    if (least < limit && !device.host) least += transfer_time(traffic(from, to), device);
  }
  if (least >= limit || costs_->check_ == GraphCosts::Check::sums_only) return least;
  const bool is_exact = chain_ && costs_->model_->bound_is_exact(costs_->kinds_[kind].in_flight);
  const double cost = is_exact ? least : modelled_cost(from, to, slot);
  if (!costs_->by_time() && cost < least) costs_->bound_failed_ = true;
  return cost;
}

double IdealCosts::modelled_cost(std::size_t from, std::size_t to, std::size_t slot) const {
  const std::uint64_t key = (((from * ideals_.size()) + to) * costs_->kinds_.size()) + costs_->kind_of_slot_[slot];
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = modelled_.find(key); known != modelled_.end()) return known->second;
  }
  const double cost =
      true_cost(*costs_->model_, *costs_->request_, costs_->stage_of(ideals_.difference(from, to), slot));
  const std::scoped_lock lock(mutex_);
  if (modelled_.size() < kMostRemembered) modelled_.emplace(key, cost);
  return cost;
}

}  // namespace pipefit::graph_search
