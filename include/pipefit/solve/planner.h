#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipefit/solve/plan.h"

namespace pipefit {

/// Finds the layers and, if `options` ask for training, adds its state.
Problem make_problem(Profile profile, const PlanOptions& options = {}, const LayerOptions& layer_options = {});

/// The best split of the problem, or the best effort if none fits.
Plan make_plan(const Problem& problem, const PlanOptions& options);

/// What a given split costs on the devices of `options`.
Plan cost_split(const Problem& problem, const PlanOptions& options, const Split& split);

/// What given stages cost. Of each, only `operations`, `device` and `recomputed` are read.
Plan cost_assignment(const Problem& problem, const PlanOptions& options, std::vector<Stage> stages,
                     const std::vector<Device>& devices = {});

/// make_plan for each device count that the model has enough layers for.
std::vector<Plan> sweep_devices(const Problem& problem, const PlanOptions& options, const std::vector<int>& counts);

/// Stage `stage` of `stages` if it held layers `first` to `last`, for many such ranges at once.
struct StageQuery {
  int stage = 0;
  LayerId first;
  LayerId last;
};
std::vector<Stage> cost_stages(const Problem& problem, const PlanOptions& options, int stages,
                               const std::vector<StageQuery>& queries);

/// Another split of the same problem, for comparison.
struct Alternative {
  std::string name;  ///< "best", "even", "greedy", "default" (the framework's) or "layers" (the best uncut).
  Plan plan;
};

/// The largest value of a dimension that fits.
struct Maximum {
  std::string dimension;
  std::int64_t value = 0;                ///< 0 if not even 1 fits.
  std::optional<std::int64_t> baseline;  ///< The same for the framework's default split, or else the even one.
  std::string baseline_name;
  std::optional<std::int64_t> configured;  ///< What the model is configured for, if that is less.
  bool at_limit = false;                   ///< The search stopped at its ceiling, not for want of memory.
};

/// A plan with everything that is shown beside it.
struct PlanResult {
  Problem problem;
  PlanOptions options;
  Plan plan;
  std::vector<Alternative> alternatives;
  std::vector<std::string> advice;  ///< If it does not fit, why, and what would; the most useful first.
  std::optional<Maximum> maximum;
  std::optional<int> devices_needed;            ///< If it does not fit: the fewest devices of this size that would.
  std::optional<Bytes> memory_needed;           ///< Likewise, the least --memory on this many devices.
  std::map<std::string, std::string> settings;  ///< The options that made it, as typed. A saved plan keeps them.
  std::vector<std::string> unused_options;      ///< The names of those that were given and had no effect.
  std::vector<Note> coded_advice;               ///< That not yet in words. It follows `advice`.
};

/// make_plan, with advice if it does not fit, and with the alternatives if `compare` is set.
PlanResult plan_and_compare(Problem problem, const PlanOptions& options, bool compare = true);

/// The plan at the largest value of `dimension` that fits. `guess` is a value that the model accepts.
PlanResult maximize(const ProblemSource& source, const PlanOptions& options, const std::string& dimension,
                    std::int64_t guess = 1);

}  // namespace pipefit
