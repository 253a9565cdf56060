#include "pipefit/runtime/pipeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/task.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/runtime/npy.h"
#include "pipefit/runtime/stages.h"
#include "runtime/data/result_files.h"
#include "runtime/planning.h"

namespace pipefit {
namespace {

constexpr const char* kActivationsTag = "activations";
constexpr const char* kOutputTag = "output";

/// What one stage exchanges with the others. Both ends of a message list its tensors in the order of the split.
struct Routes {
  std::map<int, std::vector<std::string>> receives;
  std::map<int, std::vector<std::string>> sends;
  std::vector<std::string> inputs;   ///< Of the whole model.
  std::vector<std::string> outputs;  ///< Of the whole model.
};

int stage_of_output(const graph::BoundaryTensor& tensor) {
  return tensor.from == graph::BoundaryTensor::kModelInput ? tensor.to.back() : tensor.from;
}

Routes routes_of(const graph::ModelSplit& split, int stage) {
  Routes routes;
  for (const graph::BoundaryTensor& tensor : split.tensors) {
    if (tensor.is_output && stage_of_output(tensor) == stage) routes.outputs.push_back(tensor.name);
    for (const int reader : tensor.to) {
      if (tensor.from == stage) routes.sends[reader].push_back(tensor.name);
      if (reader != stage) continue;
      (tensor.from == graph::BoundaryTensor::kModelInput ? routes.inputs : routes.receives[tensor.from])
          .push_back(tensor.name);
    }
  }
  return routes;
}

std::vector<Tensor> pick(const NamedTensors& tensors, const std::vector<std::string>& names) {
  std::vector<Tensor> picked;
  picked.reserve(names.size());
  for (const std::string& name : names) picked.push_back(tensors.at(name));
  return picked;
}

void name_tensors(NamedTensors& named, const std::vector<std::string>& names, std::vector<Tensor> tensors) {
  for (std::size_t index = 0; index < names.size(); ++index) named[names[index]] = std::move(tensors.at(index));
}

/// One micro-batch through one stage. Returns the outputs of the whole model that it made.
std::vector<Tensor> run_pass(StageContext& stage, Session& session, const Routes& routes, const NamedTensors& batch,
                             int micro_batch) {
  NamedTensors held;
  for (const auto& [from, names] : routes.receives) name_tensors(held, names, stage.receive(from, kActivationsTag));
  for (const std::string& name : routes.inputs) held[name] = stage.meter().adopt(batch.at(name));
  stage.busy(fmt::format("micro-batch {}", micro_batch),
             [&] { name_tensors(held, session.outputs(), session.run(pick(held, session.inputs()), stage.stop())); });
  for (const auto& [to, names] : routes.sends) stage.send(to, kActivationsTag, pick(held, names));
  std::vector<Tensor> outputs = pick(held, routes.outputs);
  for (Tensor& output : outputs) output = output.uncharged();
  return outputs;
}

/// Whether the first axis of the output is as long as that of some input, in every micro-batch.
bool starts_with_batch(std::span<const Tensor> parts, std::span<const NamedTensors> batches) {
  const auto rows = [](const Tensor& tensor) { return tensor.layout().shape.empty() ? -1 : tensor.layout().shape[0]; };
  return std::ranges::any_of(batches.front(), [&](const auto& input) {
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const std::int64_t input_rows = rows(batches[part % batches.size()].at(input.first));
      if (input_rows < 0 || rows(parts[part]) != input_rows) return false;
    }
    return true;
  });
}

void write_outputs(StageContext& stage, const graph::ModelSplit& split, std::span<const NamedTensors> batches,
                   const ResultFiles& files) {
  for (const graph::BoundaryTensor& tensor : split.tensors) {
    if (!tensor.is_output) continue;
    const std::vector<Tensor> parts = stage.receive(stage_of_output(tensor), kOutputTag, false);
    if (parts.size() > 1 && !starts_with_batch(parts, batches)) {
      log_warning(
          fmt::format("output '{}' does not start with the batch: its file holds the {} results one after "
                      "another, which may differ from the result for the whole batch",
                      tensor.name, parts.size()));
    }
    write_npy(files.at(tensor.name), parts);
  }
}

/// Covers whatever decides the messages of a run.
std::string run_fingerprint(const graph::ModelSplit& split, const PipelineOptions& options) {
  StableHash hash;
  hash.add(options.micro_batches).add(options.output_folder.empty() ? 0 : 1);
  for (const onnx::ModelProto& stage : split.stages) hash.add(stage.graph().node_size());
  for (const graph::BoundaryTensor& tensor : split.tensors) {
    hash.add(tensor.name).add(tensor.from).add(graph::to_string(tensor.type));
    for (const int reader : tensor.to) hash.add(reader);
  }
  return hash.hex();
}

void run_stage(StageContext& stage, const graph::ModelSplit& split, std::span<const NamedTensors> batches,
               const PipelineOptions& options, const ResultFiles& files) {
  stage.require_agreement(run_fingerprint(split, options));
  const bool keeps_outputs = !options.output_folder.empty();
  if (keeps_outputs && stage.index() == 0) graph::make_folder(options.output_folder);
  WeightSource weights = options.weights;
  weights.stop = stage.stop();
  Session session(split.stages[stage.index()], weights, stage.meter(), options.sessions.at(stage.index()));
  const Routes routes = routes_of(split, stage.index());
  std::vector<std::vector<Tensor>> results(routes.outputs.size());
  std::optional<Task> progress;

  stage.start_clock();
  if (stage.index() == 0) progress.emplace("running", options.micro_batches);
  for (int micro_batch = 0; micro_batch < options.micro_batches; ++micro_batch) {
    // A stage further on is that many more micro-batches behind.
    for (const auto& [to, names] : routes.sends) stage.wait_for_receiver(to, to - stage.index() + 1);
    std::vector<Tensor> outputs = run_pass(stage, session, routes, batches[micro_batch % batches.size()], micro_batch);
    for (std::size_t index = 0; keeps_outputs && index < outputs.size(); ++index) {
      results[index].push_back(std::move(outputs[index]));
    }
    if (progress) progress->advance();
  }
  stage.stop_clock();

  if (!keeps_outputs) return;
  for (std::vector<Tensor>& parts : results) stage.send(0, kOutputTag, std::move(parts));
  if (stage.index() == 0) write_outputs(stage, split, batches, files);
}

}  // namespace

