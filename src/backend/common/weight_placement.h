#pragma once

#include <string_view>

#include "pipefit/solve/problem.h"

/// For the frameworks that keep something elsewhere than the stage model would.
namespace pipefit::backend {

/// Puts each operation in the given layer. A layer that is left with none gets one that does nothing.
void move_operations(Problem& problem, const IdVector<OperationId, LayerId>& layer_of, std::string_view reason);

/// For a framework that gives each stage a copy of a shared weight: notes the layers between which a cut unties one.
/// Problem::may_start_stage must be set.
void note_untied_weights(Problem& problem, const PlanOptions& options);

/// Takes the weights of the layers before the first block off the devices. A tied head still pays for its copy.
void keep_embedding_on_host(Problem& problem);

/// Moves into the first layer each later module that shares a weight with the embedding, such as a tied head.
/// Every layer stays, and no cut is allowed between the embedding's layers or before a layer left with no module.
/// Problem::may_start_stage must be set.
void run_tied_modules_with_embedding(Problem& problem);

}  // namespace pipefit::backend
