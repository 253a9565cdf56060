#include "plan/splits.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "core/failure.h"
#include "layers/find_layers.h"

namespace pipefit {
namespace {

/// The first stages take the spare ones.
Split deal(const std::vector<std::size_t>& starts, std::size_t stages) {
  Split split = {0};
  for (std::size_t stage = 1; stage < stages; ++stage) {
    split.push_back(starts[(stage * (starts.size() / stages)) + std::min(stage, starts.size() % stages)]);
  }
  return split;
}

}  // namespace

std::vector<bool> allowed_starts(const Problem& problem) {
  const Layering& layering = problem.layering;
  std::vector<bool> may_start = problem.may_start_stage;
  may_start.resize(layering.layers.size(), true);
  std::map<std::int64_t, std::pair<LayerId, LayerId>> spans;
  for (const OperationId id : problem.profile.operations.ids()) {
    const std::int64_t colocation = problem.profile.operations[id].colocation;
    if (colocation < 0) continue;
    const LayerId layer = layering.layer_of[id];
    auto& [first, last] = spans.try_emplace(colocation, layer, layer).first->second;
    first = std::min(first, layer);
    last = std::max(last, layer);
  }
  for (const auto& [colocation, span] : spans) {
    std::fill(may_start.begin() + span.first.index() + 1, may_start.begin() + span.second.index() + 1, false);
  }
  may_start.front() = true;
  return may_start;
}

bool is_allowed(const Split& split, const std::vector<bool>& may_start) {
  return !split.empty() && split.front() == 0 && split.back() < may_start.size() &&
         std::ranges::adjacent_find(split, std::greater_equal<>()) == split.end() &&
         std::ranges::all_of(split, [&](std::size_t start) { return may_start[start]; });
}

std::optional<Split> framework_split(const Problem& problem, const std::vector<bool>& may_start, int stages) {
  std::optional<Split> split = problem.default_split ? problem.default_split(stages) : std::nullopt;
  if (split && (std::ssize(*split) != stages || !is_allowed(*split, may_start))) split.reset();
  return split;
}

Split spread_evenly(const std::vector<bool>& may_start, int stages) {
  std::vector<std::size_t> starts;
  for (std::size_t layer = 0; layer < may_start.size(); ++layer) {
    if (may_start[layer]) starts.push_back(layer);
  }
  return deal(starts, stages);
}

Split even_split(const Layering& layering, const std::vector<bool>& may_start, int stages) {
  if (const auto blocks = block_layers(layering); std::ssize(blocks) >= stages) {
    if (Split split = deal(blocks, stages); is_allowed(split, may_start)) return split;
  }
  return spread_evenly(may_start, stages);
}

Split split_from_counts(const Layering& layering, std::span<const int> counts) {
  const std::vector<std::size_t> blocks = block_layers(layering);
  const std::size_t layers = layering.layers.size();
  const std::size_t sum = std::accumulate(counts.begin(), counts.end(), std::size_t{0});
  const std::string typed = fmt::to_string(fmt::join(counts, ","));
  if (sum == 0 || (sum != blocks.size() && sum != layers)) {
    throw failure("split_sum", {typed, sum, blocks.size(), layers});
  }
  Split split = {0};
  std::size_t before = 0;
  for (const int count : counts.first(counts.size() - 1)) {
    before += count;
    if (sum == layers) {
      split.push_back(before);
    } else {
      split.push_back(before < blocks.size() ? blocks[before] : blocks.back() + 1);
    }
  }
  if (!is_allowed(split, std::vector<bool>(layers, true))) {
    throw failure("split_has_empty_stage", {typed});
  }
  return split;
}

}  // namespace pipefit
