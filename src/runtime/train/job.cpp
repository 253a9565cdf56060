// Divides the data into micro-batches and makes a training graph for each of their sizes.

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <utility>

#include "backend/onnxruntime/profiles.h"
#include "core/failure.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/runtime/train.h"
#include "runtime/planning.h"
#include "runtime/train/half_precision.h"

namespace pipefit {
namespace {

/// The length of the first axis of the first input that has one.
std::int64_t sample_count(const graph::Model& model, const NamedTensors& inputs) {
  for (const onnx::ValueInfoProto& input : model.graph().input()) {
    const auto given = inputs.find(input.name());
    if (given != inputs.end() && !given->second.layout().shape.empty()) return given->second.layout().shape.front();
  }
  return 1;
}

/// The model's inputs, with the first axis free in those that fix it at `samples` or fewer and are given that many
/// rows.
onnx::GraphProto with_free_batch(const graph::Model& model, const NamedTensors& inputs, std::int64_t samples) {
  onnx::GraphProto declared;
  for (const graph::TensorId id : model.inputs()) {
    onnx::ValueInfoProto& input = *declared.add_input();
    input.set_name(std::string(model.tensor(id).name));
    *input.mutable_type() = *model.tensor(id).declared;
    const std::vector<std::int64_t>& given = inputs.at(input.name()).layout().shape;
    if (input.type().tensor_type().shape().dim_size() == 0 || given.empty() || given.front() != samples) continue;
    auto& first = *input.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim(0);
    if (first.has_dim_value()) first.set_dim_param("the samples");
  }
  return declared;
}

/// Divides the samples into `count` parts whose sizes differ by one at most, the largest first.
std::vector<TrainingData> divide_samples(const graph::Model& model, const TrainingData& data, int count) {
  if (count == 1) return {data};
  const std::int64_t samples = sample_count(model, data.inputs);
  const bool divides_target = data.target && !data.target->layout().shape.empty();
  const std::int64_t target_rows = divides_target ? data.target->layout().shape.front() : 0;
  if (target_rows % samples != 0) {
    throw Error(fmt::format("the inputs hold {}, but the target is {}", count_of(samples, "sample"),
                            data.target->layout().text()),
                "the first axis of the target must count the samples too");
  }
  std::vector<TrainingData> parts;
  std::int64_t first = 0;
  for (NamedTensors& inputs : divide_batch(with_free_batch(model, data.inputs, samples), data.inputs, count)) {
    const std::int64_t rows = sample_count(model, inputs) * (target_rows / samples);
    if (first + rows > target_rows) throw failure("input_has_no_samples");
    parts.push_back({std::move(inputs), divides_target ? data.target->rows(first, rows) : data.target});
    first += rows;
  }
  return parts;
}

/// Gives the target to the model's own input for it, if the loss is the graph's, and checks that no input is missing.
TrainingData with_all_inputs(const graph::Model& model, TrainingData data, bool own_loss) {
  std::vector<std::string> missing;
  for (const graph::TensorId id : model.inputs()) {
    if (std::string name(model.tensor(id).name); !data.inputs.contains(name)) missing.push_back(std::move(name));
  }
  if (own_loss && data.target && missing.size() == 1) {
    const auto type = model.tensor(*model.find(missing.front())).declared->tensor_type().elem_type();
    data.inputs[missing.front()] = convert_tensor(*data.target, type, "the target");
    data.target.reset();
  } else if (!missing.empty()) {
    throw failure("training_inputs_missing", {model.name(), list_some(missing), missing.front()});
  } else if (own_loss && data.target) {
    log_warning(fmt::format("the target is not used: {} has its own loss, and no input left for it", model.name()));
    data.target.reset();
  }
  if (!own_loss && !data.target) throw failure("target_missing");
  return data;
}

/// The rows of the first input if the model fixes their number at something else, and otherwise nothing.
std::optional<std::int64_t> overridden_rows(const graph::Model& model, const NamedTensors& inputs) {
  for (const graph::TensorId id : model.inputs()) {
    const auto& declared = model.tensor(id).declared->tensor_type().shape().dim();
    const std::vector<std::int64_t>& given = inputs.at(std::string(model.tensor(id).name)).layout().shape;
    if (!declared.empty() && !given.empty() && declared[0].has_dim_value() && declared[0].dim_value() != given[0]) {
      return declared[0].dim_value();
    }
  }
  return std::nullopt;
}

graph::TrainingGraph graph_for(const graph::Model& model, const TrainingData& sample, graph::TrainingSetup setup) {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (const auto& [name, tensor] : sample.inputs) shapes[name] = tensor.layout().shape;
  if (sample.target) setup.target = graph::TensorType::of(sample.target->layout().type, sample.target->layout().shape);
  try {
    return graph::make_training_graph(
        model, graph::infer_shapes(model, dimensions_of(model.graph(), sample.inputs), shapes), setup);
  } catch (const Error& error) {
    const auto fixed = overridden_rows(model, sample.inputs);
    if (!fixed) throw;
    throw Error(error.what(),
                fmt::format("{}; note that the model was made for micro-batches of {}, not {}", error.next_step(),
                            count_of(*fixed, "row"), sample_count(model, sample.inputs)));
  }
}

/// Checks that each label is a class, and counts those that are not ignored.
std::int64_t count_labels(const graph::LabelInput& labels, const Tensor& tensor) {
  const Tensor integers = convert_tensor(tensor, onnx::TensorProto::INT64, labels.name);
  std::int64_t count = 0;
  for (const std::int64_t label : integers.values<const std::int64_t>()) {
    if (label == labels.ignored) continue;
    if (label < 0 || label >= labels.classes) {
      throw Error(
          fmt::format("{} holds the label {}, but the classes are 0 to {}", labels.name, label, labels.classes - 1),
          labels.ignored ? fmt::format("use {} for a position to ignore", *labels.ignored) : "");
    }
    ++count;
  }
  return count;
}

/// A mean over labels weighs each micro-batch by its labels that count. Returns false if the shares cannot be exact.
bool weigh_by_labels(const graph::LabelInput& labels, std::vector<MicroBatch>& batch) {
  std::vector<double> counts;
  double total = 0;
  for (const MicroBatch& part : batch) {
    counts.push_back(static_cast<double>(count_labels(labels, part.inputs.at(labels.name))));
    total += counts.back();
  }
  if (total == 0) throw Error(fmt::format("every label of a batch of {} is ignored, so it has no loss", labels.name));
  bool exact = true;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    if (labels.weighs_loss) batch[index].share = counts[index] / total;
    exact = exact && std::abs(batch[index].share - counts[index] / total) < 1e-9;
  }
  return exact;
}

/// PyTorch's TorchScript exporter stores equal tensors once, such as untrained biases, and copies them with Identity.
void warn_of_merged_weights(TrainingJob& job) {
  const graph::Model& model = *job.model;
  std::vector<std::string> merged;
  for (const graph::Parameter& parameter : job.graphs.front().parameters) {
    for (const int reader : model.tensor(*model.find(parameter.name)).consumers) {
      const onnx::NodeProto& node = model.node(reader);
      if (node.op_type() == "Identity") merged.push_back(fmt::format("{} with {}", node.output(0), parameter.name));
    }
  }
  if (merged.empty()) return;
  job.warnings.push_back(
      fmt::format("these tensors are one weight in the file, and train as one: {}; if the exporter merged "
                  "them only because they were equal, perturb them and export again",
                  list_some(merged, 3)));
}

std::vector<MicroBatch> make_micro_batches(TrainingJob& job, const TrainingData& batch,
                                           const graph::TrainingSetup& setup, int count) {
  std::vector<MicroBatch> parts;
  std::int64_t first = 0;
  for (TrainingData& part : divide_samples(*job.model, batch, count)) {
    const std::int64_t rows = sample_count(*job.model, part.inputs);
    const std::size_t which = rows == divide_up(job.batch_size, count) ? 0 : 1;
    if (job.graphs.empty()) job.dimensions = dimensions_of(job.model->graph(), part.inputs);
    if (job.graphs.size() <= which) {
      job.graphs.push_back(graph_for(*job.model, part, setup));
      if (const auto fixed = overridden_rows(*job.model, part.inputs)) {
        job.warnings.push_back(
            fmt::format("the model fixes its batch at {}, but runs here on {}: "
                        "the result is wrong if it has that size among its constants",
                        *fixed, count_of(rows, "row")));
      }
    }
    const graph::Loss& loss = job.graphs[which].loss;
    if (part.target) part.inputs[loss.target] = *part.target;
    const double fraction = static_cast<double>(rows) / static_cast<double>(job.batch_size);
    parts.push_back({std::move(part.inputs), which, first, fraction, loss.is_sum ? 1 : fraction});
    first += rows;
  }
  return parts;
}

}  // namespace

