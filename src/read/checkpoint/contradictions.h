#pragma once

#include <optional>

#include "read/checkpoint/model.h"

/// Where a configuration and the stored shapes disagree, the shapes are counted and a note names the settings.
namespace pipefit::checkpoint {

/// The side of a block's matrix that is not the model's width. Nothing if the block has no such matrix, or several,
/// or if its packing hides that side.
std::optional<std::int64_t> stored_width(const Model& model, const Unit& block, Part part);

/// Likewise, of the projection to the vector that latent attention caches.
std::optional<std::int64_t> stored_latent_width(const Model& model, const Unit& block);

/// Every other width is measured against this one, so it comes first.
void correct_hidden_size(Model& model);

/// Needs the shapes of the blocks.
void note_contradictions(Model& model);

}  // namespace pipefit::checkpoint
