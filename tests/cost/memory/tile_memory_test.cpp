#include "pipefit/stage/tile_memory.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "pipefit/solve/planner.h"

namespace pipefit {
namespace {

using Row = std::vector<std::uint32_t>;
using Totals = std::vector<Bytes>;

/// A variable with no intervals is always live.
VariableId add_variable(Profile& profile, const Row& bytes, std::vector<StepRange> live, Role role) {
  const TileSpan tiles = profile.tile_pool.add_dense(bytes);
  const bool always_live = live.empty();
  return profile.variables.add({.role = role,
                                .bytes = profile.tile_pool.sum(tiles),
                                .tiles = tiles,
                                .always_live = always_live,
                                .live = std::move(live)});
}

Profile empty_profile(std::uint32_t tiles) { return {.target = {.tiles = tiles}, .allocation = Allocation::fixed}; }

MemoryUse use_of(const Profile& profile, const std::vector<int>& operations, int in_flight = 1) {
  TileMemory memory(profile);
  for (const int index : operations) memory.add(std::vector{OperationId(index)});
  return memory.use(in_flight);
}

/// Three operations on three tiles. The first two share a vertex type and a weight, the last two a program.
Profile three_operations() {
  Profile profile = empty_profile(3);
  const auto row = [&](const Row& values) { return profile.tile_pool.add_dense(values); };
  const VertexTypeId add = profile.vertex_types.add({"Add", 8, row({100, 110, 120})});
  const ProgramId first = profile.programs.add({.control_code = row({4, 4, 4}), .vertices = {{add, row({2, 0, 1})}}});
  const ProgramId second = profile.programs.add({.vertices = {{add, row({1, 1, 0})}}});
  const ProgramId shared = profile.programs.add({.exchange_code = row({10, 20, 30})});
  const VariableId weight = add_variable(profile, {1000, 0, 500}, {}, Role::weights);
  const VariableId a = add_variable(profile, {50, 70, 0}, {{0, 2}}, Role::activations);
  const VariableId b = add_variable(profile, {5, 5, 200}, {{1, 3}}, Role::activations);
  const VariableId message = add_variable(profile, {60, 0, 1}, {{2, 3}}, Role::scratch);
  profile.variables[add_variable(profile, {7, 7, 7}, {}, Role::scratch)].every_stage = true;
  profile.operations.add({.inputs = {weight}, .outputs = {a}, .programs = {first}, .steps = {0, 1}});
  profile.operations.add({.inputs = {weight, a}, .outputs = {b}, .programs = {second, shared}, .steps = {1, 2}});
  profile.operations.add({.inputs = {b}, .touched = {message}, .programs = {shared}, .steps = {2, 3}});
  return profile;
}

TEST_CASE("one operation holds its code, its variables and the stack") {
  const MemoryUse use = use_of(three_operations(), {0});
  // control + state + vertex code + weight + a + stack
  CHECK(use.by_tile == Totals{4 + 16 + 100 + 1000 + 50 + 7, 4 + 70 + 7, 4 + 8 + 120 + 500 + 7});
  CHECK(use.fullest_tile == 1177);
}

TEST_CASE("shared code and weights count once, and each tile peaks at its own step") {
  const MemoryUse use = use_of(three_operations(), {0, 1, 2});
  CHECK(use.categories[Category::vertex_code] == 330);
  CHECK(use.categories[Category::vertex_state] == 40);
  CHECK(use.categories[Category::exchange_code] == 60);
  CHECK(use.categories[Category::control_code] == 12);
  // Tiles 0 and 2 peak at step 2 (65 and 201), tile 1 at step 1 (75).
  CHECK(use.categories[Category::variables] == 1500 + 21 + 65 + 75 + 201);
  CHECK(use.roles[Role::weights] == 1500);
  CHECK(use.roles[Role::activations] == 5 + 75 + 200);
  CHECK(use.roles[Role::scratch] == 21 + 61);
  CHECK(use.by_tile == Totals{1210, 224, 870});
  CHECK(use.total == 2304);
}

TEST_CASE("groups cost what their operations cost one by one, however they overlap or repeat") {
  const Profile profile = three_operations();
  const std::vector<std::vector<int>> groups = {{0, 1}, {0, 2}, {1, 2}, {0, 1, 2}, {0}, {1}};
  TileMemory memory(profile);
  for (const std::vector<int>& first : groups) {
    for (std::vector<int> all : groups) {
      memory.clear();
      for (const auto& group : {first, all}) memory.add(std::vector<OperationId>(group.begin(), group.end()));
      all.insert(all.end(), first.begin(), first.end());
      CHECK(memory.use() == use_of(profile, all));
    }
  }
}

TEST_CASE("a weight that two stages use counts in both") {
  const Profile profile = three_operations();
  CHECK(use_of(profile, {0}).roles[Role::weights] == 1500);
  CHECK(use_of(profile, {1, 2}).roles[Role::weights] == 1500);
  CHECK(use_of(profile, {2}).roles[Role::weights] == 0);
}

TEST_CASE("code that no program accounts for keeps its category in every stage") {
  Profile profile = three_operations();
  Variable& runtime = profile.variables[add_variable(profile, {3, 3, 3}, {}, Role::scratch)];
  runtime.category = Category::control_code;
  runtime.every_stage = true;
  CHECK(use_of(profile, {2}).categories[Category::control_code] == 9);
  CHECK(use_of(profile, {}).by_tile == Totals{10, 10, 10});

  TileMemory memory(profile);
  memory.add(std::vector{OperationId(0)});
  const auto rows = memory.by_category();
  CHECK(rows[static_cast<std::size_t>(Category::control_code)] == Totals{7, 7, 7});
  CHECK(rows[static_cast<std::size_t>(Category::variables)] == Totals{1057, 77, 507});
}

TEST_CASE("variables that meet only in another stage's steps do not add up") {
  Profile profile = empty_profile(2);
  const VariableId early = add_variable(profile, {10, 10}, {{0, 2}}, Role::activations);
  const VariableId late = add_variable(profile, {30, 1}, {{1, 3}}, Role::activations);
  profile.operations.add({.outputs = {early}, .steps = {0, 1}});
  profile.operations.add({.inputs = {early}, .outputs = {late}, .steps = {1, 2}});
  profile.operations.add({.inputs = {late}, .steps = {2, 3}});
  CHECK(use_of(profile, {0, 2}).by_tile == Totals{30, 10});
  CHECK(use_of(profile, {0, 1, 2}).by_tile == Totals{40, 11});
}

TEST_CASE("each further micro-batch adds the stash, but not a function's temporaries") {
  Profile profile = empty_profile(2);
  const VariableId kept = add_variable(profile, {100, 40}, {{0, 3}}, Role::activations);
  const VariableId temporary = add_variable(profile, {1, 2}, {{0, 1}, {2, 3}}, Role::scratch);
  profile.operations.add({.outputs = {kept}, .touched = {temporary}, .steps = {0, 1}});
  profile.operations.add({.steps = {1, 2}});
  profile.operations.add({.inputs = {kept}, .touched = {temporary}, .steps = {2, 3}, .phase = Phase::backward});
  const MemoryUse use = use_of(profile, {0, 2}, 3);
  CHECK(use.stash == 140);
  CHECK(use.by_tile == Totals{301, 122});
  CHECK(use.roles[Role::activations] == 420);
  CHECK(use_of(profile, {2}, 3).stash == 0);
}

constexpr std::uint32_t kRandomTiles = 9;
constexpr std::uint32_t kRandomSteps = 24;

/// Operations own two steps of every three, so some steps have no owner.
Profile random_profile(std::mt19937& random) {
  Profile profile = empty_profile(kRandomTiles);
  const auto below = [&](std::uint32_t limit) { return static_cast<std::uint32_t>(random() % limit); };
  for (int count = 0; count < 14; ++count) {
    std::vector<StepRange> live;
    for (std::uint32_t step = below(30); step < kRandomSteps; step = live.back().end + 1 + below(12)) {
      live.push_back({step, std::min(kRandomSteps, step + 1 + below(7))});
    }
    Row bytes(kRandomTiles);
    std::ranges::generate(bytes, [&] { return below(100); });
    Variable& variable = profile.variables[add_variable(profile, bytes, live, static_cast<Role>(below(kRoleCount)))];
    variable.every_stage = below(8) == 0;
    if (below(2) == 0) {
      std::vector<TileIndex> tiles(kRandomTiles);
      std::ranges::generate(tiles, [&] { return below(kRandomTiles); });
      variable.tiles = profile.tile_pool.add_sparse(tiles, bytes);
    }
  }
  for (std::uint32_t step = 0; step < kRandomSteps; step += 3) {
    profile.operations.add({.touched = {VariableId(below(14)), VariableId(below(14))}, .steps = {step, step + 2}});
  }
  return profile;
}

Totals count_step_by_step(const Profile& profile, const std::set<OperationId>& operations) {
  std::set<VariableId> held;
  for (const OperationId id : operations) {
    held.insert(profile.operations[id].touched.begin(), profile.operations[id].touched.end());
  }
  Totals peak(kRandomTiles);
  for (std::uint32_t step = 0; step < kRandomSteps; ++step) {
    if (step % 3 != 2 && !operations.contains(OperationId(step / 3))) continue;
    Totals now(kRandomTiles);
    for (const VariableId id : profile.variables.ids()) {
      const Variable& variable = profile.variables[id];
      const bool live = variable.always_live || std::ranges::any_of(variable.live, [&](StepRange range) {
                          return range.begin <= step && step < range.end;
                        });
      if (live && (variable.every_stage || held.contains(id))) profile.tile_pool.accumulate(variable.tiles, now);
    }
    for (std::uint32_t tile = 0; tile < kRandomTiles; ++tile) peak[tile] = std::max(peak[tile], now[tile]);
  }
  return peak;
}

TEST_CASE("growing a set in any order gives what a count at every step gives") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 100; ++trial) {
    const Profile profile = random_profile(random);
    TileMemory memory(profile);
    for (int round = 0; round < 2; ++round, memory.clear()) {
      std::vector<OperationId> order = all_operations(profile);
      std::ranges::shuffle(order, random);
      std::set<OperationId> added;
      for (const OperationId id : order) {
        added.insert(id);
        memory.add(std::vector{id});
        const MemoryUse use = memory.use();
        REQUIRE(use.by_tile == count_step_by_step(profile, added));
        REQUIRE(std::reduce(use.roles.values.begin(), use.roles.values.end()) == use.total);
        REQUIRE(memory.fullest_tile() == use.fullest_tile);
      }
    }
  }
}

