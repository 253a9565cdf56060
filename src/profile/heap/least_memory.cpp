#include "profile/heap/least_memory.h"

#include <algorithm>
#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <iterator>
#include <map>
#include <utility>

#include "profile/heap/layout.h"
#include "profile/heap/schedulers.h"

namespace pipefit::heap {
namespace {

using VariableSet = boost::unordered_flat_set<VariableId, std::hash<VariableId>>;

/// The argument that an operation's output is written over, if any.
VariableId donor_of(const Profile& profile, const DataFlow& flow, VariableId output) {
  const VariableId storage = profile.variables[output].storage;
  return storage.valid() && !is_view(profile, output) && !flow.producer(storage).valid() ? storage : VariableId{};
}

/// A stage's steps as XLA's instructions.
class StageComputation {
 public:
  struct Donation {
    std::uint32_t update = 0;  ///< The instruction that overwrites the argument.
    std::uint32_t source = 0;  ///< The one whose result the readers take: the argument, or its copy.
  };

  StageComputation(const Profile& profile, const DataFlow& flow, const OperationSet& set, std::span<const Step> steps,
                   const VariableSet& copied)
      : profile_(profile), flow_(flow), set_(set), copied_(copied) {
    for (const Step& step : steps) {
      if (step.kind == Step::Kind::dropped_copy) {
        const std::uint32_t source = instruction_of(step.inputs.front());
        instruction_ids_[profile.operations[step.operation].outputs.front()] = source;
      } else {
        add_step(step);
      }
    }
    add_root();
  }

  [[nodiscard]] const Computation& computation() const { return computation_; }
  [[nodiscard]] const std::map<VariableId, Donation>& donations() const { return donations_; }
  /// Null for an instruction that is no step.
  [[nodiscard]] const Step* step_of(std::uint32_t id) const { return steps_[id]; }

  /// The instructions that read a donated argument or a view of it.
  [[nodiscard]] Indices readers_of(const Donation& donation) const {
    Indices readers = computation_.instructions[donation.source].users;
    const Indices& arrays = computation_.instructions[donation.source].arrays;
    for (std::size_t next = 0; next < readers.size(); ++next) {
      const Computation::Instruction& reader = computation_.instructions[readers[next]];
      if (reader.arrays == arrays) readers.insert(readers.end(), reader.users.begin(), reader.users.end());
    }
    const auto root = static_cast<std::uint32_t>(computation_.instructions.size() - 1);
    readers.erase(std::ranges::remove(readers, root).begin(), readers.end());
    return readers;
  }

 private:
  using Kind = Computation::Instruction::Kind;

  std::uint32_t add(Computation::Instruction instruction, const Indices& operands, const Step* step = nullptr) {
    const auto id = static_cast<std::uint32_t>(computation_.instructions.size());
    for (const std::uint32_t operand : operands) {
      Indices& users = computation_.instructions[operand].users;
      if (!users.empty() && users.back() == id) continue;
      users.push_back(id);
      instruction.operands.push_back(operand);
    }
    computation_.instructions.push_back(std::move(instruction));
    steps_.push_back(step);
    return id;
  }

  /// An array of the instruction that is added next.
  std::uint32_t add_array(VariableId id) {
    const Variable& variable = profile_.variables[id];
    computation_.arrays.push_back({.bytes = variable.space == 0 ? variable.bytes : 0,
                                   .maker = static_cast<std::uint32_t>(computation_.instructions.size())});
    return static_cast<std::uint32_t>(computation_.arrays.size() - 1);
  }

  /// What no step has made is an argument.
  std::uint32_t instruction_of(VariableId variable) {
    if (const auto known = instruction_ids_.find(variable); known != instruction_ids_.end()) return known->second;
    std::uint32_t id = add({.kind = Kind::argument, .arrays = {add_array(variable)}}, {});
    computation_.arrays.back().stays = true;
    if (copied_.contains(variable)) id = add({.name = "copy", .arrays = {add_array(variable)}}, {id});
    return instruction_ids_[variable] = id;
  }

