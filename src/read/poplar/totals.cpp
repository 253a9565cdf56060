#include "read/poplar/totals.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "pipefit/core/error.h"
#include "pipefit/core/log.h"
#include "pipefit/profile/tile_code.h"
#include "pipefit/profile/tile_peak.h"

namespace pipefit::poplar {
namespace {

constexpr Bytes kLargestTile = Bytes{1} << 38U;

struct LiveBytes {
  std::vector<Bytes> always;
  std::vector<Bytes> peak;  // Of the other variables.
};

LiveBytes count_live_bytes(const Profile& profile, bool only_every_stage) {
  LiveBytes live{std::vector<Bytes>(profile.target.tiles), std::vector<Bytes>(profile.target.tiles)};
  std::vector<VariableId> transient;
  for (const VariableId id : profile.variables.ids()) {
    if (only_every_stage && !profile.variables[id].every_stage) continue;
    if (profile.variables[id].always_live) {
      accumulate_variable(profile, id, live.always);
    } else {
      transient.push_back(id);
    }
  }
  const StepRange all_steps{0, std::numeric_limits<std::uint32_t>::max()};
  raise_to_peak(profile, transient, {&all_steps, 1}, live.peak);
  return live;
}

void compare_with_compiler(Profile& profile, std::string_view what, std::span<const Bytes> counted,
                           std::span<const Bytes> reported) {
  const auto first = std::ranges::mismatch(counted, reported);
  if (first.in1 == counted.end()) return;
  std::size_t differing = 0;
  for (std::size_t tile = 0; tile < counted.size(); ++tile) differing += counted[tile] != reported[tile] ? 1 : 0;
  add_warning(profile, {"poplar_totals_differ",
                        {what, differing, counted.size(), first.in1 - counted.begin(), *first.in1, *first.in2}});
}

void add_gap_notes(Profile& profile) {
  const TileTotals& totals = profile.tile_totals;
  const Bytes capacity = profile.target.bytes_per_tile.value_or(kMaxBytes);
  Bytes widest = 0;
  std::size_t overflowing = 0;
  for (std::size_t tile = 0; tile < totals.live.size(); ++tile) {
    widest = std::max(widest, totals.with_gaps[tile] - totals.live[tile]);
    overflowing += totals.total[tile] <= capacity && totals.with_gaps[tile] > capacity ? 1 : 0;
  }
  profile.coded_notes.push_back({"poplar_gaps", {widest}});
  if (overflowing > 0) {
    profile.coded_notes.push_back({"poplar_gaps_overflow", {overflowing, totals.live.size()}});
  }
}

}  // namespace

void add_warning(Profile& profile, const Note& warning) {
  log_warning(in_words(warning));
  profile.coded_notes.push_back(warning);
}

void read_and_check_totals(const Database& database, const MergedVariables& variables, Profile& profile) {
  const std::uint32_t tiles = profile.target.tiles;
  LiveBytes counted = count_live_bytes(profile, false);
  for (const std::vector<Bytes>& code : variables.code) {
    std::ranges::transform(counted.always, code, counted.always.begin(), std::plus{});
  }

  TileTotals& totals = profile.tile_totals;
  for (auto* column : {&totals.live, &totals.total, &totals.with_gaps, &totals.always_live}) column->assign(tiles, -1);
  std::vector<Bytes> peak(tiles);
  const auto add_row = [&](const Row& row) {
    const auto tile = static_cast<std::size_t>(row.number(0, tiles - 1));
    totals.total[tile] = row.number(1, kLargestTile);
    totals.with_gaps[tile] = row.number(2, kLargestTile);
    totals.always_live[tile] = row.number(3, kLargestTile);
    peak[tile] = row.is_null(4) ? counted.peak[tile] : row.number(4, kLargestTile);  // The schema lets it be absent.
    totals.live[tile] = totals.always_live[tile] + peak[tile];
  };
  database.scan("memory_by_tile", "tile, total, total_including_gaps, always_live_bytes, not_always_live_max_bytes",
                add_row);
  if (const auto missing = std::ranges::find(totals.live, -1); missing != totals.live.end()) {
    throw Error(fmt::format("table memory_by_tile has no row for tile {}", missing - totals.live.begin()));
  }
  profile.reported_peak = std::ranges::max(totals.live);

  const std::size_t notes = profile.coded_notes.size();
  compare_with_compiler(profile, "always-live", counted.always, totals.always_live);
  compare_with_compiler(profile, "peak", counted.peak, peak);
  if (profile.coded_notes.size() == notes) {
    profile.coded_notes.push_back({"poplar_totals_agree", {tiles}});
  }
}

void add_common_costs(const MergedVariables& variables, Profile& profile) {
  TileCode owned(profile);
  for (const Operation& operation : profile.operations) {
    for (const ProgramId program : operation.programs) owned.add(program);
  }
  for (std::size_t index = 1; index < kCategoryCount; ++index) {
    const auto category = static_cast<Category>(index);
    std::vector<std::uint32_t> rest(profile.target.tiles);
    std::ranges::transform(variables.code[index], owned.by_tile(category), rest.begin(), [](Bytes all, Bytes part) {
      if (part < 0 || part > kLargestTile || !std::in_range<std::uint32_t>(all)) {
        throw Error("a tile has an impossible amount of code");
      }
      return static_cast<std::uint32_t>(std::max<Bytes>(all - part, 0));
    });
    const TileSpan span = store_by_tile(profile.tile_pool, rest);
    if (span.size == 0) continue;
    profile.variables.add({.name = fmt::format("({} of no operation)", name_of(category)),
                           .role = Role::scratch,
                           .category = category,
                           .bytes = profile.tile_pool.sum(span),
                           .tiles = span,
                           .always_live = true,
                           .every_stage = true});
  }
  LiveBytes common = count_live_bytes(profile, true);
  std::ranges::transform(common.always, common.peak, common.always.begin(), std::plus{});
  profile.coded_notes.push_back({"poplar_common_memory", {std::ranges::max(common.always)}});
  add_gap_notes(profile);
}

}  // namespace pipefit::poplar