std::int64_t batch_size_of(const graph::Model& model, const TrainingData& data) {
  const std::int64_t samples = sample_count(model, data.inputs);
  if (samples == 0) throw Error("the inputs hold no sample to train on");
  if (data.batch_size > 0 && samples % data.batch_size != 0) {
    throw failure("batch_size_does_not_divide", {data.batch_size, samples});
  }
  return data.batch_size > 0 ? data.batch_size : samples;
}

std::optional<int> fixed_micro_batches(const graph::Model& model, const TrainingData& data) {
  for (const graph::TensorId id : model.inputs()) {
    const auto& declared = model.tensor(id).declared->tensor_type().shape().dim();
    if (declared.empty() || !data.inputs.contains(std::string(model.tensor(id).name))) continue;
    const std::int64_t rows = declared[0].dim_value();
    const std::int64_t samples = batch_size_of(model, data);
    return rows > 0 && samples % rows == 0 ? std::optional(static_cast<int>(samples / rows)) : std::nullopt;
  }
  return std::nullopt;
}

TrainingJob prepare_training(const graph::Model& model, const TrainingData& data, graph::TrainingSetup setup,
                             int micro_batches) {
  if (!setup.loss) setup.loss = graph::default_loss(model, setup.output);
  // A missing loss is reported before a target that has nowhere to go.
  if (setup.loss == graph::LossKind::graph) graph::final_loss_marker(model);
  const TrainingData all = with_all_inputs(model, data, setup.loss == graph::LossKind::graph);
  TrainingJob job{.model = &model, .batch_size = batch_size_of(model, all)};
  if (micro_batches < 1 || micro_batches > job.batch_size) {
    throw failure("batch_does_not_divide", {job.batch_size, micro_batches});
  }
  bool exact = true;
  for (const TrainingData& batch :
       divide_samples(model, all, static_cast<int>(sample_count(model, all.inputs) / job.batch_size))) {
    job.batches.push_back(make_micro_batches(job, batch, setup, micro_batches));
    const graph::Loss& loss = job.graphs.front().loss;
    for (const graph::LabelInput& labels : loss.labels)
      exact = (weigh_by_labels(labels, job.batches.back()) || loss.is_sum) && exact;
  }
  const std::vector<std::string>& effects = job.graphs.front().loss.micro_batch_warnings;
  if (micro_batches > 1) job.warnings.insert(job.warnings.end(), effects.begin(), effects.end());
  if (!setup.freeze.empty() && job.graphs.front().frozen.empty())
    job.warnings.push_back(in_words({"freeze_names_no_weight", {setup.freeze}}));
  warn_of_merged_weights(job);
  if (!exact)
    job.warnings.emplace_back("the micro-batches ignore different shares of their labels, which changes the result");
  return job;
}

SizedModel size_job(const TrainingJob& job, bool on_cpu) {
  Profile profile = training_profile(job.graphs.front(), *job.model, job.dimensions);
  if (on_cpu) training::count_float32_copies(profile, job.graphs.front().shaped);
  return {std::move(profile), graph_traits()};
}

}  // namespace pipefit