  void add_step(const Step& step) {
    const Operation& operation = profile_.operations[step.operation];
    Indices operands;
    for (const VariableId input : step.inputs) operands.push_back(instruction_of(input));
    Indices overwritten;
    for (const VariableId output : operation.outputs) overwritten.push_back(array_under(output));

    Computation::Instruction instruction{.name = operation.name};
    for (std::size_t index = 0; index < operation.outputs.size(); ++index) {
      if (!is_view(profile_, operation.outputs[index])) {
        instruction.arrays.push_back(add_array(operation.outputs[index]));
        computation_.arrays.back().overwrites = overwritten[index];
      } else if (!operands.empty()) {
        instruction.arrays = computation_.instructions[operands.front()].arrays;
      }
    }
    instruction.is_scalar = operation.outputs.size() == 1 && profile_.variables[operation.outputs[0]].elements == 1;
    const std::uint32_t id = add(std::move(instruction), operands, &step);
    for (std::size_t index = 0; index < operation.outputs.size(); ++index) add_output(operation, index, id);
  }

  std::uint32_t array_under(VariableId output) {
    const VariableId storage = profile_.variables[output].storage;
    if (!donor_of(profile_, flow_, output).valid() && !instruction_ids_.contains(storage)) return kNoBuffer;
    const std::uint32_t holder = instruction_of(storage);
    const Indices& arrays = computation_.instructions[holder].arrays;
    return arrays.empty() ? kNoBuffer : arrays.front();
  }

  void add_output(const Operation& operation, std::size_t index, std::uint32_t maker) {
    const VariableId output = operation.outputs[index];
    if (const VariableId donor = donor_of(profile_, flow_, output); donor.valid()) {
      const std::uint32_t source = instruction_of(donor);
      donations_[donor] = {.update = maker, .source = source};
      const std::uint32_t argument = copied_.contains(donor) ? source - 1 : source;  // Its copy follows it.
      computation_.arrays[computation_.instructions[argument].arrays.front()].stays = false;
    }
    const bool leaves = profile_.variables[output].is_result || !set_.contains_all(flow_.consumers(output));
    std::uint32_t id = maker;
    if (const Indices& arrays = computation_.instructions[maker].arrays; arrays.size() > 1 && index < arrays.size()) {
      if (!leaves && flow_.consumers(output).empty()) return;  // Such as a library's workspace.
      id = add({.kind = Kind::tuple_element, .name = "get-tuple-element", .arrays = {arrays[index]}}, {maker});
    }
    instruction_ids_[output] = id;
    if (!leaves) return;
    const VariableId root = flow_.root(output);
    results_.emplace_back(flow_.producer(root).valid() ? output : root, id);
    for (const std::uint32_t array : computation_.instructions[id].arrays) computation_.arrays[array].stays = true;
  }

  /// State is returned in the order in which it was passed, and the other results follow.
  void add_root() {
    std::ranges::sort(results_);
    Indices operands;
    for (const auto& [rank, id] : results_) operands.push_back(id);
    for (std::uint32_t id = 0; id < computation_.instructions.size(); ++id) {
      if (computation_.instructions[id].users.empty()) operands.push_back(id);
    }
    add({}, operands);
  }

