#pragma once

#include <functional>

#include "backend/backend.h"

namespace pipefit {

/// The model's operations and variables under this request.
SizedModel size_model(const ParsedModel& model, const Request& request);

Layering layers_of(const SizedModel& model, const Request& request);

/// Finds the layers, adds training, and applies the rules of the request's back end. Nothing changes the problem after.
/// Of `options`, it sets those whose default is the back end's.
Problem lower(SizedModel model, const Request& request, PlanOptions& options);

/// Makes the problem obey a framework that takes plans.
void constrain(const Backend& backend, Problem& problem, const PlanOptions& options);

/// Those of the model's own back end.
ProblemRules rules_for(ModelTraits traits);
/// For a profile that came through the released functions.
ProblemRules released_rules(const Profile& profile);

inline ProblemRules rules_of(const Problem& problem) {
  return problem.rules ? *problem.rules : released_rules(problem.profile);
}

inline bool is_workload(const Problem& problem) { return rules_of(problem).model.kind == ModelKind::workload; }
inline StageModel stage_model_of(const Problem& problem) { return {problem.profile, rules_of(problem).cost}; }
inline StageModel stage_model_of(const SizedModel& model) { return {model.profile, rules_for(model.traits).cost}; }

/// The bytes of a .pfit file that answers as the model does under this request, for inference and for training.
std::string save_model_profile(const ParsedModel& model, const Request& request);

/// The same, from a function that sizes the model. With `needs_training`, a failure to size it for that is thrown.
std::string save_sized(const std::function<SizedModel(bool training)>& size, const Settings& settings,
                       bool needs_training);

/// What a .pfit file holds. Throws FixedSizeError if it was saved for other sizes than the request's.
SizedModel restore_sized(const MappedFile& file, const std::string& name, const Request& request);

}  // namespace pipefit
