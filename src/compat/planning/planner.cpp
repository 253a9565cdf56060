// The released planner, whose problems a caller may build and change by hand.

#include "plan/planner.h"

#include <array>
#include <utility>

#include "output/emit/emitters.h"
#include "pipefit/output/frameworks.h"
#include "plan/compare.h"

namespace pipefit {
namespace {

constexpr std::size_t kReleasedFrameworks = 8;

// The released interface gives notes and advice in words.

Plan worded(Plan plan) {
  word_notes(plan);
  return plan;
}

void word_all_notes(Problem& problem) {
  word_notes(problem.profile);
  word_notes(problem.layering);
  word_notes(problem);
}

PlanResult worded(PlanResult result) {
  word_notes(result.plan);
  for (Alternative& alternative : result.alternatives) word_notes(alternative.plan);
  result.advice = in_words(std::move(result.advice), std::exchange(result.coded_advice, {}));
  return result;
}

template <std::size_t kIndex>
void constrain_for_emitter(Problem& problem, const PlanOptions& options) {
  constrain(backend_of_emitter(emitters()[kIndex].name), problem, options);
  word_all_notes(problem);
}

template <std::size_t... kIndex>
std::array<Framework, sizeof...(kIndex)> list_frameworks(std::index_sequence<kIndex...> /*indices*/) {
  return {Framework{emitters()[kIndex].name, constrain_for_emitter<kIndex>, emitters()[kIndex].piece}...};
}

}  // namespace

Problem make_problem(Profile profile, const PlanOptions& options, const LayerOptions& layer_options) {
  Request request;
  request.deployment.layer_regex = layer_options.regex;
  ModelTraits traits = stored_traits(profile);
  PlanOptions with_defaults = options;
  Problem problem = lower({std::move(profile), std::move(traits)}, request, with_defaults);
  word_all_notes(problem);
  problem.rules.reset();  // They follow the profile, which the caller may change.
  return problem;
}

Plan make_plan(const Problem& problem, const PlanOptions& options) { return worded(Planner(problem).plan(options)); }

Plan cost_split(const Problem& problem, const PlanOptions& options, const Split& split) {
  return worded(Planner(problem).cost(options, split));
}

Plan cost_assignment(const Problem& problem, const PlanOptions& options, std::vector<Stage> stages,
                     const std::vector<Device>& devices) {
  return worded(Planner(problem).cost(options, std::move(stages), devices));
}

std::vector<Stage> cost_stages(const Problem& problem, const PlanOptions& options, int stages,
                               const std::vector<StageQuery>& queries) {
  return Planner(problem).cost(options, stages, queries);
}

std::vector<Plan> sweep_devices(const Problem& problem, const PlanOptions& options, const std::vector<int>& counts) {
  std::vector<Plan> plans = plan_each_count(problem, options, counts);
  for (Plan& plan : plans) word_notes(plan);
  return plans;
}

PlanResult plan_and_compare(Problem problem, const PlanOptions& options, bool compare) {
  return worded(plan_with_advice(std::move(problem), options, compare));
}

PlanResult maximize(const ProblemSource& source, const PlanOptions& options, const std::string& dimension,
                    std::int64_t guess) {
  return worded(plan_largest(source, options, dimension, guess));
}

PlanResult replay(const SavedPlan& saved, Problem problem, PlanOptions options, bool compare) {
  return worded(plan_as_saved(saved, std::move(problem), std::move(options), compare));
}

std::string Framework::emit(const Problem& problem, const Plan& plan) const {
  return emit_plan({name, piece}, problem, plan);
}

std::span<const Framework> frameworks() {
  static const auto kFrameworks = list_frameworks(std::make_index_sequence<kReleasedFrameworks>());
  return kFrameworks;
}

const Framework& find_framework(std::string_view name) {
  const auto index = static_cast<std::size_t>(&find_emitter(name) - emitters().data());
  if (index >= kReleasedFrameworks)
    throw Error(std::string(name) + " has no Framework", "use evaluate() in pipefit/pipefit.h");
  return frameworks()[index];
}

}  // namespace pipefit
