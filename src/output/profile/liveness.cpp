#include "output/profile/liveness.h"

#include <algorithm>
#include <functional>

#include "pipefit/profile/tile_code.h"
#include "profile/events.h"

namespace pipefit {
namespace {

Bytes bytes_on_tile(const Profile& profile, const Variable& variable, TileIndex tile) {
  if (profile.target.tiles == 1) return variable.bytes;
  Bytes bytes = 0;
  profile.tile_pool.for_each(variable.tiles,
                             [&](TileIndex on, std::uint32_t amount) { bytes += on == tile ? amount : 0; });
  return bytes;
}

BytesByCategory code_on_tile(const Profile& profile, TileIndex tile) {
  BytesByCategory bytes;
  if (profile.programs.empty()) return bytes;
  TileCode code(profile);
  for (const Operation& operation : profile.operations) {
    for (const ProgramId id : operation.programs) code.add(id);
  }
  for (std::size_t index = 1; index < kCategoryCount; ++index) {
    bytes.values.at(index) = code.by_tile(static_cast<Category>(index))[tile];
  }
  return bytes;
}

}  // namespace

TileHistory tile_history(const Profile& profile, TileIndex tile) {
  TileHistory history{.tile = tile, .code = code_on_tile(profile, tile)};
  for (const Operation& operation : profile.operations) history.steps = std::max(history.steps, operation.steps.end);
  EventStream events;
  for (const VariableId id : profile.variables.ids()) {
    const Variable& variable = profile.variables[id];
    if (variable.space != 0 || is_view(variable) || (!variable.always_live && variable.live.empty())) continue;
    const Bytes bytes = bytes_on_tile(profile, variable, tile);
    if (bytes == 0) continue;
    history.residents.push_back({id, bytes});
    if (variable.always_live) {
      history.peak_bytes += bytes;
      continue;
    }
    for (const StepRange range : variable.live) {
      events.hold(range, bytes);
      history.steps = std::max(history.steps, range.end);
    }
  }
  std::ranges::stable_sort(history.residents, std::greater{}, &Resident::bytes);
  const MemoryPeak peak = events.peak();
  history.peak_bytes += peak.bytes;
  history.peak_step = peak.step;
  return history;
}

std::vector<StepRange> live_ranges(const Variable& variable, const TileHistory& history) {
  return variable.always_live ? std::vector<StepRange>{{0, history.steps}} : variable.live;
}

bool is_live(const Variable& variable, std::uint32_t step) {
  return variable.always_live ||
         std::ranges::any_of(variable.live, [&](StepRange range) { return covers(range, step); });
}

OperationId operation_at(const Profile& profile, std::uint32_t step) {
  OperationId found;
  for (const OperationId id : profile.operations.ids()) {
    if (covers(profile.operations[id].steps, step)) found = id;
  }
  return found;
}

}  // namespace pipefit
