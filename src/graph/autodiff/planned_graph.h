#pragma once

#include <string>
#include <vector>

#include "pipefit/graph/training_graph.h"

namespace pipefit::graph {

/// A training graph to size, never to run. An export loses a straight-through estimator's backward function, and has
/// no loss for a second output, so it leaves weights without a gradient that do train in the model's own framework.
/// Here they get one:
///
///     w -- Round -- MatMul -- loss        Round stashes its input and passes a gradient of that size back
///                     \-- head -- output  the output's mean is added to the loss
struct PlannedGraph {
  TrainingGraph training;
  std::vector<std::string> assumed;  ///< The weights that only these assumptions train.
  std::string own_loss;              ///< The loss before other outputs were added to it.
  bool trains_assumed = true;        ///< False if their paths cannot be differentiated: `training` leaves them out.
};

PlannedGraph make_planned_graph(const Model& model, const Shapes& shapes, const TrainingSetup& setup);

}  // namespace pipefit::graph
