#include "runtime/train/models.h"

#include <fmt/format.h>
#include <onnx/defs/parser.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace pipefit::testing {

onnx::ModelProto parse_graph(const std::string& text, int opset) {
  const std::string source =
      fmt::format(R"(<ir_version: 10, opset_import: ["" : {}, "com.microsoft" : 1]> {})", opset, text);
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, source.c_str());
  if (!status.IsOK()) throw std::invalid_argument(status.ErrorMessage());
  return model;
}

void add_weight(onnx::ModelProto& model, const std::string& name, const Tensor& value) {
  *model.mutable_graph()->add_initializer() = to_initializer(name, value);
}

Tensor floats(std::vector<std::int64_t> shape, const std::vector<float>& values) {
  Tensor tensor(TensorLayout{onnx::TensorProto::FLOAT, std::move(shape)});
  std::ranges::copy(values, tensor.values<float>().begin());
  return tensor;
}

Tensor labels(std::vector<std::int64_t> shape, const std::vector<std::int64_t>& values) {
  Tensor tensor(TensorLayout{onnx::TensorProto::INT64, std::move(shape)});
  std::ranges::copy(values, tensor.values<std::int64_t>().begin());
  return tensor;
}

Tensor random_floats(std::vector<std::int64_t> shape, std::mt19937& random, float bound) {
  Tensor tensor(TensorLayout{onnx::TensorProto::FLOAT, std::move(shape)});
  for (float& value : tensor.values<float>()) value = bound * (static_cast<float>(random() >> 8U) * 0x1p-23F - 1);
  return tensor;
}

std::vector<float> values_of(const Tensor& tensor) {
  const auto values = tensor.values<const float>();
  return {values.begin(), values.end()};
}

NamedTensors fetch(const graph::Model& model, const TrainingData& data, graph::TrainingSetup setup,
                   const NamedTensors& weights) {
  const std::vector<std::string> names = setup.fetch;
  return fetch_tensors(prepare_training(model, data, std::move(setup), 1), names, weights, {model.directory()});
}

Trained plan_and_train(const graph::Model& model, const TrainingData& data, const TrainingCase& how) {
  Trained trained{prepare_training(model, data, how.setup, how.micro_batches)};
  PlanResult& plan = trained.plan;
  plan.options = {.devices = how.devices, .micro_batches = how.micro_batches, .training = how.training};
  plan.problem = make_problem(profile_of(trained.job), plan.options);
  plan.plan = make_plan(plan.problem, plan.options);
  TrainOptions options = how.options;
  options.weights.folder = model.directory();
  trained.result = *train(trained.job, plan, options);
  return trained;
}

}  // namespace pipefit::testing
