#pragma once

#include "pipefit/graph/model.h"
#include "pipefit/graph/shapes.h"
#include "pipefit/graph/training_graph.h"
#include "pipefit/read/read.h"
#include "profile/traits.h"

// pipefit/read/onnx.h and onnx_training.h say how nodes and tensors become operations and variables.

namespace pipefit {

inline ModelTraits graph_traits() { return {ModelKind::graph, "onnxruntime"}; }

Profile forward_profile(const graph::Model& model, const graph::Shapes& shapes);

/// Keeps those that the model has in Profile::dimensions, and notes the others.
void record_dimensions(const graph::Model& model, const Dimensions& dimensions, Profile& profile);

/// Identifies the model, whatever its dimensions.
std::string graph_fingerprint(const graph::Model& model);

/// Of the forward and backward pass of one micro-batch. `training` was made from `model` at `dimensions`.
Profile training_profile(const graph::TrainingGraph& training, const graph::Model& model, const Dimensions& dimensions);

/// To plan with: it also trains the weights that no gradient reaches in the graph. See graph::PlannedGraph.
Profile training_profile(const graph::Model& model, const Dimensions& dimensions, const TrainingRequest& request);

}  // namespace pipefit
