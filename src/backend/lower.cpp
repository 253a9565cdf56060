#include "backend/lower.h"

#include <fmt/format.h>

#include "backend/common/cuts.h"
#include "layers/find_layers.h"

namespace pipefit {
namespace {

/// Null if the request leaves it to the model.
const Backend* requested_backend(const Request& request) {
  const std::string& emit = request.use(&Deployment::emit);
  return emit.empty() ? nullptr : &backend_of_emitter(emit);
}

/// The requested back end's step, or else that of the model's own.
template <typename Step>
Step step_of(Step Backend::* step, const Request& request, std::string_view own) {
  const Backend* const requested = requested_backend(request);
  return requested != nullptr && requested->*step != nullptr ? requested->*step : find_backend(own).*step;
}

}  // namespace

SizedModel size_model(const ParsedModel& model, const Request& request) {
  if (const auto* sized = std::get_if<ParsedModel::Sized>(&model.content)) return **sized;
  if (const auto* saved = std::get_if<ParsedModel::Saved>(&model.content))
    return restore_sized(**saved, model.name, request);
  return step_of(&Backend::size, request, model.backend)(model, request);
}

Layering layers_of(const SizedModel& model, const Request& request) {
  return find_layers(model.profile, model.traits, {request.use(&Deployment::layer_regex)});
}

Problem lower(SizedModel model, const Request& request, const PlanOptions& options) {
  const std::string own = model.traits.backend;
  const Backend* const requested = requested_backend(request);
  ProblemRules rules{model.traits, step_of(&Backend::cost_rules, request, own)(model.traits),
                     requested != nullptr ? std::string(requested->name) : own};
  Layering layering = layers_of(model, request);
  store_traits(model);  // So that the profile can be saved, or costed, apart from its problem.
  Problem problem{std::move(model.profile), std::move(layering)};
  if (options.training) {
    step_of(&Backend::add_training, request,
            own)({problem.profile, problem.layering, rules, *options.training, request});
  } else if (has_backward_pass(problem.profile) && rules.model.kind != ModelKind::workload) {
    problem.coded_notes.push_back({"one_micro_batch_in_flight"});
  }
  problem.rules = std::make_shared<const ProblemRules>(std::move(rules));
  if (requested != nullptr && requested->constrain != nullptr) constrain(*requested, problem, options);
  return problem;
}

void constrain(const Backend& backend, Problem& problem, const PlanOptions& options) {
  problem.framework = backend.emitter;
  if (is_workload(problem)) {
    backend::refuse(problem, "framework_refuses_workload");
  }
  if (options.granularity == Granularity::operation) {
    backend::refuse(problem, "framework_refuses_operations");
  }
  backend.constrain(problem, options);
}

ProblemRules rules_for(ModelTraits traits) {
  const Backend& own = find_backend(traits.backend);
  const CostRules cost = own.cost_rules(traits);
  return {std::move(traits), cost, std::string(own.name)};
}

ProblemRules rules_of(const Problem& problem) {
  if (problem.rules) return *problem.rules;
  ProblemRules rules = rules_for(stored_traits(problem.profile));
  rules.sums_stage_peaks = true;
  return rules;
}

}  // namespace pipefit
