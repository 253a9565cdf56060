#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "read/xla/flow.h"
#include "read/xla/phases_and_roles.h"

namespace pipefit::xla {

/// Layers whose weights are stacked on one axis of each array.
struct Stack {
  std::uint32_t layers = 0;
  std::string scope;  ///< Layer 3's operations are under `<scope>/3`.
};

/// A loop that runs one layer of a stack in each iteration.
struct Scan {
  const Loop* loop = nullptr;
  std::uint32_t stack = 0;
  bool is_reversed = false;  ///< The backward pass starts with the last layer.
};

struct Scans {
  std::vector<Stack> stacks;
  std::vector<Scan> scans;  ///< In schedule order; none is inside another.
  /// By value: the stack that it has one slice for each layer of, or kNone. Beyond the weights these are the stashed
  /// activations, the gradients, the optimiser's state, and all that is computed from them element by element.
  std::vector<std::uint32_t> stack_of;
};

/// Finds the outermost loops that take one slice of a weight in each iteration.
[[nodiscard]] Scans find_scans(const Module& module, const Flow& flow, const PhasesAndRoles& meaning);

/// The scope of an operation of `layer`, given its scope inside the loop.
[[nodiscard]] std::string scope_in_layer(const Stack& stack, std::uint32_t layer, std::string_view scope);

}  // namespace pipefit::xla
