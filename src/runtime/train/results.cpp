// What can be read back from training: tensors by name, and the model with its new weights.

#include "runtime/train/results.h"

#include <fmt/format.h>

#include <numeric>
#include <optional>
#include <string_view>
#include <unordered_set>

#include "pipefit/core/file.h"
#include "pipefit/graph/extract.h"
#include "pipefit/runtime/train.h"
#include "runtime/train/half_precision.h"
#include "runtime/train/numbers.h"
#include "runtime/train/stage_passes.h"

namespace pipefit {
namespace {

/// Safely below the 2 GiB that Protobuf can hold.
constexpr Bytes kMostInlineBytes = Bytes{1800} << 20;

}  // namespace

NamedTensors fetch_tensors(const TrainingJob& job, std::span<const std::string> names, const NamedTensors& weights,
                           const WeightSource& source, const SessionOptions& options) {
  const graph::TrainingGraph& training = job.graphs.front();
  graph::ModelPart part{
      std::vector<int>(training.partner.size()), {}, [&](const std::string& name) { return weights.contains(name); }};
  std::iota(part.nodes.begin(), part.nodes.end(), 0);
  NamedTensors fetched;
  for (const std::string& name : names) {
    if (fetched.try_emplace(name).second) part.outputs.push_back(name);
  }
  onnx::ModelProto model = graph::extract_model(graph::to_onnx(training), part);
  if (is_cpu_provider(options.provider)) training::compute_in_float32(*model.mutable_graph(), training.shaped);
  Session session(std::move(model), source, Meter(), options);
  NamedTensors fed = weights;
  for (const graph::Parameter& parameter : training.parameters) {
    for (const std::string& sum : parameter.sums) {
      const graph::TensorType& type = training.shaped.shapes().at(sum);
      fed[sum] = training::zeroed(Tensor({type.element, type.dims}));
    }
  }
  std::vector<Tensor> inputs;
  for (const std::string& name : session.inputs()) {
    inputs.push_back(fed.contains(name) ? fed.at(name) : training::input_value(name, job.batches.front().front(), 0));
  }
  const std::vector<Tensor> outputs = session.run(inputs);
  for (std::size_t index = 0; index < outputs.size(); ++index)
    fetched[session.outputs()[index]] = outputs[index].uncharged();
  return fetched;
}

std::filesystem::path weight_file_for(onnx::ModelProto& model, const std::filesystem::path& path) {
  Bytes total = 0;
  graph::for_each_stored_tensor(*model.mutable_graph(), [&](const onnx::TensorProto& tensor) {
    total = checked_add(total, graph::tensor_bytes(tensor));
  });
  return total > kMostInlineBytes ? path.string() + ".data" : "";
}

void save_model(onnx::ModelProto model, const NamedTensors& weights, const WeightSource& source,
                const std::filesystem::path& path) {
  const std::filesystem::path data_path = weight_file_for(model, path);
  std::optional<AtomicFile> data;
  if (!data_path.empty()) data.emplace(data_path);
  std::uint64_t offset = 0;
  std::unordered_set<const onnx::TensorProto*> top_level;
  for (const onnx::TensorProto& tensor : model.graph().initializer()) top_level.insert(&tensor);
  graph::for_each_stored_tensor(*model.mutable_graph(), [&](onnx::TensorProto& tensor) {
    const auto trained = top_level.contains(&tensor) ? weights.find(tensor.name()) : weights.end();
    if (trained == weights.end() && tensor.data_location() != onnx::TensorProto::EXTERNAL) return;
    const Tensor value = trained != weights.end() ? trained->second : load_weight(tensor, source, Meter());
    const std::size_t size = value.bytes().size();
    if (data && size >= graph::kLargeTensorBytes) {
      data->write({reinterpret_cast<const char*>(value.bytes().data()), size});
      graph::set_external_data(tensor, data_path.filename().string(), offset, size);
      offset += size;
    } else {
      onnx::TensorProto stored = to_initializer(tensor.name(), value);
      stored.mutable_metadata_props()->Swap(tensor.mutable_metadata_props());
      tensor = std::move(stored);
    }
  });
  AtomicFile file(path);
  file.write(model.SerializeAsString());
  if (data) data->commit();
  file.commit();
}

}  // namespace pipefit
