#include "cost/memory/growing_stage.h"

#include <tbb/parallel_for.h>

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

namespace pipefit {
namespace {

/// Segments start this far down and are lifted when their layer joins, so only the stage's own steps can be its peak.
constexpr Bytes kOutsideStage = Bytes{1} << 61;

/// For each position, the unbroken run of one layer and one pass that it lies in.
std::vector<StepRange> find_runs(const Timeline& timeline, const Layering& layering) {
  std::vector<StepRange> runs(timeline.at.size());
  for (const StepRange pass : timeline.passes) {
    for (std::uint32_t begin = pass.begin, end = begin; begin < pass.end; begin = end) {
      const LayerId layer = layering.layer_of[timeline.at[begin]];
      while (end < pass.end && layering.layer_of[timeline.at[end]] == layer) ++end;
      std::fill(runs.begin() + begin, runs.begin() + end, StepRange{begin, end});
    }
  }
  return runs;
}

class LayerFolder {
 public:
  LayerFolder(FoldedLayers& folded, const Layering& layering)
      : folded_(folded),
        layering_(layering),
        runs_(find_runs(folded.timeline, layering)),
        starts_segment_(runs_.size() + 1) {}

  void fold(LayerId id, std::vector<UsedVariable>& variables, const IdVector<VariableId, std::uint32_t>& layer_count) {
    FoldedLayers::Folded& layer = folded_.layers[id];
    std::vector<bool> keeps_shared_view(variables.size());
    raises_.clear();
    for (std::size_t entry = variables.size(); entry-- > 0;) {
      const UsedVariable& variable = variables[entry];
      const bool is_view = variable.storage != kNoPosition;
      if (layer_count[variable.id] > 1 || keeps_shared_view[entry]) {
        if (is_view) keeps_shared_view[variable.storage] = true;
        layer.uses.push_back({share(variable), variable.uses});
        continue;
      }
      const Holding holding = holding_of(*folded_.model, folded_.timeline, variable.id, variable.uses);
      if (holding.shares && is_view) variables[variable.storage].uses.merge(variable.uses.through_view());
      if (holding.resident) layer.resident += holding.bytes;
      if (holding.stash) layer.stash += holding.bytes;
      for (const StepRange range : holding.held) hold(id, range, holding.bytes);
    }
    for (const OperationId operation : layering_.layers[id].operations) {
      const std::uint32_t position = folded_.timeline.position[operation.index()];
      if (runs_[position].begin != position) continue;
      starts_segment_[position] = true;
      raises_[{position, runs_[position].end}] += kOutsideStage;
    }
    for (const auto& [range, bytes] : raises_) layer.raises.push_back({{range.first, range.second}, bytes});
  }

  void cut_segments() {
    const std::vector<Bytes> live = own_.by_step(runs_.size());
    for (std::size_t position = 0; position < live.size(); ++position) {
      if (starts_segment_[position]) folded_.segment_peaks.push_back(-kOutsideStage);
      folded_.segment_peaks.back() = std::max(folded_.segment_peaks.back(), live[position] - kOutsideStage);
      folded_.segment_at.push_back(static_cast<std::uint32_t>(folded_.segment_peaks.size() - 1));
    }
    folded_.segment_at.push_back(static_cast<std::uint32_t>(folded_.segment_peaks.size()));
  }

 private:
  std::uint32_t share(const UsedVariable& variable) {
    for (const StepRange range : variable.uses.needed) starts_segment_[range.begin] = starts_segment_[range.end] = true;
    if (variable.uses.produced != kNoPosition) starts_segment_[variable.uses.produced] = true;
    std::uint32_t& index = folded_.shared_index[variable.id];
    if (index == kNoPosition) {
      index = static_cast<std::uint32_t>(folded_.shared.size());
      folded_.shared.push_back(variable.id);
    }
    return index;
  }

  /// The ends of `range` that lie in the layer's own runs are folded; the whole runs between them are raised.
  void hold(LayerId layer, StepRange range, Bytes bytes) {
    const auto owns = [&](std::uint32_t position) {
      return layering_.layer_of[folded_.timeline.at[position]] == layer;
    };
    if (range.begin < range.end && owns(range.begin)) {
      const std::uint32_t end = std::min(range.end, runs_[range.begin].end);
      own_.hold({std::exchange(range.begin, end), end}, bytes);
    }
    if (range.begin < range.end && owns(range.end - 1)) {
      const std::uint32_t begin = runs_[range.end - 1].begin;
      own_.hold({begin, std::exchange(range.end, begin)}, bytes);
    }
    if (range.begin < range.end) raises_[{range.begin, range.end}] += bytes;
  }

