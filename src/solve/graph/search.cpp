#include "solve/graph/search.h"

#include <fmt/format.h>
#include <tbb/parallel_for.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

#include "pipefit/core/log.h"
#include "solve/graph/ideal_costs.h"

namespace pipefit::graph_search {
namespace {

constexpr double kNarrowGap = 1.01;  // Bounds within this ratio are closed by one exact pass.
constexpr int kMostBisections = 40;
constexpr int kMostOverflows = 3;
constexpr std::size_t kMostEntries = 10'000'000;

/// How much weight the devices can hold if each stage costs less than a limit.
class Room {
 public:
  Room(const GraphCosts& costs, double limit)
      : total_(costs.total_weight()), slack_(total_ * kWeightSlack), hosts_(costs.hosts()), before_{0} {
    for (std::size_t slot = 0; slot <= costs.accelerators(); ++slot) {
      most_.push_back(std::min(total_, costs.most_weight(slot, limit)));
      if (slot < costs.accelerators()) before_.push_back(before_.back() + most_.back());
    }
  }

  [[nodiscard]] double of(std::size_t slot) const { return most_[slot] + slack_; }
  [[nodiscard]] bool holds_all() const { return total_ <= before_.back() + on_hosts(hosts_) + slack_; }

  /// The weights of the ideals that so many devices can hold, leaving no more than the others can.
  [[nodiscard]] Window window(std::size_t accelerators, std::size_t hosts) const {
    const double rest = before_.back() - before_[accelerators] + on_hosts(hosts_ - hosts);
    return {total_ - rest - (2 * slack_), before_[accelerators] + on_hosts(hosts) + (2 * slack_)};
  }

  [[nodiscard]] std::vector<Window> windows() const {
    std::vector<Window> all;
    for (std::size_t accelerators = 0; accelerators < before_.size(); ++accelerators) {
      for (std::size_t hosts = 0; hosts <= hosts_; ++hosts) all.push_back(window(accelerators, hosts));
    }
    return all;
  }

 private:
  [[nodiscard]] double on_hosts(std::size_t hosts) const { return static_cast<double>(hosts) * most_.back(); }

  double total_;
  double slack_;
  std::size_t hosts_;
  std::vector<double> most_;    ///< By slot.
  std::vector<double> before_;  ///< On the accelerators before each one.
};

/// One run of the recurrence in graph_split.h, over splits that cost less than `limit`. It takes any cost up to
/// `enough` without looking for a lower one, so with `enough` equal to `limit` it only asks whether a split exists.
class Sweep {
 public:
  Sweep(const IdealCosts& prices, double enough, double limit, const Deadline& deadline)
      : prices_(prices),
        costs_(prices.graph_costs()),
        ideals_(prices.ideals()),
        room_(costs_, limit),
        enough_(enough),
        limit_(limit),
        deadline_(deadline),
        table_((costs_.accelerators() + 1) * (costs_.hosts() + 1)) {}

  /// False if time or memory ran out.
  bool run() {
    for (std::uint32_t ideal = 0; ideal < ideals_.size() && ideals_.weights()[ideal] == 0; ++ideal) {
      if (ideals_.end(ideal) == 0) table_[0].push_back({.cost = 0, .ideal = ideal, .previous = ideal});
    }
    std::size_t entries = 0;
    for (std::size_t state = 1; state < table_.size(); ++state) {
      fill(state);
      entries += table_[state].size();
      if (stopped_ || entries > kMostEntries) return false;
    }
    return true;
  }

  /// After run(): puts the split found, if any, in `bounds`.
  bool take_split(Bounds& bounds) const {
    if (table_.back().empty()) return false;
    bounds.upper = table_.back().front().cost;
    bounds.stages.clear();
    std::uint32_t ideal = table_.back().front().ideal;
    for (std::size_t state = table_.size() - 1; state > 0;) {
      const Entry& entry = *find(table_[state], ideal);
      if (entry.previous != ideal) {
        bounds.stages.push_back(costs_.stage_of(ideals_.difference(entry.previous, ideal), slot_of(state, entry.host)));
      }
      ideal = entry.previous;
      state = before(state, entry.host);
    }
    std::ranges::reverse(bounds.stages);
    return true;
  }

