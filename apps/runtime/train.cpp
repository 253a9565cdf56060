#include "pipefit/runtime/train.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "pipefit/core/file.h"
#include "pipefit/core/log.h"
#include "pipefit/core/text.h"
#include "pipefit/runtime/npy.h"
#include "pipefit/runtime/pipeline.h"
#include "pipefit/runtime/stages.h"
#include "running.h"
#include "runtime/data/result_files.h"
#include "train_options.h"

namespace pipefit::app {
namespace {

graph::TrainingSetup training_setup(const TrainCommand& command) {
  const Request request = with_saved_options(command.model.request);
  graph::TrainingSetup setup{
      .output = command.loss_on, .added = added_losses(command), .freeze = request.use(&Deployment::freeze)};
  if (const std::string& loss = request.use(&Deployment::loss); !loss.empty()) setup.loss = graph::parse_loss(loss);
  return setup;
}

TrainingData read_training_data(const TrainCommand& command, const graph::Model& model,
                                const graph::TrainingSetup& setup, int micro_batches) {
  const RuntimeArguments& runtime = command.runtime;
  TrainingData data{.inputs = read_inputs(model.graph(), runtime.inputs, true), .batch_size = command.batch_size};
  if (!command.target.empty()) data.target = read_npy(command.target);
  if (runtime.random_inputs)
    add_random_data(data, model, command.model.request.deployment.dimensions, setup, std::max(micro_batches, 1),
                    runtime.seed);
  return data;
}

/// A typed count wins, then the model's fixed batch, then a saved plan's count.
int choose_micro_batches(const TrainCommand& command, const graph::Model& model, const TrainingData& data,
                         int planned) {
  const int wanted = command.model.request.deployment.micro_batches > 0
                         ? planned
                         : fixed_micro_batches(model, data).value_or(std::max(planned, 1));
  const std::int64_t samples = batch_size_of(model, data);
  if (wanted <= samples) return wanted;
  log_warning(fmt::format("the batch has {}, so there are {} micro-batches, not {}", count_of(samples, "sample"),
                          samples, wanted));
  return static_cast<int>(samples);
}

void list_weights(const TrainingJob& job) {
  const graph::TrainingGraph& training = job.graphs.front();
  const graph::Loss& loss = training.loss;
  log_info(loss.kind == graph::LossKind::graph
               ? fmt::format("the loss is the graph's tensor '{}'", loss.tensor)
               : fmt::format("the loss is {} of '{}'", graph::name_of(loss.kind), loss.output));
  std::vector<std::string> trained;
  for (const graph::Parameter& parameter : training.parameters) {
    if (parameter.kind == graph::Parameter::Kind::weight) trained.push_back(parameter.name);
  }
  const auto list = [](std::string_view what, const std::vector<std::string>& names) {
    if (!names.empty())
      log_info(fmt::format("{} {}: {}", what, count_of(std::ssize(names), "weight"), fmt::join(names, ", ")));
  };
  list("training", trained);
  list("--freeze keeps", training.frozen);
  list("no gradient reaches", training.unreached);
}

/// The standard-operator graph of one whole batch, for --save-graph and --fetch.
TrainingJob prepare_inspection(const TrainCommand& command, const graph::Model& model, TrainingData data,
                               graph::TrainingSetup setup) {
  if (const int parts = fixed_micro_batches(model, data).value_or(1); parts > 1) {
    data.batch_size = batch_size_of(model, data) / parts;
    log_info(fmt::format("the model fixes its batch, so --fetch and --save-graph take the first {}",
                         count_of(data.batch_size, "sample")));
  }
  setup.fetch = command.fetch;
  setup.portable = true;
  return prepare_training(model, data, std::move(setup), 1);
}

void write_inspection(const TrainCommand& command, const TrainingJob& job, const NamedTensors& weights,
                      const ResultFiles& fetched) {
  const TrainOptions& options = command.options;
  for (const std::string& path : command.graph_files) {
    if (is_json_file(path)) {
      write_file(path, graph::to_json(job.graphs.front()));
    } else {
      save_model(graph::to_onnx(job.graphs.front()), weights, options.weights, path);
    }
  }
  if (command.fetch.empty()) return;
  for (const auto& [name, tensor] :
       fetch_tensors(job, command.fetch, weights, options.weights, {.threads = command.runtime.stage_threads})) {
    write_npy(fetched.at(name), tensor);
  }
}

int train_model(TrainCommand& command) {
  const Rank rank = launched_rank().value_or(Rank{});
  Deployment& deployment = command.model.request.deployment;
  deployment.training = true;
  // These shape the data, even where nothing is planned.
  command.model.request.use(&Deployment::training);
  command.model.request.use(&Deployment::dimensions);
  command.model.request.use(&Deployment::micro_batches);
  default_to_ranks(deployment);
  check_train_options(command, rank.index == 0);
  const ResultFiles fetched = declare_result_files(command.fetch, command.output_folder);
  const graph::Model model = load_onnx(command.model.path);
  check_saved_models(command, model, rank.index == 0);
  const graph::TrainingSetup setup = training_setup(command);
  const int asked = with_saved_options(command.model.request).deployment.micro_batches;
  const TrainingData data = read_training_data(command, model, setup, asked);
  deployment.micro_batches = choose_micro_batches(command, model, data, asked);
  std::optional<TrainingJob> inspection;
  if (!command.fetch.empty() || !command.graph_files.empty())
    inspection = prepare_inspection(command, model, data, setup);
  if (!command.fetch.empty() && rank.index == 0) graph::make_folder(command.output_folder);
  // With no step to take there is nothing to plan, and the model needs no weight that trains.
  if (inspection && command.options.steps == 0 && command.options.checkpoint.file.empty() &&
      command.model_file.empty()) {
    command.options.weights = {model.directory(), command.runtime.random_weights, command.runtime.seed};
    if (rank.index != 0) return kDone;
    for (const std::string& warning : inspection->warnings) log_warning(warning);
    write_inspection(command, *inspection, {}, fetched);
    return kDone;
  }

  const TrainingJob job = prepare_training(model, data, setup, deployment.micro_batches);
  take_dimensions(deployment.dimensions, model, job.batches.front().front().inputs);
  const bool on_cpu = std::ranges::all_of(command.runtime.providers, is_cpu_provider);
  const ParsedModel sized_by_the_data{std::make_shared<const SizedModel>(size_job(job, on_cpu))};
  const PlanResult planned = evaluate(sized_by_the_data, command.model.request, false);
  if (rank.index == 0) {
    list_weights(job);
    for (const std::string& warning : job.warnings) log_warning(warning);
    if (!planned.plan.fits) log_warning("the plan does not fit: pipefit plan --training says why, and what would");
  }

  TrainOptions& options = command.options;
  options.return_weights = inspection || !command.model_file.empty();
  options.weights = weight_source(command.runtime, model);
  options.sessions = session_options(command.runtime, planned.plan);
  options.limits = memory_limits(command.runtime, planned.plan);
  keep_freed_memory();
  std::optional<TrainResult> result = train(job, planned, options);
  if (!result) return kDone;
  for (const Note& note : differences_from_plan(job.graphs.front().shaped.model(), {}, options.sessions)) {
    // Training computes on 16-bit floats between casts of its own, and predicts them.
    if (!on_cpu || (note.code != "cpu_widens_float16" && note.code != "cpu_lacks_bfloat16"))
      result->report.notes.push_back(in_words(note));
  }
  if (!command.model_file.empty()) save_model(model.proto(), result->weights, options.weights, command.model_file);
  const int code = finish_run(std::move(result->report), planned, command.runtime, command.output);
  if (inspection) write_inspection(command, *inspection, result->weights, fetched);
  return code;
}

}  // namespace

Action define_train(CLI::App& command) {
  auto train = std::make_shared<TrainCommand>();
  add_train_options(command, *train);
  add_examples(command,
               {"train model.onnx --devices 2 --micro-batches 8 --input input_ids=ids.npy --target labels.npy \\\n"
                "      --loss cross-entropy --optimizer adam --lr 1e-3 --steps 100 --save-model trained.onnx",
                "train model.onnx --random-inputs --steps 0 --save-graph training.json"});
  return guarded(train->model.request, [train] { return train_model(*train); });
}

}  // namespace pipefit::app
