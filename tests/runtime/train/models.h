#pragma once

#include <onnx/onnx_pb.h>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "pipefit/runtime/train.h"

namespace pipefit::testing {

/// A model from ONNX's text syntax, starting at the graph's name.
onnx::ModelProto parse_graph(const std::string& text, int opset = 18);

void add_weight(onnx::ModelProto& model, const std::string& name, const Tensor& value);

Tensor floats(std::vector<std::int64_t> shape, const std::vector<float>& values);
Tensor labels(std::vector<std::int64_t> shape, const std::vector<std::int64_t>& values);
/// Uniform in [-bound, bound).
Tensor random_floats(std::vector<std::int64_t> shape, std::mt19937& random, float bound = 1);
std::vector<float> values_of(const Tensor& tensor);

/// Tensors and gradients of a model, by name.
NamedTensors fetch(const graph::Model& model, const TrainingData& data, graph::TrainingSetup setup,
                   const NamedTensors& weights = {});

struct TrainingCase {
  graph::TrainingSetup setup;
  int devices = 1;
  int micro_batches = 1;
  TrainingOptions training{.optimizer = Optimizer::sgd};
  TrainOptions options{.optimizer = {.learning_rate = 0.01}, .return_weights = true};
};

struct Trained {
  TrainingJob job;
  PlanResult plan;
  TrainResult result;
  [[nodiscard]] const std::vector<double>& losses() const { return *result.report.losses; }
};

/// Plans and trains, as `pipefit train` does.
Trained plan_and_train(const graph::Model& model, const TrainingData& data, const TrainingCase& how);

}  // namespace pipefit::testing
