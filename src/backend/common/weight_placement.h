#pragma once

#include "pipefit/solve/problem.h"

/// For the frameworks that keep something elsewhere than the stage model would.
namespace pipefit::backend {

/// Takes the weights of the layers before the first block off the devices. A tied head still pays for its copy.
void keep_embedding_on_host(Problem& problem);

/// Moves into the first layer each later module that shares a weight with the embedding, such as a tied head.
/// Every layer stays, and no cut is allowed between the embedding's layers or before a layer left with no module.
/// Problem::may_start_stage must be set.
void run_tied_modules_with_embedding(Problem& problem);

}  // namespace pipefit::backend