  FoldedLayers& folded_;
  const Layering& layering_;
  std::vector<StepRange> runs_;
  EventStream own_;
  std::vector<bool> starts_segment_;
  std::map<std::pair<std::uint32_t, std::uint32_t>, Bytes> raises_;
};

}  // namespace

FoldedLayers::FoldedLayers(const StageModel& stage_model, const Layering& layering)
    : model(&stage_model),
      timeline(stage_model, all_operations(stage_model.profile())),
      layers(layering.layers.size()),
      shared_index(stage_model.profile().variables.size(), kNoPosition) {
  IdVector<LayerId, std::vector<UsedVariable>> used(layers.size());
  tbb::parallel_for(std::size_t{0}, layers.size(), [&](std::size_t index) {
    const std::vector<OperationId>& operations = layering.layers[LayerId(index)].operations;
    std::vector<std::uint32_t> positions(operations.size());
    std::ranges::transform(operations, positions.begin(),
                           [&](OperationId id) { return timeline.position[id.index()]; });
    used[LayerId(index)] = collect_uses(*model, operations, positions);
  });
  IdVector<VariableId, std::uint32_t> layer_count(shared_index.size());
  for (const auto& variables : used) {
    for (const UsedVariable& variable : variables) ++layer_count[variable.id];
  }
  LayerFolder folder(*this, layering);
  for (const LayerId id : layers.ids()) folder.fold(id, used[id], layer_count);
  folder.cut_segments();
}

RangeMaximum::RangeMaximum(const std::vector<Bytes>& values)
    : leaves_(std::bit_ceil(values.size())), nodes_(2 * leaves_, Node{-kOutsideStage, 0}) {
  for (std::size_t index = 0; index < values.size(); ++index) nodes_[leaves_ + index].maximum = values[index];
  for (std::size_t node = leaves_ - 1; node > 0; --node) {
    nodes_[node].maximum = std::max(nodes_[2 * node].maximum, nodes_[(2 * node) + 1].maximum);
  }
}

void RangeMaximum::add(std::size_t begin, std::size_t end, Bytes amount) {
  const auto add_to = [&](std::size_t node) {
    nodes_[node].maximum += amount;
    nodes_[node].added += amount;
  };
  const auto refresh = [&](std::size_t node) {
    nodes_[node].maximum = std::max(nodes_[2 * node].maximum, nodes_[(2 * node) + 1].maximum) + nodes_[node].added;
  };
  for (std::size_t low = begin + leaves_, high = end + leaves_; low < high; low /= 2, high /= 2) {
    if (low % 2 == 1) add_to(low++);
    if (high % 2 == 1) add_to(--high);
  }
  for (std::size_t low = (begin + leaves_) / 2, high = (end - 1 + leaves_) / 2; low > 0; low /= 2, high /= 2) {
    refresh(low);
    if (high != low) refresh(high);
  }
}

GrowingStage::GrowingStage(const FoldedLayers& layers)
    : folded_(&layers), empty_(layers.segment_peaks), live_(empty_), states_(layers.shared.size()) {
  clear();
}

void GrowingStage::clear() {
  live_ = empty_;
  for (const std::uint32_t index : seen_) states_[index] = {};
  seen_.clear();
  resident_ = folded_->model->overhead().total;
  stash_ = 0;
  traffic_ = {};
}

void GrowingStage::add(LayerId layer) {
  const FoldedLayers::Folded& folded = folded_->layers[layer];
  resident_ += folded.resident;
  stash_ += folded.stash;
  for (const auto& [positions, bytes] : folded.raises) raise(positions, bytes);
  for (const auto& [index, uses] : folded.uses) use(index, uses);
}

void GrowingStage::use(std::uint32_t index, Uses uses) {
  const Profile& profile = folded_->model->profile();
  while (index != kNoPosition) {
    SharedState& state = states_[index];
    const VariableId variable = folded_->shared[index];
    if (!std::exchange(state.seen, true)) seen_.push_back(index);
    state.uses.merge(uses);
    const Holding holding = holding_of(*folded_->model, folded_->timeline, variable, state.uses);
    replace(variable, std::exchange(state.holding, holding), holding);
    if (!holding.shares) return;
    // A view never stops sharing as the stage grows, so what it asks of its storage need not be taken back.
    uses = state.uses.through_view();
    index = folded_->shared_index[profile.variables[variable].storage];
  }
}

void GrowingStage::replace(VariableId variable, const Holding& before, const Holding& after) {
  for (std::size_t pass = 0; pass < kPassCount; ++pass) {
    if (before.held[pass] == after.held[pass]) continue;
    raise(before.held[pass], -after.bytes);
    raise(after.held[pass], after.bytes);
  }
  const auto change = [](bool was, bool is) { return static_cast<int>(is) - static_cast<int>(was); };
  resident_ += change(before.resident, after.resident) * after.bytes;
  stash_ += change(before.stash, after.stash) * after.bytes;
  const Variable& tensor = folded_->model->profile().variables[variable];
  if (before.received != after.received) traffic_.count(tensor, true, change(before.received, after.received));
  if (before.sent != after.sent) traffic_.count(tensor, false, change(before.sent, after.sent));
}

void GrowingStage::raise(StepRange positions, Bytes bytes) {
  if (positions.begin < positions.end && bytes != 0) {
    live_.add(folded_->segment_at[positions.begin], folded_->segment_at[positions.end], bytes);
  }
}

}  // namespace pipefit
