#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "output/profile/liveness.h"
#include "pipefit/stage/stage_model.h"

namespace pipefit {

/// The whole program on one device.
struct WholeProgram {
  MemoryUse memory;
  Bytes peak = 0;              ///< Of the fullest tile: the compiler's figure, or else the stage model's.
  std::vector<Bytes> by_tile;  ///< Likewise for every tile; empty on a one-tile device.
  TileIndex fullest_tile = 0;
};

WholeProgram whole_program(const StageModel& model);

struct TensorRow {
  const Variable* variable = nullptr;
  Bytes bytes = 0;
  std::string scope;
  std::string source;
};

/// A tensor with the scope and source line of the operation that makes it, or else of the first that uses it.
TensorRow tensor_row(const StageModel& model, VariableId id, Bytes bytes);

/// The figures of `pipefit summary`. It points into the profile.
struct Summary {
  WholeProgram whole;
  BytesByRole role_totals;  ///< Of every tensor with its own storage in device memory, whenever it is live.
  std::vector<TensorRow> largest;
  std::vector<TileIndex> fullest_tiles;

  TileHistory history;  ///< Of the fullest tile.
  OperationId peak_operation;
  std::size_t live_count = 0;
  Bytes padding = 0;                   ///< Within the bytes live at the peak.
  Bytes code = 0;                      ///< Code and vertex state on that tile, besides the live bytes.
  std::optional<Bytes> fragmentation;  ///< Allocated but not live at the peak, where the compiler packs a heap.
  std::vector<TensorRow> live;
};

Summary summarise(const StageModel& model, std::size_t top);

}  // namespace pipefit
