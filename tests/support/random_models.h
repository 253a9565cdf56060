#pragma once

#include <functional>
#include <random>
#include <vector>

#include "pipefit/solve/planner.h"

namespace pipefit::testing {

/// Builds a one-tile problem an operation at a time.
class ModelMaker {
 public:
  ModelMaker();
  VariableId input(Bytes bytes);
  VariableId weight(Bytes bytes);
  void next_layer(bool block = true);
  /// Adds an operation to the latest layer and returns its output.
  VariableId operation(std::vector<VariableId> inputs, Bytes output_bytes, double time = 1);
  VariableId view(VariableId of);
  Problem finish(VariableId result, const std::optional<TrainingOptions>& training = std::nullopt);

 private:
  Problem problem_;
};

/// Layers alike: each reads a weight, makes an inner tensor, and hands on another.
Problem like_layers(int layers, Bytes weight, Bytes inner, Bytes handed_on,
                    const std::optional<TrainingOptions>& training = std::nullopt);

/// Uneven layers with skip connections, tied weights, views and unread outputs.
Problem random_problem(std::mt19937& random, int layers, const std::optional<TrainingOptions>& training = std::nullopt);

int pick(std::mt19937& random, int least, int most);

/// Every way to cut `layers` layers into `stages` runs.
void for_each_split(std::size_t layers, int stages, const std::function<void(const Split&)>& visit);

}  // namespace pipefit::testing
