#include "pipefit/runtime/weights.h"

#include <algorithm>
#include <cmath>

#include "core/failure.h"
#include "pipefit/graph/tensor_data.h"
#include "pipefit/runtime/failure.h"
#include "runtime/data/random.h"

namespace pipefit {
namespace {

/// Values that keep activations finite and indices valid, whatever the weight is for.
Interval plausible_values(const TensorLayout& layout) {
  if (layout.type == onnx::TensorProto::BOOL) return {1, 2};
  if (!graph::is_floating(layout.type)) return {0, 1};
  // A vector may be a variance, so it is positive.
  if (layout.shape.size() < 2) return {0.5, 1};
  const std::int64_t per_row = layout.elements() / std::max<std::int64_t>(layout.shape.front(), 1);
  const double bound = 1 / std::sqrt(std::max<double>(1, std::max(per_row, layout.shape.front())));
  return {-bound, bound};
}

}  // namespace

TensorLayout layout_of(const onnx::TensorProto& initializer) {
  return {initializer.data_type(), {initializer.dims().begin(), initializer.dims().end()}};
}

void check_weight(const onnx::TensorProto& initializer, const WeightSource& source) {
  if (source.random || graph::has_data(initializer, source.folder)) return;
  throw failure("weight_file_absent",
                {graph::external_data(initializer, source.folder)->file.string(), initializer.name()});
}

void load_weight(const onnx::TensorProto& initializer, const WeightSource& source, std::span<std::byte> destination) {
  throw_if_stopped(source.stop);
  check_weight(initializer, source);
  if (graph::has_data(initializer, source.folder)) {
    graph::read_data(initializer, source.folder, destination);
  } else {
    const TensorLayout layout = layout_of(initializer);
    fill_random(destination, layout.type, plausible_values(layout), source.seed, initializer.name());
  }
}

Tensor load_weight(const onnx::TensorProto& initializer, const WeightSource& source, const Meter& meter) {
  Tensor weight = meter.allocate(layout_of(initializer));
  load_weight(initializer, source, weight.bytes());
  return weight;
}

onnx::TensorProto to_initializer(const std::string& name, const Tensor& tensor) {
  onnx::TensorProto initializer;
  initializer.set_name(name);
  initializer.set_data_type(tensor.layout().type);
  initializer.mutable_dims()->Assign(tensor.layout().shape.begin(), tensor.layout().shape.end());
  initializer.mutable_raw_data()->assign(tensor.values<char>().begin(), tensor.values<char>().end());
  return initializer;
}

}  // namespace pipefit
