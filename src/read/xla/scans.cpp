#include "read/xla/scans.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/pending/disjoint_sets.hpp>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

/// `scope` without a leading `prefix`, if that is whole components of it.
std::optional<std::string_view> below(std::string_view scope, std::string_view prefix) {
  if (prefix.empty()) return scope;
  if (!scope.starts_with(prefix)) return std::nullopt;
  if (scope.size() == prefix.size()) return std::string_view();
  return scope[prefix.size()] == '/' ? std::optional(scope.substr(prefix.size() + 1)) : std::nullopt;
}

/// The loop's own scope and the module that its whole body is in, or `layers` if there is no such module.
std::string stack_scope(const Loop& loop, const PhasesAndRoles& meaning) {
  const std::string& outer = meaning.scopes[loop.end];
  std::string_view module;
  for (NodeId id = loop.first; id < loop.end; ++id) {
    const std::string_view inner = below(meaning.scopes[id], outer).value_or("");
    const std::string_view first = inner.substr(0, inner.find('/'));
    if (first.empty() || first == module) continue;
    if (!module.empty()) {
      module = {};
      break;
    }
    module = first;
  }
  return fmt::format("{}{}{}", outer, outer.empty() ? "" : "/", module.empty() ? "layers" : module);
}

std::vector<Scan> loops_over_weights(const Flow& flow, const PhasesAndRoles& meaning) {
  std::vector<Scan> scans;
  for (const Loop& loop : flow.loops) {
    const auto is_weight = [&](ValueId value) { return meaning.weights[value] != kNone; };
    if (std::ranges::none_of(loop.sliced, is_weight)) continue;
    while (!scans.empty() && scans.back().loop->first >= loop.first) scans.pop_back();
    scans.push_back({.loop = &loop, .is_reversed = meaning.phases[loop.end] == Phase::backward});
  }
  return scans;
}

/// Groups the values that have the same axes as each other, so that if one is stacked they all are.
class Likeness {
 public:
  Likeness(const Module& module, const Flow& flow, std::span<const Scan> scans)
      : module_(module), flow_(flow), groups_(flow.values.size()) {
    for (ValueId id = 0; id < flow.values.size(); ++id) {
      for (const ValueId other : {flow.values[id].base, flow.values[id].next}) {
        if (other != kNone && count(other) == count(id)) groups_.union_set(id, other);
      }
    }
    std::vector<bool> in_scan(flow.nodes.size());
    for (const Scan& scan : scans)
      std::fill(in_scan.begin() + scan.loop->first, in_scan.begin() + scan.loop->end, true);
    for (NodeId id = 0; id < flow.nodes.size(); ++id) {
      const Instruction& instruction = module.instructions[flow.nodes[id].instruction];
      if (!in_scan[id] || instruction.opcode == Opcode::kCopy) join(flow.nodes[id], instruction);
    }
  }

  ValueId group(ValueId id) { return static_cast<ValueId>(groups_.find_set(id)); }

 private:
  [[nodiscard]] std::int64_t count(ValueId id) const { return module_.shapes[flow_.values[id].shape].count; }

  void join(const Node& node, const Instruction& instruction) {
    if (node.outputs.empty()) return;
    // Gathering the shards of a stack, or scattering them, changes its size but not its layers.
    if (instruction.type.starts_with("all-gather") || instruction.type.starts_with("reduce-scatter")) {
      for (std::size_t i = 0; i < std::min(node.inputs.size(), node.outputs.size()); ++i) {
        groups_.union_set(node.inputs[i], node.outputs[i]);
      }
      return;
    }
    std::unordered_map<std::int64_t, ValueId> output_by_count;
    for (const ValueId output : node.outputs) {
      groups_.union_set(output, output_by_count.emplace(count(output), output).first->second);
    }
    for (const ValueId input : node.inputs) {
      const auto output = output_by_count.find(count(input));
      if (output != output_by_count.end()) groups_.union_set(input, output->second);
    }
  }

  const Module& module_;
  const Flow& flow_;
  boost::disjoint_sets_with_storage<> groups_;
};

}  // namespace

Scans find_scans(const Module& module, const Flow& flow, const PhasesAndRoles& meaning) {
  Scans found{.scans = loops_over_weights(flow, meaning)};
  found.stack_of.assign(flow.values.size(), kNone);
  if (found.scans.empty()) return found;

  Likeness likeness(module, flow, found.scans);
  std::vector<std::uint32_t> stack_of_group(flow.values.size(), kNone);
  std::unordered_set<std::string> scopes;
  for (Scan& scan : found.scans) {
    const Loop& loop = *scan.loop;
    if (loop.trips > static_cast<std::int64_t>(kMaxExpansion / (loop.end - loop.first + 1))) {
      throw Malformed(fmt::format("a scan unrolls to more than {} operations", kMaxExpansion));
    }
    // Loops that share a weight, as the two passes do, are over the same layers.
    scan.stack = kNone;
    for (const ValueId value : loop.sliced) {
      const std::uint32_t stack = stack_of_group[likeness.group(value)];
      if (stack != kNone && meaning.weights[value] != kNone && found.stacks[stack].layers == loop.trips) {
        scan.stack = stack;
      }
    }
    if (scan.stack == kNone) {
      scan.stack = static_cast<std::uint32_t>(found.stacks.size());
      std::string scope = stack_scope(loop, meaning);
      if (!scopes.insert(scope).second) scope += fmt::format("_{}_scan", found.stacks.size() + 1);
      found.stacks.push_back({.layers = static_cast<std::uint32_t>(loop.trips), .scope = std::move(scope)});
    }
    for (const ValueId value : loop.sliced) {
      std::uint32_t& stack = stack_of_group[likeness.group(value)];
      if (stack == kNone) stack = scan.stack;
    }
  }
  for (ValueId id = 0; id < flow.values.size(); ++id) found.stack_of[id] = stack_of_group[likeness.group(id)];
  return found;
}

std::string scope_in_layer(const Stack& stack, std::uint32_t layer, std::string_view scope) {
  const std::size_t last_slash = stack.scope.rfind('/');
  const std::string_view outer(stack.scope.data(), last_slash == std::string::npos ? 0 : last_slash);
  const std::string_view inner = below(scope, stack.scope).value_or(below(scope, outer).value_or(""));
  return fmt::format("{}/{}{}{}", stack.scope, layer, inner.empty() ? "" : "/", inner);
}

}  // namespace pipefit::xla
