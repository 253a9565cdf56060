#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "graph/autodiff/site.h"

namespace pipefit::graph::autodiff {

inline constexpr int kAllInputs = INT32_MAX;

/// How to differentiate one operator.
struct Rule {
  std::string_view type;
  /// Appends the nodes that turn the gradients of the outputs into those of the inputs.
  void (*differentiate)(Site&) = nullptr;
  /// Gradients reach this many leading inputs. The rest are settings, such as axes or scales.
  int inputs = kAllInputs;
};

std::span<const Rule> activation_rules();
std::span<const Rule> arithmetic_rules();
std::span<const Rule> layout_rules();
std::span<const Rule> indexing_rules();
std::span<const Rule> reduction_rules();
std::span<const Rule> matrix_rules();
std::span<const Rule> window_rules();

/// Null if the operator has no rule.
const Rule* find_rule(const onnx::NodeProto& node);

/// The gradient of any operator that only copies elements of its first input.
void differentiate_copy(Site& site);

/// Stands in for a gradient that the graph does not define. It has the memory of an estimator that stashes its input,
/// as a clipped straight-through one does, but not its values.
void pass_straight_through(Site& site, int input);

/// The axes that a Reduce operator removes, ascending, or nothing if they depend on data.
std::optional<Dims> reduced_axes(const ShapedModel& shaped, const onnx::NodeProto& node);

}  // namespace pipefit::graph::autodiff
