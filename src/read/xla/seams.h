#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "read/xla/phases_and_roles.h"

namespace pipefit::xla {

using SeamId = std::uint32_t;

/// What one layer's part of a fusion reads.
struct Reads {
  Few<ValueId> values;
  std::vector<SeamId> seams;
  Few<ValueId> reusable;  ///< Those of the values that it reads element by element, and so may overwrite.
};

/// A tensor that passes from one layer to another inside a fusion. The whole program never stores it: each fusion
/// that needs it computes it again from what the other layer left behind. A cut between the layers stores and sends it.
struct Seam {
  InstructionId instruction = kNone;
  std::string scope;
  Phase phase = Phase::forward;
  Reads reads;
  ValueId twin = kNone;  ///< The same tensor, where another fusion does store it for another layer.
  /// The backward pass reads it, and its own layer keeps nothing as large from which to compute it.
  bool needs_stash = false;
};

/// One result of a fusion with several, which another layer computes. A cut would leave it on that layer's side.
struct ForeignResult {
  ValueId value = kNone;
  InstructionId instruction = kNone;
  std::string scope;
  Reads reads;
};

struct Seams {
  std::vector<Seam> seams;
  std::unordered_map<NodeId, Reads> reads;  ///< Of the fusions that have seams or foreign results.
  std::unordered_map<NodeId, std::vector<ForeignResult>> foreign;  ///< Each after those that it reads.
};

/// A layer is here the outermost scope that is numbered like its siblings, such as `model/layers_3`.
[[nodiscard]] Seams find_seams(const Module& module, const Flow& flow, const PhasesAndRoles& meaning);

}  // namespace pipefit::xla
