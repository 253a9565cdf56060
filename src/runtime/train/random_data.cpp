// Invented samples, for a run that only measures memory and time.

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "core/failure.h"
#include "pipefit/runtime/train.h"
#include "runtime/data/random.h"

namespace pipefit {
namespace {

Tensor stack_rows(std::span<const NamedTensors> batches, const std::string& name) {
  TensorLayout layout = batches.front().at(name).layout();
  layout.shape.front() *= std::ssize(batches);
  Tensor all(std::move(layout));
  auto end = all.bytes().begin();
  for (const NamedTensors& batch : batches) end = std::ranges::copy(batch.at(name).bytes(), end).out;
  return all;
}

/// Labels or values for `copies` times the output that the model makes of `inputs`.
Tensor random_target(const graph::Model& model, const NamedTensors& inputs, std::int64_t copies, graph::LossKind loss,
                     const std::string& output, std::uint64_t seed) {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (const auto& [name, tensor] : inputs) shapes[name] = tensor.layout().shape;
  const graph::TensorType type = graph::infer_shapes(model, dimensions_of(model.graph(), inputs), shapes).at(output);
  if (!type.resolved()) throw failure("target_shape_unknown", {output});
  TensorLayout layout{type.element, type.dims};
  Interval interval{-1, 1};
  if ((loss == graph::LossKind::nll || loss == graph::LossKind::cross_entropy) && !layout.shape.empty()) {
    interval = {0, static_cast<double>(layout.shape.back())};
    layout.type = onnx::TensorProto::INT64;
    layout.shape.pop_back();
  }
  if (!layout.shape.empty()) layout.shape.front() *= copies;
  Tensor target(std::move(layout));
  fill_random(target.bytes(), target.layout().type, interval, seed, "the target");
  return target;
}

}  // namespace

void add_random_data(TrainingData& data, const graph::Model& model, const Dimensions& dimensions,
                     const graph::TrainingSetup& setup, int micro_batches, std::uint64_t seed) {
  std::vector<NamedTensors> batches(data.inputs.empty() ? micro_batches : 1, data.inputs);
  add_random_inputs(batches, model, dimensions, seed);
  std::optional<std::int64_t> rows;
  for (const graph::TensorId id : model.inputs()) {
    const std::string name(model.tensor(id).name);
    const Tensor& first = batches.front().at(name);
    const std::vector<std::int64_t>& shape = first.layout().shape;
    if (!rows && !shape.empty()) rows = shape.front();
    data.inputs[name] = !shape.empty() && shape.front() == rows ? stack_rows(batches, name) : first;
  }
  const std::string output = graph::loss_output(model, setup.output);
  const graph::LossKind loss = setup.loss.value_or(graph::default_loss(model, output));
  if (data.target || loss == graph::LossKind::graph) return;
  data.target = random_target(model, batches.front(), std::ssize(batches), loss, output, seed);
}

}  // namespace pipefit
