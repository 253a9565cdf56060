#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipefit/solve/problem.h"

namespace pipefit::backend {

/// An argument of the compiled function that is a weight, or some layers' part of one that a scan steps through.
struct Parameter {
  std::string path;             ///< The argument's name and then the keys: "params/layers_0/kernel".
  std::int64_t first = 0;       ///< The first iteration that is meant.
  std::int64_t end = 0;         ///< One past the last.
  std::int64_t iterations = 0;  ///< Of the whole scan; 0 if the array is not stacked.
};

/// Sets each Layer::modules to the parameters that the layer needs. Refuses a program that has no paths for them.
void list_parameters(Problem& problem);

/// Those of a run of layers, each once, in the order of their paths. list_parameters must have run.
std::vector<Parameter> parameters_of(const Problem& problem, LayerId first, LayerId last);

}  // namespace pipefit::backend