/// The least fullest tile over all cuts of the operations from `first` on into `stages` runs.
Bytes best_by_trying_all(const Profile& profile, std::size_t first, int stages) {
  if (stages == 0) return first == profile.operations.size() ? 0 : kMaxBytes;
  Bytes best = kMaxBytes;
  std::set<OperationId> stage;
  for (std::size_t last = first; last < profile.operations.size(); ++last) {
    stage.insert(OperationId(last));
    const Bytes rest = best_by_trying_all(profile, last + 1, stages - 1);
    if (rest < best) best = std::min(best, std::max(rest, std::ranges::max(count_step_by_step(profile, stage))));
  }
  return best;
}

TEST_CASE("the optimal split is the best of all, fits whenever one does, and is never above the greedy one") {
  std::mt19937 random(4);
  for (int trial = 0; trial < 24; ++trial) {
    Profile profile = random_profile(random);
    for (const OperationId id : profile.operations.ids()) {
      profile.operations[id].scope = "layers/" + std::to_string(id.index());
    }
    const Problem problem = make_problem(profile, {}, {.regex = "layers/([0-9])"});
    REQUIRE(problem.layering.layers.size() == profile.operations.size());
    const int devices = 2 + (trial % 3);
    const Bytes best = best_by_trying_all(profile, 0, devices);
    const Plan optimal = make_plan(problem, {.devices = devices, .memory = {best}});
    CHECK(optimal.fits);
    CHECK(optimal.peak_memory == best);
    CHECK_FALSE(make_plan(problem, {.devices = devices, .memory = {best - 1}}).fits);
    for (const Bytes memory : {best, best * 3 / 2, best * 3}) {
      CHECK(make_plan(problem, {.devices = devices, .memory = {memory}, .solver = Solver::greedy}).peak_memory >= best);
    }
  }
}

}  // namespace
}  // namespace pipefit
