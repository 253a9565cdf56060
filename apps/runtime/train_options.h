#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "pipefit/runtime/train.h"
#include "running.h"

namespace pipefit::app {

/// The arguments of `pipefit train`.
struct TrainCommand {
  ModelOptions model;
  RuntimeArguments runtime;
  OutputOptions output;
  TrainOptions options;

  std::string target;
  std::int64_t batch_size = 0;
  std::string loss_on;
  std::vector<std::string> added_losses;  ///< NAME or NAME=WEIGHT
  bool has_learning_rate = false;
  std::map<std::string, Optimizer> settings;  ///< The options given that only one optimiser reads.

  std::string model_file;
  std::vector<std::string> graph_files;
  std::vector<std::string> fetch;
  std::string output_folder;
};

void add_train_options(CLI::App& command, TrainCommand& train);

/// Refuses now what would otherwise fail, or destroy an input, after hours of training. If this process `writes` the
/// results, it tries each file.
void check_train_options(const TrainCommand& train, bool writes);

/// The same for the weights that --save-model and --save-graph write.
void check_saved_models(const TrainCommand& train, const graph::Model& model, bool writes);

std::vector<graph::AddedLoss> added_losses(const TrainCommand& train);

bool is_json_file(const std::string& path);

}  // namespace pipefit::app
