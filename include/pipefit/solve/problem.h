#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipefit/layers/layers.h"
#include "pipefit/stage/device.h"
#include "pipefit/stage/training.h"

namespace pipefit {

enum class Objective : std::uint8_t { memory, time };
enum class Solver : std::uint8_t { optimal, greedy };
enum class Granularity : std::uint8_t { layer, operation };

/// The first layer of each stage, rising from 0.
using Split = std::vector<std::size_t>;

struct PlanOptions {
  int devices = 0;              ///< 0 takes the count from the lists below or the file, or else the fewest that fit.
  std::vector<Device> presets;  ///< None, one for all devices, or one for each.
  std::vector<Bytes> memory;    ///< Per tile, likewise. It overrides the presets and the profile.
  std::vector<Bytes> reserve;   ///< Held back from each tile, likewise.
  double usable_fraction = 1;   ///< Of the memory, before the reserve is taken off.
  double bandwidth = 0;         ///< Bytes a second across a cut; 0 takes the preset's.
  Objective objective = Objective::memory;
  Solver solver = Solver::optimal;
  Granularity granularity = Granularity::layer;
  int micro_batches = 0;  ///< 0 for the default.
  std::optional<TrainingOptions> training;
  std::vector<int> split;  ///< A split to cost in place of solving: blocks, or layers, in each stage.
  double time_limit = 0;   ///< Seconds for a search that may be long; 0 for the default.
};

struct ProblemRules;

/// A model ready to be split, with the rules of the framework that will run it.
struct Problem {
  Profile profile;
  Layering layering;
  std::vector<bool> may_start_stage;  ///< By layer; empty allows a cut anywhere.
  std::string framework;              ///< Whose rules these are; may be empty.
  /// The framework's own split into that many stages, if it has one: the baseline for the gain.
  std::function<std::optional<Split>(int stages)> default_split;
  std::vector<std::string> notes;
  std::vector<Note> coded_notes;  ///< Those not yet in words. They follow `notes`.
  /// Set by evaluate(). Null takes the rules of the profile's own back end, and costs a device with several stages as
  /// the sum of their peaks, which is never too low.
  std::shared_ptr<const ProblemRules> rules;
};

/// Makes the problem with some dimensions changed.
using ProblemSource = std::function<Problem(const Dimensions& changes)>;

}  // namespace pipefit
