#pragma once

#include <vector>

#include "pipefit/graph/model.h"
#include "pipefit/graph/shapes.h"

namespace pipefit {

/// The tensors that hold a decoder's keys and values.
struct CacheTensors {
  std::vector<graph::TensorId> past;     ///< Inputs of the model.
  std::vector<graph::TensorId> present;  ///< Outputs: the past with the new tokens added.
};

/// They are known by their place in an attention operator, or by the names that exporters give them.
CacheTensors cache_tensors(const graph::Model& model, const graph::Shapes& shapes);

}  // namespace pipefit
