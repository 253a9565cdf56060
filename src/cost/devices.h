#pragma once

#include <span>

#include "pipefit/stage/stage_model.h"

namespace pipefit {

/// Whether it has the name of a preset that is a GPU.
bool is_gpu(const Device& device);

/// The fullest device is the one with the largest share of its memory in use. So that the objective stays in bytes,
/// a device's bytes are multiplied by this: the largest memory of any, over its own.
double fullness_weight(const CostRules& rules, const Device& device, std::span<const Device> all);

}  // namespace pipefit
