#include "read/xla/build_profile.h"

#include <algorithm>
#include <map>

#include "pipefit/core/text.h"
#include "profile/heap/layout.h"
#include "read/xla/unroll.h"

namespace pipefit::xla {
namespace {

/// One memory space, in the terms of JAX's `memory_analysis()`.
struct Totals {
  Bytes arguments = 0;
  Bytes outputs = 0;
  Bytes aliases = 0;  ///< Counted in both of the above.
  Bytes temporaries = 0;
  Bytes constants = 0;
  Bytes thread_local_bytes = 0;
  Bytes all = 0;

  void add(const BufferAllocation& allocation) {
    all = checked_add(all, allocation.bytes);
    if (all > kMaxBytes) throw_size_overflow();
    if (allocation.is_parameter) arguments += allocation.bytes;
    if (allocation.is_output) outputs += allocation.bytes;
    if (allocation.is_parameter && allocation.is_output) aliases += allocation.bytes;
    if (allocation.is_temporary()) temporaries += allocation.bytes;
    if (allocation.is_constant) constants += allocation.bytes;
    if (allocation.is_thread_local) thread_local_bytes += allocation.bytes;
  }
};

using TotalsBySpace = std::map<std::uint8_t, Totals>;

TotalsBySpace assigned_totals(const Assignment& assignment, Spaces& spaces) {
  TotalsBySpace totals;
  for (const BufferAllocation& allocation : assignment.allocations) {
    totals[spaces.index_of(allocation.color)].add(allocation);
  }
  return totals;
}

/// `rolled` has each loop's body once, as the compiler sees it.
TotalsBySpace estimated_totals(const Module& module, const Flow& flow, const Profile& rolled, Spaces& spaces) {
  std::vector<bool> is_output(flow.values.size());
  for (auto id = static_cast<ValueId>(flow.values.size()); id-- > 0;) {
    const Value& value = flow.values[id];
    if (!value.is_result && !is_output[id]) continue;
    // A result lies where the first link of its chain of updates does, which may be a donated argument.
    is_output[id] = value.base == kNone;
    if (value.base != kNone) is_output[value.base] = true;
  }
  TotalsBySpace totals;
  for (ValueId id = 0; id < flow.values.size(); ++id) {
    const Value& value = flow.values[id];
    const BufferAllocation allocation{.bytes = module.shapes[value.shape].bytes,
                                      .is_parameter = value.kind == Value::Kind::kParameter,
                                      .is_output = is_output[id],
                                      .is_constant = value.kind == Value::Kind::kConstant && !is_output[id]};
    if (!allocation.is_temporary()) totals[spaces.index_of(value)].add(allocation);
  }
  const Computation& entry = module.computations[module.entry];
  for (InstructionId id = entry.first; id < entry.end; ++id) {
    const BufferAllocation table{.bytes = module.shape_of(id).bytes,
                                 .is_parameter = module.instructions[id].opcode == Opcode::kParameter,
                                 .is_output = id == entry.root};
    if (module.shape_of(id).is_tuple() && !table.is_temporary()) totals[0].add(table);
  }
  const StageOrder order = is_ordered_for_memory(module) ? StageOrder::least_memory : StageOrder::as_whole;
  const DataFlow data_flow(rolled);
  const std::vector<OperationId> operations = all_operations(rolled);
  for (std::size_t index = 0; index < spaces.names().size(); ++index) {
    const auto space = static_cast<std::uint8_t>(index);
    totals[space].add({.bytes = heap::lay_out(rolled, data_flow, operations, order, space).temporaries});
  }
  return totals;
}

void add_figures(Profile& profile, TotalsBySpace totals) {
  const Totals device = totals[0];
  profile.reported_peak = device.all;
  const auto add = [&profile](const char* group, const std::string& name, Bytes bytes) {
    profile.figures.push_back({.group = group, .name = name, .bytes = bytes, .origin = profile.origin});
  };
  add("xla", "arguments", device.arguments);
  add("xla", "outputs", device.outputs);
  add("xla", "aliases", device.aliases);
  add("xla", "temporaries", device.temporaries);
  add("xla", "constants", device.constants);
  add("xla", "thread_local", device.thread_local_bytes);
  for (const auto& [space, total] : totals) add("spaces", profile.spaces[space], total.all);
  if (totals.size() > 1) profile.coded_notes.push_back({"other_memory_spaces"});
}

void add_notes(Profile& profile, const Compiled& compiled, const Flow& flow, const Scans& scans) {
  const Module& module = compiled.module;
  if (!compiled.assignment) {
    profile.coded_notes.push_back(module.is_scheduled ? Note{"no_buffer_assignment"} : Note{"module_not_compiled"});
  }
  if (module.partitions > 1) {
    profile.coded_notes.push_back(
        {"program_is_sharded",
         {module.partitions, module.is_scheduled ? "figures are for one" : "it is not yet divided"}});
  }
  for (const Stack& stack : scans.stacks) {
    profile.coded_notes.push_back({"scan_unrolled", {stack.scope, stack.layers}});
  }
  if (std::ranges::any_of(flow.loops, [](const Loop& loop) { return loop.trips == Instruction::kUnknown; })) {
    profile.coded_notes.push_back({"trip_count_unknown"});
  }
  if (std::ranges::all_of(module.instructions, [](const Instruction& each) { return each.op_name.empty(); })) {
    profile.coded_notes.push_back({"no_op_names"});
  }
}

std::string fingerprint(const Module& module, const Flow& flow, const PhasesAndRoles& meaning) {
  StableHash hash;
  hash.add(module.name);
  for (ValueId id = 0; id < flow.values.size(); ++id) {
    if (meaning.weights[id] != id) continue;
    hash.add(module.instructions[flow.values[id].instruction].op_name).add(module.shapes[flow.values[id].shape].count);
  }
  return hash.hex();
}

}  // namespace

SizedModel build_profile(const Compiled& compiled) {
  const Module& module = compiled.module;
  const InstructionProperties properties(module);
  const Flow flow = flatten(module, properties, compiled.assignment);
  const PhasesAndRoles meaning = interpret(module, properties, flow);
  const Scans scans = find_scans(module, flow, meaning);
  Spaces spaces(module, compiled.assignment);
  // Nothing is fused from one iteration of a scan to the next.
  const Seams seams = scans.scans.empty() ? find_seams(module, flow, meaning) : Seams{};
  Profile profile = unroll(module, properties, flow, meaning, scans, seams, spaces);

  StageOrder order = StageOrder::as_whole;
  if (scans.scans.empty() && is_breadth_first(module)) order = StageOrder::breadth_first;
  if (scans.scans.empty() && is_ordered_for_memory(module)) order = StageOrder::least_memory;

  TotalsBySpace totals;
  if (compiled.assignment) {
    totals = assigned_totals(*compiled.assignment, spaces);
  } else if (scans.scans.empty()) {
    totals = estimated_totals(module, flow, profile, spaces);
  } else {
    const Scans none{.stack_of = std::vector(flow.values.size(), kNone)};
    totals = estimated_totals(module, flow, unroll(module, properties, flow, meaning, none, seams, spaces), spaces);
  }
  profile.format = "xla";
  profile.fingerprint = fingerprint(module, flow, meaning);
  if (std::ranges::any_of(module.instructions, &Instruction::has_gpu_config)) profile.target.name = "gpu";
  if (spaces.is_tpu()) profile.target.name = "tpu";
  profile.spaces = spaces.names();
  profile.origin = compiled.assignment ? Origin::compiler : Origin::estimated;
  profile.name = profile.attributes["module"] = module.name;
  add_figures(profile, std::move(totals));
  add_notes(profile, compiled, flow, scans);
  return {std::move(profile), {.backend = "xla", .names = ScopeNames::other_framework, .order = order}};
}

}  // namespace pipefit::xla
