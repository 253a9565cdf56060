#include "graph/shapes/declared.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <string_view>
#include <utility>

#include "core/failure.h"
#include "graph/shapes/expression.h"

namespace pipefit::graph {
namespace {

/// An optional value is planned as present.
const onnx::TypeProto& without_optional(const onnx::TypeProto& type) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): every type belongs to the model.
  return type.has_optional_type() ? type.optional_type().elem_type() : type;
}

bool is_placeholder(std::string_view symbol) {
  return symbol.empty() || symbol == "?" || symbol == "None" || symbol == "-1";
}

int declared_rank(const Tensor& tensor) {
  return tensor.declared != nullptr ? without_optional(*tensor.declared).tensor_type().shape().dim_size() : 0;
}

void add_names(const Tensor& input, const Dimensions& dimensions, std::vector<std::string>& names) {
  for (int axis = 0; axis < declared_rank(input); ++axis) {
    const std::string text = dimension_name(*input.declared, input.name, axis);
    if (text.empty()) continue;
    for (auto& name : evaluate_dimension(text, dimensions).names) {
      if (!dimensions.contains(name) && std::ranges::find(names, name) == names.end()) names.push_back(std::move(name));
    }
  }
}

std::string example_option(const std::string& name) {
  const auto mentions = [&](std::string_view word) { return name.find(word) != std::string::npos; };
  int value = 1;
  if (mentions("seq") || mentions("length")) value = mentions("past") ? 0 : 512;
  if (mentions("height") || mentions("width")) value = 224;
  const bool plain = std::ranges::all_of(
      name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == ':' || c == '.'; });
  return in_words({"dimension_option", {plain ? "" : "'", name, value}});
}

TensorType input_type(const Tensor& input, const Dimensions& dimensions) {
  TensorType type;
  if (input.declared == nullptr) return type;
  const onnx::TypeProto& declared = without_optional(*input.declared);
  type.is_sequence = declared.has_sequence_type();
  type.element = (type.is_sequence ? declared.sequence_type().elem_type() : declared).tensor_type().elem_type();
  type.ranked = declared.tensor_type().has_shape();
  for (int axis = 0; axis < declared_rank(input); ++axis) {
    const std::string text = dimension_name(declared, input.name, axis);
    type.dims.push_back(text.empty() ? declared.tensor_type().shape().dim(axis).dim_value()
                                     : evaluate_dimension(text, dimensions).value.value_or(kUnknownDim));
  }
  return type;
}

}  // namespace

std::string dimension_name(const onnx::TypeProto& type, std::string_view input, int axis) {
  const auto& dim = without_optional(type).tensor_type().shape().dim(axis);
  if (dim.has_dim_value() && dim.dim_value() >= 0) return {};
  return is_placeholder(dim.dim_param()) ? fmt::format("{}:{}", input, axis) : dim.dim_param();
}

std::vector<std::string> dimension_names(const Model& model) {
  std::vector<std::string> names;
  for (const TensorId id : model.inputs()) add_names(model.tensor(id), {}, names);
  return names;
}

void require_dimensions(const Model& model, const Dimensions& dimensions, const InputShapes& input_shapes) {
  for (const auto& [name, size] : dimensions) {
    if (size < 0) throw failure("negative_dimension", {name, size});
  }
  std::vector<std::string> missing;
  for (const TensorId id : model.inputs()) {
    const Tensor& input = model.tensor(id);
    if (input_shapes.contains(std::string(input.name))) continue;
    for (int axis = 0; axis < declared_rank(input); ++axis) {
      const auto size = without_optional(*input.declared).tensor_type().shape().dim(axis).dim_value();
      const std::string name = dimension_name(*input.declared, input.name, axis);
      if (size < 0 && !dimensions.contains(name)) {
        throw Error(fmt::format("input {} of {} has a negative dimension ({}) on axis {}", input.name, model.name(),
                                size, axis),
                    fmt::format("if it is meant to vary, set it, for example: {}", example_option(name)));
      }
    }
    add_names(input, dimensions, missing);
  }
  if (missing.empty()) return;
  std::vector<std::string> options(missing.size());
  std::ranges::transform(missing, options.begin(), example_option);
  throw Error(fmt::format("{} has dimensions with no value: {}", model.name(), fmt::join(missing, ", ")),
              fmt::format("set them, for example: {}", fmt::join(options, " ")));
}

std::vector<TensorType> input_types(const Model& model, const Dimensions& dimensions, const InputShapes& input_shapes) {
  std::vector<TensorType> types;
  for (const TensorId id : model.inputs()) {
    TensorType type = input_type(model.tensor(id), dimensions);
    if (const auto given = input_shapes.find(std::string(model.tensor(id).name)); given != input_shapes.end()) {
      type = TensorType::of(type.element, given->second);
    }
    types.push_back(std::move(type));
  }
  return types;
}

void DeclaredShapes::complete(const onnx::TypeProto& declared, TensorType& type) {
  if (type.is_sequence) return;
  const auto& tensor = without_optional(declared).tensor_type();
  if (type.element == onnx::TensorProto::UNDEFINED) type.element = tensor.elem_type();
  if (!tensor.has_shape()) return;
  if (!type.ranked)
    type = TensorType::of(type.element, std::vector(static_cast<std::size_t>(tensor.shape().dim_size()), kUnknownDim));
  if (type.rank() != tensor.shape().dim_size()) return;

  auto size = type.dims.begin();
  for (const auto& dim : tensor.shape().dim()) {
    const bool symbolic = !is_placeholder(dim.dim_param());
    if (*size != kUnknownDim) {
      if (symbolic) learn(dim.dim_param(), *size);
    } else if (dim.has_dim_value()) {
      *size = std::max(dim.dim_value(), kUnknownDim);
    } else if (symbolic) {
      *size = evaluate_dimension(dim.dim_param(), values_).value.value_or(kUnknownDim);
    }
    ++size;
  }
}

void DeclaredShapes::learn(const std::string& symbol, std::int64_t size) {
  if (ambiguous_.contains(symbol)) return;
  const auto [entry, added] = values_.try_emplace(symbol, size);
  if (added || entry->second == size || given_.contains(symbol)) return;
  values_.erase(entry);
  ambiguous_.insert(symbol);
}

}  // namespace pipefit::graph
