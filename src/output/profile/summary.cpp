#include "output/profile/summary.h"

#include <algorithm>
#include <numeric>

#include "cost/memory/allocator.h"

namespace pipefit {
namespace {

/// The first `top` of `items` by falling size. Ties keep the items' own order.
template <typename Item>
std::vector<Item> largest_first(std::vector<Item> items, std::size_t top, const auto& size_of) {
  const std::size_t count = std::min(top, items.size());
  std::ranges::partial_sort(items, items.begin() + static_cast<std::ptrdiff_t>(count), [&](Item left, Item right) {
    return size_of(left) != size_of(right) ? size_of(left) > size_of(right) : left < right;
  });
  items.resize(count);
  return items;
}

void add_largest_tensors(Summary& summary, const StageModel& model, std::size_t top) {
  const auto& variables = model.profile().variables;
  std::vector<VariableId> tensors;
  for (const VariableId id : variables.ids()) {
    const Variable& variable = variables[id];
    const bool is_update = variable.storage.valid() && (!model.flow().producer(variable.storage).valid() ||
                                                        variables[variable.storage].role == variable.role);
    if (is_view(variable) || model.allocator().is_seam(model, id) || is_update || variable.space != 0 ||
        variable.category != Category::variables)
      continue;
    summary.role_totals[variable.role] += variable.bytes;
    if (variable.bytes > 0) tensors.push_back(id);
  }
  for (const VariableId id : largest_first(tensors, top, [&](VariableId each) { return variables[each].bytes; })) {
    summary.largest.push_back(tensor_row(model, id, variables[id].bytes));
  }
}

void add_peak(Summary& summary, const StageModel& model, std::size_t top) {
  const Profile& profile = model.profile();
  summary.history = tile_history(profile, summary.whole.fullest_tile);
  summary.peak_operation = operation_at(profile, summary.history.peak_step);
  for (const auto& [id, bytes] : summary.history.residents) {
    const Variable& variable = profile.variables[id];
    if (!is_live(variable, summary.history.peak_step)) continue;
    if (profile.target.tiles == 1) summary.padding += variable.padding;
    if (summary.live_count++ < top) summary.live.push_back(tensor_row(model, id, bytes));
  }
  for (const Bytes bytes : summary.history.code.values) summary.code += bytes;
  if (model.allocator().leaves_gaps()) {
    summary.fragmentation = std::max<Bytes>(summary.whole.peak - summary.history.peak_bytes, 0);
  }
}

}  // namespace

WholeProgram whole_program(const StageModel& model) {
  const Profile& profile = model.profile();
  WholeProgram whole{.memory = model.memory(all_operations(profile))};
  whole.peak = profile.reported_peak.value_or(whole.memory.fullest_tile);
  if (profile.target.tiles > 1) {
    whole.by_tile = profile.tile_totals.live.empty() ? whole.memory.by_tile : profile.tile_totals.live;
    whole.fullest_tile = static_cast<TileIndex>(std::ranges::max_element(whole.by_tile) - whole.by_tile.begin());
  }
  return whole;
}

TensorRow tensor_row(const StageModel& model, VariableId id, Bytes bytes) {
  const Variable& variable = model.profile().variables[id];
  TensorRow row{.variable = &variable, .bytes = bytes, .scope = variable.scope};
  OperationId near = model.flow().producer(id);
  if (!near.valid() && !model.flow().consumers(id).empty()) near = model.flow().consumers(id).front();
  if (near.valid()) {
    const Operation& operation = model.profile().operations[near];
    if (row.scope.empty()) row.scope = operation.scope;
    row.source = operation.source;
  }
  return row;
}

Summary summarise(const StageModel& model, std::size_t top) {
  Summary summary{.whole = whole_program(model)};
  const std::vector<Bytes>& by_tile = summary.whole.by_tile;
  std::vector<TileIndex> tiles(by_tile.size());
  std::iota(tiles.begin(), tiles.end(), 0);
  summary.fullest_tiles = largest_first(tiles, top, [&](TileIndex tile) { return by_tile[tile]; });
  add_largest_tensors(summary, model, top);
  add_peak(summary, model, top);
  return summary;
}

}  // namespace pipefit
