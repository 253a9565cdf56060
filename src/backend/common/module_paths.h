#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "pipefit/solve/problem.h"

/// For the frameworks that name PyTorch modules.
namespace pipefit::backend {

/// An exporter adds small constants of its own. A matrix of this size is a module's.
inline constexpr std::int64_t kLeastMatrixElements = 4096;

/// Makes every path in the problem start from the user's model, not from a wrapper that was made to export it.
/// Refuses a model whose names are not PyTorch's.
void use_pytorch_paths(Problem& problem);

/// Lets a stage start only at a layer whose first module can be marked: a mark fires on every call of its module.
/// The other layers lose their Layer::module, and each operation goes with the mark that it follows.
void cut_before_modules(Problem& problem, const PlanOptions& options);

/// Whether `path` is `module` or lies inside it. '.' and '/' both separate attributes.
bool is_within(std::string_view path, std::string_view module);

bool is_list_index(std::string_view attribute);

}  // namespace pipefit::backend
