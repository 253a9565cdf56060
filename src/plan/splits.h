#pragma once

#include <optional>
#include <span>
#include <vector>

#include "pipefit/solve/problem.h"

namespace pipefit {

/// By layer, whether a stage may start there: the framework's rules, and no cut through a colocation class.
std::vector<bool> allowed_starts(const Problem& problem);

bool is_allowed(const Split& split, const std::vector<bool>& may_start);

/// The framework's own split, if it has one that it can run.
std::optional<Split> framework_split(const Problem& problem, const std::vector<bool>& may_start, int stages);

/// Equal numbers of the pieces between allowed cuts. There must be a piece for each stage.
Split spread_evenly(const std::vector<bool>& may_start, int stages);

/// What people try first: equal numbers of blocks, with the embedding on the first stage and the head on the last.
Split even_split(const Layering& layering, const std::vector<bool>& may_start, int stages);

/// From --split: the blocks in each stage, or the layers in each stage, whichever the counts add up to.
Split split_from_counts(const Layering& layering, std::span<const int> counts);

}  // namespace pipefit
