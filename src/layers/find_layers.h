#pragma once

#include "pipefit/layers/layers.h"
#include "profile/traits.h"

namespace pipefit {

/// The layers of a model, as pipefit/layers/layers.h describes them.
Layering find_layers(const Profile& profile, const ModelTraits& traits, const LayerOptions& options);

/// The indices of the layers that are blocks.
std::vector<std::size_t> block_layers(const Layering& layering);

}  // namespace pipefit
