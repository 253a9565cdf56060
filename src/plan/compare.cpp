#include "plan/compare.h"

#include <utility>

#include "core/task.h"
#include "plan/advice.h"
#include "plan/planner.h"
#include "plan/splits.h"

namespace pipefit {
namespace {

std::vector<Alternative> find_alternatives(Planner& planner, const Problem& problem, PlanOptions options,
                                           const Plan& plan) {
  std::vector<Alternative> alternatives;
  const bool own_choice = !options.split.empty() || options.solver == Solver::greedy;
  const bool by_operation = plan.granularity == Granularity::operation;
  options.devices = stated_devices(problem.profile, options);
  if (options.devices == 0) options.devices = static_cast<int>(plan.devices.size());
  options.split.clear();
  options.solver = Solver::optimal;
  options.granularity = Granularity::layer;
  if (is_workload(problem) || options.devices == 1 || options.devices > planner.most_devices(options)) {
    return alternatives;
  }
  const int stages = options.devices * chunks_of(options);
  if (own_choice || by_operation) alternatives.push_back({by_operation ? "layers" : "best", planner.plan(options)});
  if (const auto split = framework_split(problem, planner.may_start(), stages)) {
    alternatives.push_back({"default", planner.cost(options, *split)});
  }
  alternatives.push_back({"even", planner.cost(options, even_split(problem.layering, planner.may_start(), stages))});
  if (chunks_of(options) == 1) alternatives.push_back({"greedy", planner.greedy(options, options.devices)});
  return alternatives;
}

}  // namespace

std::vector<Plan> plan_each_count(const Problem& problem, const PlanOptions& options, const std::vector<int>& counts) {
  Planner planner(problem);
  const Task progress("planning each device count", std::ssize(counts));
  std::vector<Plan> plans;
  PlanOptions each = options;
  for (const int count : counts) {
    each.devices = count;
    const bool possible =
        count <= planner.most_devices(each) && (chunks_of(each) == 1 || each.micro_batches % count == 0);
    // If no count is possible, the last one is tried for the sake of its error.
    if (possible || (plans.empty() && count == counts.back())) {
      plans.push_back(planner.plan(each));
      plans.back().devices_offered = count;
    }
    progress.advance();
  }
  return plans;
}

PlanResult plan_with_advice(Problem problem, const PlanOptions& options, bool compare) {
  PlanResult result{.problem = std::move(problem), .options = options};
  Planner planner(result.problem);
  result.plan = planner.plan(options);
  if (compare) result.alternatives = find_alternatives(planner, result.problem, options, result.plan);
  for (const auto& [name, best] : result.alternatives) {
    const bool as_good = result.plan.fits && result.plan.bottleneck() <= best.bottleneck();
    if (name == "best" && best.optimal && as_good) result.plan.optimal = true;
  }
  if (!result.plan.fits) add_advice(planner, result.problem, result);
  return result;
}

}  // namespace pipefit
