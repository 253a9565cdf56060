#include "pipefit/stage/tile_memory.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pipefit/profile/tile_code.h"
#include "pipefit/profile/tile_peak.h"

namespace pipefit {
namespace {

constexpr std::uint32_t kAfterAllSteps = std::numeric_limits<std::uint32_t>::max();

std::vector<StepRange> steps_of_no_operation(const Profile& profile) {
  std::vector<StepRange> owned;
  owned.reserve(profile.operations.size());
  for (const Operation& operation : profile.operations) owned.push_back(operation.steps);
  std::vector<StepRange> gaps;
  std::uint32_t next = 0;
  for (const StepRange range : merge_steps(std::move(owned))) {
    if (next < range.begin) gaps.push_back({next, range.begin});
    next = range.end;
  }
  if (next < kAfterAllSteps) gaps.push_back({next, kAfterAllSteps});
  return gaps;
}

/// Of two lists of merged ranges.
std::vector<StepRange> common_steps(std::span<const StepRange> left, std::span<const StepRange> right) {
  std::vector<StepRange> common;
  while (!left.empty() && !right.empty()) {
    const StepRange both{std::max(left[0].begin, right[0].begin), std::min(left[0].end, right[0].end)};
    if (both.begin < both.end) common.push_back(both);
    auto& exhausted = left[0].end < right[0].end ? left : right;
    exhausted = exhausted.subspan(1);
  }
  return common;
}

}  // namespace

struct TileMemory::State {
  /// How the set uses one variable.
  struct VariableUse {
    bool held = false;
    bool stashed = false;
    std::uint32_t forward_end = 0;
    std::uint32_t backward_begin = kAfterAllSteps;
  };

  /// The code that only these operations run.
  struct GroupCode {
    std::vector<OperationId> operations;
    TileCode code;
  };

  explicit State(const Profile& source)
      : profile(source),
        unowned_steps(steps_of_no_operation(source)),
        code(source),
        holders(source.programs.size()),
        uses(source.variables.size()) {
    for (const VariableId id : profile.variables.ids()) {
      if (profile.variables[id].every_stage) every_stage.push_back(id);
    }
    for (const Operation& operation : profile.operations) {
      for (const ProgramId id : operation.programs) ++holders[id];
    }
    reset();
  }

  void reset() {
    code.clear();
    for (const VariableId id : constant) uses[id] = {};
    for (const VariableId id : transient) uses[id] = {};
    constant.clear();
    transient.clear();
    for (auto* row : {&constant_bytes, &peak_bytes, &stash_bytes}) row->assign(profile.target.tiles, 0);
    stash_roles = {};
    steps = unowned_steps;
    changed_steps.clear();
    for (const VariableId id : every_stage) hold(id);
  }

  void hold(VariableId id) {
    const Variable& variable = profile.variables[id];
    if (variable.space != 0 || variable.storage.valid() || std::exchange(uses[id].held, true)) return;
    if (variable.always_live || variable.category != Category::variables) {
      constant.push_back(id);
      accumulate_variable(profile, id, constant_bytes);
    } else {
      transient.push_back(id);
      changed_steps.insert(changed_steps.end(), variable.live.begin(), variable.live.end());
    }
  }

  /// A function's temporaries are used in both passes too, but die between its calls.
  void stash_if_kept(VariableId id, const Operation& operation) {
    VariableUse& use = uses[id];
    if (!use.held || use.stashed) return;
    if (operation.phase == Phase::forward) use.forward_end = std::max(use.forward_end, operation.steps.end);
    if (operation.phase == Phase::backward) use.backward_begin = std::min(use.backward_begin, operation.steps.begin);
    if (use.backward_begin == kAfterAllSteps) return;
    const Variable& variable = profile.variables[id];
    if (variable.role == Role::weights || variable.role == Role::gradients || variable.role == Role::optimizer_state) {
      return;
    }
    use.stashed = std::ranges::any_of(
        variable.live, [&](StepRange live) { return live.begin < use.forward_end && live.end > use.backward_begin; });
    if (!use.stashed) return;
    accumulate_variable(profile, id, stash_bytes);
    stash_roles[variable.role] += variable.bytes;
  }

  /// A solver adds each layer to many stages, so the hundreds of rows of its programs are summed only once.
  void add_own_code(std::span<const OperationId> operations) {
    auto known = group_code.find(operations.front());
    if (known == group_code.end()) {
      GroupCode group{{operations.begin(), operations.end()}, TileCode(profile)};
      for (const OperationId operation : operations) {
        for (const ProgramId id : profile.operations[operation].programs) {
          if (holders[id] == 1) group.code.add(id);
        }
      }
      known = group_code.emplace(operations.front(), std::move(group)).first;
    }
    if (std::ranges::equal(known->second.operations, operations)) code.add(known->second.code);
  }

