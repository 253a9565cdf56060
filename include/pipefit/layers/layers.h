#pragma once

#include <string>
#include <vector>

#include "pipefit/profile/profile.h"

namespace pipefit {

using LayerId = Id<struct LayerTag>;

struct Layer {
  std::string name;    ///< Unique: "3", "decoder.block.3", "embeddings".
  bool block = false;  ///< One of the model's repeated blocks.
  std::string stack;   ///< For a block, the dotted path of its list of blocks: "model.layers".
  /// The dotted path of the first module that runs in it: "model.layers.3". Empty if there is none, or if the model
  /// calls it more than once, so that it cannot mark a cut.
  std::string module;
  std::vector<std::string> modules;     ///< All its outermost modules, in the order in which they run.
  std::vector<OperationId> operations;  ///< In schedule order; never empty.
};

/// Every operation in exactly one layer, with the layers in pipeline order: no forward operation reads from a later
/// layer. A layer's backward and update operations are in that layer.
struct Layering {
  IdVector<LayerId, Layer> layers;
  IdVector<OperationId, LayerId> layer_of;
  IdVector<OperationId, std::string> reason;  ///< Why it is in that layer, in a few words.
  std::vector<std::string> notes;
  std::vector<Note> coded_notes;  ///< Those not yet in words. They follow `notes`.
};

struct LayerOptions {
  std::string regex;  ///< --layer-regex; empty to find the layers.
};

/// Finds the repeated blocks from scopes, or else from weight names, or else from the model's narrow points, and
/// places every other operation by data flow. Time is near linear in the operations.
Layering find_layers(const Profile& profile, const LayerOptions& options = {});

}  // namespace pipefit