  const Profile& profile_;
  const DataFlow& flow_;
  const OperationSet& set_;
  const VariableSet& copied_;
  Computation computation_;
  std::vector<const Step*> steps_;
  boost::unordered_flat_map<VariableId, std::uint32_t, std::hash<VariableId>> instruction_ids_;
  std::map<VariableId, Donation> donations_;
  std::vector<std::pair<VariableId, std::uint32_t>> results_;
};

/// The copies of donated arguments that the whole program kept were for its own schedule.
void drop_copies(const Profile& profile, const DataFlow& flow, const OperationSet& set, std::span<Step> steps) {
  VariableSet donated;
  for (const Step& step : steps) {
    for (const VariableId output : profile.operations[step.operation].outputs) {
      donated.insert(donor_of(profile, flow, output));
    }
  }
  for (Step& step : steps) {
    const Operation& operation = profile.operations[step.operation];
    if (operation.type != "copy" || step.inputs.size() != 1 || operation.outputs.size() != 1) continue;
    const Variable& source = profile.variables[step.inputs.front()];
    const Variable& copy = profile.variables[operation.outputs.front()];
    const auto is_overwritten = [&](OperationId reader) {
      return std::ranges::any_of(profile.operations[reader].outputs, [&](VariableId output) {
        return !is_view(profile, output) && profile.variables[output].storage == operation.outputs.front();
      });
    };
    const auto readers = flow.consumers(operation.outputs.front());
    if (donated.contains(step.inputs.front()) && copy.bytes == source.bytes && copy.space == source.space &&
        !copy.is_result && !copy.storage.valid() && set.contains_all(readers) &&
        std::ranges::none_of(readers, is_overwritten)) {
      step.kind = Step::Kind::dropped_copy;
    }
  }
}

/// The donated arguments with a reader that their update does not depend on.
VariableSet read_beside_update(const StageComputation& stage) {
  constexpr std::size_t kBatch = 64;  // Updates whose ancestors are marked in one pass, a bit for each.
  std::vector<std::pair<VariableId, StageComputation::Donation>> shared;
  for (const auto& [argument, donation] : stage.donations()) {
    if (stage.readers_of(donation) != Indices{donation.update}) shared.emplace_back(argument, donation);
  }
  const auto& instructions = stage.computation().instructions;
  VariableSet found;
  for (std::size_t first = 0; first < shared.size(); first += kBatch) {
    const auto batch = std::span(shared).subspan(first, std::min(kBatch, shared.size() - first));
    std::vector<std::uint64_t> leads_to(instructions.size());
    for (std::size_t bit = 0; bit < batch.size(); ++bit) leads_to[batch[bit].second.update] |= std::uint64_t{1} << bit;
    for (std::size_t id = instructions.size(); id-- > 0;) {
      for (const std::uint32_t operand : instructions[id].operands) leads_to[operand] |= leads_to[id];
    }
    for (std::size_t bit = 0; bit < batch.size(); ++bit) {
      const auto is_beside = [&](std::uint32_t reader) { return ((leads_to[reader] >> bit) & 1U) == 0; };
      if (std::ranges::any_of(stage.readers_of(batch[bit].second), is_beside)) found.insert(batch[bit].first);
    }
  }
  return found;
}

}  // namespace

std::vector<Step> in_least_memory_order(const Profile& profile, const DataFlow& flow, const OperationSet& set,
                                        std::vector<Step> steps) {
  drop_copies(profile, flow, set, steps);
  const VariableSet copied = read_beside_update(StageComputation(profile, flow, set, steps, {}));
  const StageComputation stage(profile, flow, set, steps, copied);
  const std::vector<std::uint32_t> order = least_memory_order(stage.computation());
  std::vector<std::size_t> position(order.size());
  for (std::size_t at = 0; at < order.size(); ++at) position[order[at]] = at;

  std::vector<VariableId> kept_copy_of(order.size());
  for (const auto& [argument, donation] : stage.donations()) {
    const auto is_late = [&](std::uint32_t reader) { return position[reader] > position[donation.update]; };
    if (std::ranges::any_of(stage.readers_of(donation), is_late)) kept_copy_of[donation.source] = argument;
  }
  std::vector<Step> schedule;
  std::ranges::copy_if(steps, std::back_inserter(schedule),
                       [](const Step& step) { return step.kind == Step::Kind::dropped_copy; });
  for (const std::uint32_t id : order) {
    if (kept_copy_of[id].valid()) schedule.push_back({.inputs = {kept_copy_of[id]}, .kind = Step::Kind::added_copy});
    if (stage.step_of(id) != nullptr) schedule.push_back(*stage.step_of(id));
  }
  return schedule;
}

}  // namespace pipefit::heap
