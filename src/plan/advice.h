#pragma once

#include "plan/planner.h"

namespace pipefit {

/// For a plan that does not fit: says why, and what would. Every remedy that it names has been planned and fits.
void add_advice(Planner& planner, const Problem& problem, PlanResult& result);

}  // namespace pipefit
