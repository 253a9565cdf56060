#pragma once

#include <vector>

#include "read/checkpoint/config.h"
#include "read/checkpoint/number_type.h"
#include "read/checkpoint/tensor.h"

namespace pipefit::checkpoint {

inline constexpr std::int64_t kMostBlocks = 10000;

/// The parameters that transformers would give this model. Throws for an architecture that is not described.
std::vector<Tensor> tensors_from_config(const Config& config, const NumberType& type);

}  // namespace pipefit::checkpoint