 private:
  /// An ideal that the devices of a state can hold, with the start of its last stage.
  struct Entry {
    double cost = kImpossible;
    std::uint32_t ideal = 0;
    std::uint32_t previous = 0;
    bool host = false;
  };
  using Entries = std::vector<Entry>;  ///< By ideal, so by weight.

  [[nodiscard]] std::size_t accelerators_in(std::size_t state) const { return state / (costs_.hosts() + 1); }
  [[nodiscard]] std::size_t hosts_in(std::size_t state) const { return state % (costs_.hosts() + 1); }
  [[nodiscard]] std::size_t before(std::size_t state, bool host) const {
    return state - (host ? 1 : costs_.hosts() + 1);
  }
  [[nodiscard]] std::size_t slot_of(std::size_t state, bool host) const {
    return host ? costs_.host_slot() : accelerators_in(state) - 1;
  }
  [[nodiscard]] bool ends_with(std::size_t state, bool host) const {
    return (host ? hosts_in(state) : accelerators_in(state)) > 0;
  }

  static const Entry* find(const Entries& entries, std::uint32_t ideal) {
    const auto entry = std::ranges::lower_bound(entries, ideal, {}, &Entry::ideal);
    return entry != entries.end() && entry->ideal == ideal ? &*entry : nullptr;
  }

  void fill(std::size_t state) {
    const Window window = room_.window(accelerators_in(state), hosts_in(state));
    const auto weights = ideals_.weights();
    const std::size_t first = std::ranges::lower_bound(weights, window.low) - weights.begin();
    const std::size_t end = std::ranges::upper_bound(weights, window.high) - weights.begin();
    Entries entries(std::max(first, end) - first);
    const bool is_last = state + 1 == table_.size();
    tbb::parallel_for(std::size_t{0}, entries.size(), [&](std::size_t index) {
      const auto ideal = static_cast<std::uint32_t>(first + index);
      if (is_last && ideals_.first_missing(ideal) < costs_.graph().size()) return;
      if (!out_of_time()) entries[index] = reach(state, ideal);
    });
    std::erase_if(entries, [&](const Entry& entry) { return entry.cost >= limit_; });
    table_[state].assign(entries.begin(), entries.end());
  }

  Entry reach(std::size_t state, std::uint32_t ideal) {
    Entry best{.cost = limit_, .ideal = ideal};
    for (const bool host : {true, false}) {
      if (!costs_.may_leave_devices_empty() || !ends_with(state, host)) continue;
      const Entry* same = find(table_[before(state, host)], ideal);
      if (same != nullptr && same->cost < best.cost) best = {same->cost, ideal, ideal, host};
    }
    for (const bool host : {false, true}) {
      if (ends_with(state, host)) try_last_stages(state, host, best);
    }
    return best;
  }

  void try_last_stages(std::size_t state, bool host, Entry& best) {
    const Entries& earlier = table_[before(state, host)];
    const std::size_t slot = slot_of(state, host);
    const auto weights = ideals_.weights();
    const auto weight_of = [&](const Entry& entry) { return weights[entry.ideal]; };
    const auto lightest = std::ranges::lower_bound(earlier, weights[best.ideal] - room_.of(slot), {}, weight_of);
    auto start = std::ranges::upper_bound(earlier, weights[best.ideal], {}, weight_of);
    for (unsigned tried = 0; start > lightest && (best.cost > enough_ || best.cost >= limit_);) {
      --start;
      if (start->cost >= best.cost || start->ideal == best.ideal) continue;
      if (!ideals_.is_subset(start->ideal, best.ideal)) continue;
      if (++tried % 64 == 0 && out_of_time()) return;
      const double cost = std::max(start->cost, prices_.cost(start->ideal, best.ideal, slot, best.cost));
      if (cost < best.cost) best = {cost, best.ideal, start->ideal, host};
    }
  }