std::optional<RunReport> run_pipeline(const graph::ModelSplit& split, std::span<const NamedTensors> batches,
                                      const PipelineOptions& options) {
  std::vector<std::string> kept;
  for (const graph::BoundaryTensor& tensor : split.tensors) {
    if (tensor.is_output && !options.output_folder.empty()) kept.push_back(tensor.name);
  }
  const ResultFiles files = declare_result_files(kept, options.output_folder);
  std::vector<std::optional<Bytes>> limits = options.limits;
  limits.resize(split.stages.size());
  std::optional<RunReport> report = run_stages(limits, [&, &callbacks = CallbackScope::current()](StageContext& stage) {
    const CallbackScope scope(callbacks);
    run_stage(stage, split, batches, options, files);
  });
  if (report) report->micro_batches = options.micro_batches;
  return report;
}

std::vector<double> measure_nodes(const graph::Model& model, const NamedTensors& inputs, const WeightSource& weights,
                                  int threads, int runs) {
  std::vector<double> seconds;
  run_stages({std::nullopt}, [&](StageContext& stage) {
    WeightSource source = weights;
    source.stop = stage.stop();
    Session session(model.proto(), source, stage.meter(), {.threads = threads, .time_nodes = true});
    const std::vector<Tensor> feeds = pick(inputs, session.inputs());
    for (int run = 0; run < runs; ++run) session.run(feeds, stage.stop());
    seconds = session.node_seconds();
  });
  return seconds;
}

void set_measured_times(Profile& profile, std::span<const double> seconds) {
  // A Constant does not run at all, but a time of zero would mean that it is unknown.
  constexpr double kNoTime = 1e-9;
  for (const OperationId id : profile.operations.ids()) {
    profile.operations[id].work.time = std::max(seconds[id.index()], kNoTime);
  }
  profile.time_origin = Origin::measured;
}

RunReport operation_timeline(const Profile& profile) {
  StageReport stage{.layer_from = "first operation", .layer_to = "last"};
  for (const Operation& operation : profile.operations) {
    stage.spans.push_back({operation.name, stage.seconds, operation.work.time});
    stage.seconds += operation.work.time;
  }
  return {.stages = {stage}, .seconds = stage.seconds};
}

std::vector<Note> differences_from_plan(const graph::Model& model, const Dimensions& dimensions,
                                        std::span<const SessionOptions> sessions) {
  const graph::Shapes shapes = graph::infer_shapes(model, dimensions);
  const auto on_cpu = [](const SessionOptions& session) { return is_cpu_provider(session.provider); };
  const auto has_type = [&](std::int32_t type) {
    for (std::size_t index = 0; index < model.tensors().size(); ++index) {
      if (shapes[graph::TensorId(index)].element == type) return true;
    }
    return false;
  };
  std::vector<Note> notes;
  if (std::ranges::any_of(sessions, on_cpu) && has_type(onnx::TensorProto::FLOAT16)) {
    notes.push_back({"cpu_widens_float16"});
  }
  if (std::ranges::any_of(sessions, on_cpu) && has_type(onnx::TensorProto::BFLOAT16)) {
    notes.push_back({"cpu_lacks_bfloat16"});
  }
  if (std::ranges::any_of(sessions, [](const SessionOptions& session) { return session.threads > 1; }) &&
      std::ranges::any_of(model.graph().node(), [](const onnx::NodeProto& node) { return node.op_type() == "Conv"; })) {
    notes.push_back({"convolution_space_per_thread"});
  }
  if (std::ranges::any_of(sessions, &SessionOptions::optimize)) {
    notes.push_back({"graph_was_rewritten"});
  }
  if (!std::ranges::all_of(sessions, on_cpu)) {
    notes.push_back({"only_host_memory_measured"});
  }
  return notes;
}

}  // namespace pipefit
