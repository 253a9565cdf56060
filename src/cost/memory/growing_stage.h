#pragma once

#include <vector>

#include "cost/memory/holding.h"
#include "pipefit/layers/layers.h"
#include "pipefit/stage/stage_model.h"

namespace pipefit {

/// The layers, reduced to what can differ between one stage and another.
///
/// A variable that only one layer uses is held alike in every stage, so it is folded once into that layer's figures.
/// What is left are the few variables that layers share, and a timeline cut into the few segments that those can tell
/// apart. Adding a layer to a stage then costs O(log segments) for each, however many operations the layer has.
struct FoldedLayers {
  FoldedLayers(const StageModel& stage_model, const Layering& layering);

  struct Raise {
    StepRange positions;
    Bytes bytes;
  };
  struct SharedUse {
    std::uint32_t index;  ///< Into `shared`.
    Uses uses;
  };
  struct Folded {
    Bytes resident = 0;
    Bytes stash = 0;
    std::vector<Raise> raises;
    std::vector<SharedUse> uses;
  };

  const StageModel* model;
  Timeline timeline;
  IdVector<LayerId, Folded> layers;
  std::vector<VariableId> shared;
  IdVector<VariableId, std::uint32_t> shared_index;
  std::vector<std::uint32_t> segment_at;  ///< By position, and one past the last.
  std::vector<Bytes> segment_peaks;       ///< Of the folded variables of the layer that runs there.
};

/// The largest of many values, under additions to ranges of them.
class RangeMaximum {
 public:
  explicit RangeMaximum(const std::vector<Bytes>& values);
  void add(std::size_t begin, std::size_t end, Bytes amount);
  [[nodiscard]] Bytes maximum() const { return nodes_[1].maximum; }

 private:
  struct Node {
    Bytes maximum;  ///< Of the leaves below, with every addition at or below this node.
    Bytes added;
  };
  std::size_t leaves_;
  std::vector<Node> nodes_;
};

/// A stage under the holding rule, grown a layer at a time. Layer A makes x, B reads x and makes y, and C reads y:
///
///     stage A        | A   A |                stage A, B     | A   A   B   B |
///     A's own        |  ###  |                A's own        |  ###          |    folded, so unchanged
///     x, sent        |     ##|                x              |     #####     |    now freed by its last reader
///                                             B's own        |          ###  |    folded
///                                             y, sent        |             ##|
///
/// Adding B lifts B's segments into the stage and applies the rule again to x and y alone.
class GrowingStage {
 public:
  explicit GrowingStage(const FoldedLayers& layers);

  void clear();
  void add(LayerId layer);

  [[nodiscard]] Bytes resident() const { return resident_; }
  [[nodiscard]] Bytes memory() const { return resident_ + live_.maximum(); }
  [[nodiscard]] Bytes stash() const { return stash_; }
  [[nodiscard]] const Traffic& traffic() const { return traffic_; }

 private:
  struct SharedState {
    Uses uses;
    Holding holding;
    bool seen = false;
  };

  void use(std::uint32_t index, Uses uses);
  void replace(VariableId variable, const Holding& before, const Holding& after);
  void raise(StepRange positions, Bytes bytes);

  const FoldedLayers* folded_;
  RangeMaximum empty_;
  RangeMaximum live_;
  std::vector<SharedState> states_;
  std::vector<std::uint32_t> seen_;
  Bytes resident_ = 0;
  Bytes stash_ = 0;
  Traffic traffic_;
};

}  // namespace pipefit
