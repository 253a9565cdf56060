#include "pipefit/profile/tile_peak.h"

#include <algorithm>
#include <cstdint>

#include "profile/events.h"
#include "profile/tile_loop.h"

namespace pipefit {
namespace {

/// A variable's life in positions, which number only the steps of interest.
struct LiveSpell {
  VariableId variable;
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

std::vector<LiveSpell> spells_within(const Profile& profile, std::span<const VariableId> variables,
                                     std::span<const StepRange> steps) {
  std::vector<LiveSpell> spells;
  if (steps.empty()) return spells;
  std::vector<std::uint32_t> steps_before{0};
  for (const StepRange range : steps) steps_before.push_back(steps_before.back() + range.end - range.begin);
  const auto position_of = [&](std::uint32_t step) {
    const auto range = std::ranges::upper_bound(steps, step, {}, &StepRange::end);
    const std::uint32_t inside = range != steps.end() && step > range->begin ? step - range->begin : 0;
    return steps_before[range - steps.begin()] + inside;
  };
  for (const VariableId id : variables) {
    const std::vector<StepRange>& live = profile.variables[id].live;
    for (auto range = std::ranges::upper_bound(live, steps.front().begin, {}, &StepRange::end);
         range != live.end() && range->begin < steps.back().end; ++range) {
      const LiveSpell spell{id, position_of(range->begin), position_of(range->end)};
      if (spell.begin >= spell.end) continue;
      if (!spells.empty() && spells.back().variable == id && spells.back().end >= spell.begin) {
        spells.back().end = std::max(spells.back().end, spell.end);
      } else {
        spells.push_back(spell);
      }
    }
  }
  return spells;
}

EventStream events_of(const Profile& profile, std::span<const LiveSpell> spells) {
  EventStream events;
  for (const auto& [id, begin, end] : spells) events.hold({begin, end}, profile.variables[id].bytes, id.index());
  return events;
}

template <typename Visit>
void for_each_tile_of(const Profile& profile, VariableId id, Visit visit) {
  const Variable& variable = profile.variables[id];
  if (profile.target.tiles == 1) {
    visit(TileIndex{0}, variable.bytes);
  } else {
    profile.tile_pool.for_each(variable.tiles, visit);
  }
}

PIPEFIT_TILE_LOOP void add_row_and_raise(const std::uint32_t* amount, std::size_t tiles, Bytes* __restrict live,
                                         Bytes* __restrict peak) {
  for (std::size_t tile = 0; tile < tiles; ++tile) {
    const Bytes now = live[tile] + amount[tile];
    live[tile] = now;
    peak[tile] = now > peak[tile] ? now : peak[tile];
  }
}

}  // namespace

std::vector<StepRange> merge_steps(std::vector<StepRange> ranges) {
  std::ranges::sort(ranges, {}, &StepRange::begin);
  std::vector<StepRange> merged;
  for (const StepRange range : ranges) {
    if (range.begin >= range.end) continue;
    if (!merged.empty() && merged.back().end >= range.begin) {
      merged.back().end = std::max(merged.back().end, range.end);
    } else {
      merged.push_back(range);
    }
  }
  return merged;
}

void accumulate_variable(const Profile& profile, VariableId variable, std::span<Bytes> totals, Bytes factor) {
  if (profile.target.tiles == 1) {
    totals[0] += factor * profile.variables[variable].bytes;
  } else {
    profile.tile_pool.accumulate(profile.variables[variable].tiles, totals, factor);
  }
}

void raise_to_peak(const Profile& profile, std::span<const VariableId> variables, std::span<const StepRange> steps,
                   std::span<Bytes> peak) {
  std::vector<Bytes> live(peak.size());
  events_of(profile, spells_within(profile, variables, steps))
      .sweep([&](const MemoryEvent& event, Bytes /*all_tiles*/) {
        const VariableId id(event.buffer);
        const TileSpan span = profile.variables[id].tiles;
        if (!event.allocates) {
          accumulate_variable(profile, id, live, -1);
        } else if (profile.target.tiles > 1 && span.first_tile == TileSpan::kDense) {
          add_row_and_raise(profile.tile_pool.amounts.data() + span.first_amount, span.size, live.data(), peak.data());
        } else {
          for_each_tile_of(profile, id, [&](TileIndex tile, Bytes bytes) {
            peak[tile] = std::max(peak[tile], live[tile] += bytes);
          });
        }
      });
}

BytesByRole roles_at_peak(const Profile& profile, std::span<const VariableId> variables,
                          std::span<const StepRange> steps) {
  const std::vector<LiveSpell> spells = spells_within(profile, variables, steps);
  std::vector<Bytes> live(profile.target.tiles);
  std::vector<Bytes> peak(profile.target.tiles);
  std::vector<std::uint32_t> peak_position(profile.target.tiles);
  events_of(profile, spells).sweep([&](const MemoryEvent& event, Bytes /*all_tiles*/) {
    const VariableId id(event.buffer);
    if (!event.allocates) {
      accumulate_variable(profile, id, live, -1);
      return;
    }
    for_each_tile_of(profile, id, [&](TileIndex tile, Bytes bytes) {
      live[tile] += bytes;
      peak_position[tile] = live[tile] > peak[tile] ? event.step : peak_position[tile];
      peak[tile] = std::max(peak[tile], live[tile]);
    });
  });
  BytesByRole roles;
  for (const LiveSpell& spell : spells) {
    Bytes at_peaks = 0;
    for_each_tile_of(profile, spell.variable, [&](TileIndex tile, Bytes bytes) {
      at_peaks += peak_position[tile] - spell.begin < spell.end - spell.begin ? bytes : 0;
    });
    roles[profile.variables[spell.variable].role] += at_peaks;
  }
  return roles;
}

}  // namespace pipefit
