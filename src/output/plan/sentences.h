#pragma once

#include <string>

#include "pipefit/solve/planner.h"

// The lines under a plan's table. Each is empty where there is nothing to say.

namespace pipefit {

std::string proof_text(const Problem& problem, const Plan& plan);
std::string training_text(const PlanResult& result);
std::string speed_text(const Problem& problem, const Plan& plan);
std::string fastest_text(const PlanResult& result);
std::string origins_text(const Problem& problem, const Plan& plan);

}  // namespace pipefit
