#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "pipefit/graph/builder.h"
#include "pipefit/runtime/session.h"
#include "pipefit/runtime/weights.h"

namespace pipefit::testing {

using Reals = std::vector<double>;
using NamedReals = std::map<std::string, Reals>;

inline constexpr graph::ElementType kFloat32 = onnx::TensorProto::FLOAT;

/// Uniform in [low, high), and the same with every standard library.
inline Reals uniform(std::mt19937& random, std::size_t count, double low, double high) {
  Reals values(count);
  for (double& value : values) value = low + ((high - low) * static_cast<double>(random()) * 0x1p-32);
  return values;
}

inline onnx::TensorProto& initializer_named(onnx::ModelProto& model, std::string_view name) {
  auto& tensors = *model.mutable_graph()->mutable_initializer();
  return tensors.at(static_cast<int>(std::ranges::find(tensors, name, &onnx::TensorProto::name) - tensors.begin()));
}

inline void set_values(onnx::TensorProto& tensor, const Reals& values) {
  const std::vector<std::int64_t> dims(tensor.dims().begin(), tensor.dims().end());
  tensor.set_raw_data(graph::make_tensor("", tensor.data_type(), dims, values).raw_data());
}

/// Runs a model whose inputs have fixed shapes, and returns every output.
inline NamedReals evaluate(const onnx::ModelProto& model, const NamedReals& inputs) {
  const Meter meter;
  std::vector<Tensor> tensors;
  for (const onnx::ValueInfoProto& input : model.graph().input()) {
    std::vector<std::int64_t> dims;
    for (const auto& dim : input.type().tensor_type().shape().dim()) dims.push_back(dim.dim_value());
    const auto type = input.type().tensor_type().elem_type();
    tensors.push_back(load_weight(graph::make_tensor(input.name(), type, dims, inputs.at(input.name())), {}, meter));
  }
  Session session(model, {}, meter);
  const std::vector<Tensor> results = session.run(tensors);
  NamedReals outputs;
  for (std::size_t i = 0; i < results.size(); ++i)
    outputs[session.outputs()[i]] = graph::read_reals(to_initializer("", results[i]));
  return outputs;
}

/// The largest error as a multiple of what NumPy's allclose allows: at most 1 if they agree.
inline double excess(const Reals& actual, const Reals& expected, double rtol, double atol) {
  double worst = actual.size() == expected.size() ? 0 : HUGE_VAL;
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    const double ratio = std::abs(actual[i] - expected[i]) / (atol + (rtol * std::abs(expected[i])));
    worst = std::isnan(ratio) ? HUGE_VAL : std::max(worst, ratio);
  }
  return worst;
}

}  // namespace pipefit::testing