  bool out_of_time() {
    if (!stopped_ && deadline_.passed()) stopped_ = true;
    return stopped_;
  }

  const IdealCosts& prices_;
  const GraphCosts& costs_;
  const Ideals& ideals_;
  Room room_;
  double enough_;
  double limit_;
  const Deadline& deadline_;
  std::vector<Entries> table_;  ///< By state: the accelerators and the hosts used so far.
  std::atomic<bool> stopped_ = false;
};

/// The ideals that splits below a limit can be cut at, priced; null if there are too many.
using Candidates = std::function<const IdealCosts*(double limit)>;

/// Bisects while the bounds are far apart, as a yes-or-no sweep is cheap and a low limit has narrow windows.
void narrow(const Candidates& candidates, const Deadline& deadline, Bounds& bounds) {
  double too_wide = kImpossible;  // A limit known to need more memory than there is.
  int overflows = 0;
  for (int round = 0; !bounds.closed() && overflows < kMostOverflows && !deadline.passed(); ++round) {
    const double top = std::min(bounds.upper, too_wide);
    const bool exact = top <= bounds.lower * kNarrowGap || round >= kMostBisections;
    const double middle = bounds.lower > 0 ? std::sqrt(bounds.lower) * std::sqrt(top) : top / 2;
    const double limit = exact && overflows == 0 ? top : middle;
    std::optional<Sweep> sweep;
    if (const IdealCosts* prices = candidates(limit))
      sweep.emplace(*prices, exact ? bounds.lower : limit, limit, deadline);
    if (!sweep || !sweep->run()) {
      if (limit == kImpossible) return;
      too_wide = limit;
      ++overflows;
    } else if (!sweep->take_split(bounds)) {
      bounds.lower = limit;
    } else if (exact) {
      bounds.lower = bounds.upper;
    }
    if (round >= 2 * kMostBisections || (exact && overflows > 0)) return;
  }
}

}  // namespace

double weight_bound(const GraphCosts& costs) {
  double low = costs.max_unit_cost();
  if (Room(costs, low).holds_all()) return low;
  if (!Room(costs, kImpossible).holds_all()) return kImpossible;
  double high = std::max(low, costs.total_weight());
  while (!Room(costs, high).holds_all()) high *= 2;
  for (int round = 0; round < 64; ++round) {
    const double middle = (low + high) / 2;
    (Room(costs, middle).holds_all() ? high : low) = middle;
  }
  return low;
}

void search_chain(const GraphCosts& costs, std::vector<std::size_t> positions, const Deadline& deadline,
                  Bounds& bounds) {
  if (bounds.closed() || deadline.passed()) return;
  IdealCosts prices(costs, Ideals::prefixes(costs.weights(), std::move(positions)));
  prices.tabulate_chain(bounds.upper);
  const double proven = bounds.lower;
  narrow([&](double /*limit*/) { return &prices; }, deadline, bounds);
  bounds.lower = proven;
  log_debug(fmt::format("chain of {} cuts: {} to {}", prices.ideals().size(), bounds.lower, bounds.upper));
}

void search_ideals(const GraphCosts& costs, const Deadline& deadline, Bounds& bounds) {
  std::optional<IdealCosts> prices;
  double listed_below = 0;
  const auto candidates = [&](double limit) -> const IdealCosts* {
    if (!prices || limit > listed_below) {
      prices.reset();
      std::optional<Ideals> ideals =
          Ideals::within(costs.graph(), costs.weights(), Room(costs, limit).windows(), deadline);
      if (!ideals) return nullptr;
      prices.emplace(costs, std::move(*ideals));
      listed_below = limit;
    }
    log_debug(fmt::format("{} ideals for splits below {}", prices->ideals().size(), limit));
    return &*prices;
  };
  narrow(candidates, deadline, bounds);
}

}  // namespace pipefit::graph_search