  void add(const Operation& operation) {
    for (const ProgramId id : operation.programs) code.add(id);
    for (const auto* list : {&operation.inputs, &operation.outputs, &operation.touched}) {
      for (const VariableId id : *list) {
        hold(id);
        stash_if_kept(id, operation);
      }
    }
    steps.push_back(operation.steps);
    changed_steps.push_back(operation.steps);
  }

  std::vector<Bytes> by_tile(int in_flight) {
    if (!changed_steps.empty()) {
      steps = merge_steps(std::move(steps));
      raise_to_peak(profile, transient, common_steps(steps, merge_steps(std::exchange(changed_steps, {}))), peak_bytes);
    }
    std::vector<Bytes> totals = constant_bytes;
    const auto add_row = [&](std::span<const Bytes> row) {
      std::ranges::transform(totals, row, totals.begin(), std::plus{});
    };
    add_row(peak_bytes);
    for (std::size_t category = 1; category < kCategoryCount; ++category) {
      add_row(code.by_tile(static_cast<Category>(category)));
    }
    if (in_flight > 1) {
      std::ranges::transform(totals, stash_bytes, totals.begin(), [&](Bytes total, Bytes stash) {
        return checked_add(total, checked_multiply(stash, in_flight - 1));
      });
    }
    return totals;
  }

  const Profile& profile;
  std::vector<VariableId> every_stage;
  std::vector<StepRange> unowned_steps;

  TileCode code;
  IdVector<ProgramId, std::uint32_t> holders;
  std::unordered_map<OperationId, GroupCode> group_code;  // By a group's first operation.
  IdVector<VariableId, VariableUse> uses;
  std::vector<VariableId> constant;  // Held at every step.
  std::vector<VariableId> transient;
  std::vector<StepRange> steps;
  std::vector<StepRange> changed_steps;  // Since peak_bytes was last brought up to date.
  std::vector<Bytes> constant_bytes;
  std::vector<Bytes> peak_bytes;
  std::vector<Bytes> stash_bytes;
  BytesByRole stash_roles;
};

TileMemory::TileMemory(const Profile& profile) : state_(std::make_unique<State>(profile)) {}

TileMemory::~TileMemory() = default;

void TileMemory::clear() { state_->reset(); }

void TileMemory::add(std::span<const OperationId> operations) {
  if (operations.size() > 1) state_->add_own_code(operations);
  for (const OperationId id : operations) state_->add(state_->profile.operations[id]);
}

Bytes TileMemory::fullest_tile(int in_flight) { return std::ranges::max(state_->by_tile(in_flight)); }

std::array<std::vector<Bytes>, kCategoryCount> TileMemory::by_category(int in_flight) {
  std::array<std::vector<Bytes>, kCategoryCount> rows;
  std::vector<Bytes>& variables = rows[static_cast<std::size_t>(Category::variables)];
  variables = state_->by_tile(in_flight);
  for (std::size_t index = 1; index < kCategoryCount; ++index) {
    const auto category = static_cast<Category>(index);
    rows[index].assign(state_->code.by_tile(category).begin(), state_->code.by_tile(category).end());
    for (const VariableId id : state_->constant) {
      if (state_->profile.variables[id].category == category) accumulate_variable(state_->profile, id, rows[index]);
    }
    std::ranges::transform(variables, rows[index], variables.begin(), std::minus{});
  }
  return rows;
}

MemoryUse TileMemory::use(int in_flight) {
  const Profile& profile = state_->profile;
  const auto sum = [](const auto& row) { return std::accumulate(row.begin(), row.end(), Bytes{0}); };
  MemoryUse use;
  use.by_tile = state_->by_tile(in_flight);
  use.total = sum(use.by_tile);
  use.fullest_tile = std::ranges::max(use.by_tile);
  use.stash = sum(state_->stash_bytes);
  use.roles = roles_at_peak(profile, state_->transient, state_->steps);
  for (std::size_t role = 0; role < kRoleCount; ++role) {
    use.roles.values[role] += checked_multiply(state_->stash_roles.values[role], std::max(in_flight - 1, 0));
  }
  for (std::size_t category = 0; category < kCategoryCount; ++category) {
    use.categories.values[category] = sum(state_->code.by_tile(static_cast<Category>(category)));
  }
  for (const VariableId id : state_->constant) {
    const Variable& variable = profile.variables[id];
    (variable.category == Category::variables ? use.roles[variable.role] : use.categories[variable.category]) +=
        variable.bytes;
  }
  use.categories[Category::variables] = sum(use.roles.values);
  if (profile.target.tiles == 1) use.by_tile.clear();
  return use;
}

}  // namespace pipefit
