#include "pipefit/runtime/inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>

#include "core/failure.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/shapes.h"
#include "pipefit/graph/tensor_data.h"
#include "pipefit/runtime/npy.h"
#include "pipefit/runtime/weights.h"

namespace pipefit {
namespace {

using Declarations = std::vector<const onnx::ValueInfoProto*>;

Declarations required_inputs(const onnx::GraphProto& graph) {
  std::unordered_set<std::string_view> stored;
  for (const onnx::TensorProto& initializer : graph.initializer()) stored.insert(initializer.name());
  Declarations inputs;
  for (const onnx::ValueInfoProto& input : graph.input()) {
    if (!stored.contains(input.name())) inputs.push_back(&input);
  }
  return inputs;
}

/// The name of each axis of an input; empty for one of fixed size.
std::vector<std::string> axis_names(const onnx::ValueInfoProto& input) {
  std::vector<std::string> names(input.type().tensor_type().shape().dim_size());
  for (int axis = 0; axis < std::ssize(names); ++axis) {
    names[axis] = graph::dimension_name(input.type(), input.name(), axis);
  }
  return names;
}

std::int64_t fixed_size(const onnx::ValueInfoProto& input, std::size_t axis) {
  return input.type().tensor_type().shape().dim(static_cast<int>(axis)).dim_value();
}

/// `skipped_axes` leading axes may have any size.
void check_shape(const onnx::ValueInfoProto& input, const TensorLayout& given, std::size_t skipped_axes,
                 const std::string& what, const std::string& next_step) {
  if (!input.type().tensor_type().has_shape()) return;
  std::vector<std::string> axes = axis_names(input);
  bool matches = axes.size() == given.shape.size();
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (!axes[axis].empty()) continue;
    axes[axis] = std::to_string(fixed_size(input, axis));
    matches = matches && (axis < skipped_axes || given.shape[axis] == fixed_size(input, axis));
  }
  if (matches) return;
  throw Error(fmt::format("{} has shape [{}], but the model's input '{}' has shape [{}]", what,
                          fmt::join(given.shape, ", "), input.name(), fmt::join(axes, ", ")),
              next_step);
}

void require_numeric_input(const onnx::ValueInfoProto& input) {
  if (graph::element_bits(input.type().tensor_type().elem_type()) != 0) return;
  throw Error(fmt::format("input '{}' is not a numeric tensor", input.name()),
              "strings, sequences, maps and optionals cannot be fed; run the stages from pipefit split instead");
}

/// A name may itself hold '=', so the longest that starts the assignment wins.
const onnx::ValueInfoProto& assigned_input(const Declarations& inputs, const std::string& assignment) {
  const onnx::ValueInfoProto* found = nullptr;
  std::vector<std::string> names;
  for (const onnx::ValueInfoProto* input : inputs) {
    names.push_back(input->name());
    if (assignment.starts_with(input->name() + "=") && (found == nullptr || input->name() > found->name()))
      found = input;
  }
  if (found != nullptr) return *found;
  const std::string advice = names.empty() ? "the model takes no input" : "its inputs are: " + list_some(names, 12);
  if (assignment.find('=') == std::string::npos) {
    throw failure("bad_input_assignment", {assignment, advice});
  }
  throw Error(fmt::format("the model has no input '{}'", assignment.substr(0, assignment.find('='))), advice);
}

/// The inputs whose first axis is the batch. The others go whole to each micro-batch: scalars, those whose first axis
/// is fixed at the size given, and those whose first axis is a later axis of some input, such as a sequence.
Declarations batched_inputs(const onnx::GraphProto& graph, const NamedTensors& inputs) {
  const Declarations declared = required_inputs(graph);
  std::set<std::string> later_axes;
  for (const onnx::ValueInfoProto* input : declared) {
    const std::vector<std::string> axes = axis_names(*input);
    if (!axes.empty()) later_axes.insert(axes.begin() + 1, axes.end());
  }
  Declarations batched;
  for (const onnx::ValueInfoProto* input : declared) {
    const auto given = inputs.find(input->name());
    if (given == inputs.end() || given->second.layout().shape.empty()) continue;
    const std::vector<std::string> axes = axis_names(*input);
    const bool whole = !axes.empty() && (axes.front().empty() ? fixed_size(*input, 0) == given->second.layout().shape[0]
                                                              : later_axes.contains(axes.front()));
    if (!whole) batched.push_back(input);
  }
  return batched;
}

/// How many micro-batches the rows allow, up to `count`.
int possible_count(const Declarations& batched, const NamedTensors& inputs, int count) {
  if (batched.empty()) {
    throw failure("no_batch_axis", {count});
  }
  const std::string& first = batched.front()->name();
  const std::int64_t rows = inputs.at(first).layout().shape.front();
  const int possible = static_cast<int>(std::clamp<std::int64_t>(rows, 1, count));
  for (const onnx::ValueInfoProto* input : batched) {
    const std::int64_t other = inputs.at(input->name()).layout().shape.front();
    if (other != rows && (other % possible != 0 || rows % possible != 0)) {
      throw Error(fmt::format("input '{}' has {}, but '{}' has {}", first, count_of(rows, "row"), input->name(), other),
                  "give every input the same batch");
    }
  }
  if (possible < count) {
    log_warning(
        fmt::format("the batch has {}, so there are {} micro-batches, not {}", count_of(rows, "row"), possible, count));
  }
  return possible;
}

}  // namespace

Tensor convert_tensor(const Tensor& tensor, std::int32_t type, const std::string& what) {
  const TensorLayout& layout = tensor.layout();
  if (layout.type == type) return tensor;
  const auto refuse = [&](std::string_view reason) {
    return Error(fmt::format("{} is of type {}, but the model needs {}{}", what, graph::element_name(layout.type),
                             graph::element_name(type), reason),
                 fmt::format("save it as {}", graph::element_name(type)));
  };
  if (!graph::is_plain_number(layout.type) || !graph::is_plain_number(type)) throw refuse("");
  if (graph::is_floating(layout.type) != graph::is_floating(type)) throw refuse("");
  const onnx::TensorProto stored = to_initializer(what, tensor);
  onnx::TensorProto converted;
  if (graph::is_floating(type)) {
    const std::vector<double> values = graph::read_reals(stored);
    converted = graph::make_tensor(what, type, layout.shape, values);
    const auto finite = [](double value) { return std::isfinite(value); };
    if (!std::ranges::equal(values, graph::read_reals(converted), {}, finite, finite)) {
      throw refuse(", in which a value overflows");
    }
  } else {
    const std::vector<std::int64_t> values = graph::read_integers(stored);
    converted = graph::make_tensor(what, type, layout.shape, values);
    // Read as int64, a uint64 past its range looks negative.
    const bool wraps = (layout.type == onnx::TensorProto::UINT64 || type == onnx::TensorProto::UINT64) &&
                       std::ranges::any_of(values, [](std::int64_t value) { return value < 0; });
    if (wraps || graph::read_integers(converted) != values) throw refuse(", which cannot hold its values");
  }
  return load_weight(converted, {}, Meter()).uncharged();
}

NamedTensors read_inputs(const onnx::GraphProto& graph, std::span<const std::string> assignments, bool partial) {
  const Declarations declared = required_inputs(graph);
  NamedTensors inputs;
  for (const std::string& assignment : assignments) {
    const onnx::ValueInfoProto& input = assigned_input(declared, assignment);
    if (inputs.contains(input.name())) {
      throw failure("input_given_twice", {input.name()});
    }
    require_numeric_input(input);
    const std::string path = assignment.substr(input.name().size() + 1);
    const Tensor tensor = read_npy(path);
    check_shape(input, tensor.layout(), 1, path, "save an array of that shape");
    const std::string what = fmt::format("input '{}' ({})", input.name(), path);
    const std::int32_t type = input.type().tensor_type().elem_type();
    inputs[input.name()] = convert_tensor(tensor, type, what);
    if (type != tensor.layout().type) {
      log_info(fmt::format("{} is converted from {} to {}", what, graph::element_name(tensor.layout().type),
                           graph::element_name(type)));
    }
  }
  std::vector<std::string> missing;
  for (const onnx::ValueInfoProto* input : declared) {
    require_numeric_input(*input);
    if (!inputs.contains(input->name())) missing.push_back(input->name());
  }
  if (!partial && !missing.empty()) {
    throw failure("inputs_missing", {list_some(missing, 12), missing.front()});
  }
  return inputs;
}

std::vector<NamedTensors> divide_batch(const onnx::GraphProto& graph, const NamedTensors& inputs, int count) {
  const Declarations batched = batched_inputs(graph, inputs);
  count = count > 1 ? possible_count(batched, inputs, count) : 1;
  std::vector<NamedTensors> batches(count, inputs);
  for (const onnx::ValueInfoProto* input : batched) {
    const Tensor& whole = inputs.at(input->name());
    const std::int64_t rows = whole.layout().shape.front();
    std::int64_t first = 0;
    for (int batch = 0; batch < count; ++batch) {
      const std::int64_t size = (rows / count) + (batch < rows % count ? 1 : 0);
      const Tensor& part = batches[batch][input->name()] = whole.rows(first, size);
      check_shape(*input, part.layout(), 0, "a micro-batch", in_words({"rows_for_each_micro_batch"}));
      first += size;
    }
  }
  return batches;
}

Dimensions dimensions_of(const onnx::GraphProto& graph, const NamedTensors& inputs) {
  Dimensions dimensions;
  std::map<std::string, std::string> first_seen;
  for (const onnx::ValueInfoProto* input : required_inputs(graph)) {
    const auto given = inputs.find(input->name());
    if (given == inputs.end()) continue;
    const std::vector<std::int64_t>& shape = given->second.layout().shape;
    const std::vector<std::string> axes = axis_names(*input);
    for (std::size_t axis = 0; axis < std::min(axes.size(), shape.size()); ++axis) {
      if (axes[axis].empty()) continue;
      first_seen.emplace(axes[axis], input->name());
      if (const std::int64_t known = dimensions.emplace(axes[axis], shape[axis]).first->second; known != shape[axis]) {
        throw Error(fmt::format("dimension {} is {} in input '{}', but {} in input '{}'", axes[axis], known,
                                first_seen[axes[axis]], shape[axis], input->name()),
                    "give inputs whose shapes agree");
      }
    }
  }
  return dimensions;
}

}  // namespace pipefit
