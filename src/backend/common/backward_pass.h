#pragma once

#include "pipefit/layers/layers.h"

namespace pipefit {

/// Estimates a backward pass for a profile that has none and cannot be differentiated.
///
/// Each forward operation gets a backward one in its layer, with twice its work. That reads the gradients of its
/// outputs, its weights and what it saved, and makes the gradients of its inputs. What is saved is what the reader
/// marked; if it marked nothing, every activation that an operation reads.
void add_backward_pass(Profile& profile, Layering& layering);

}  // namespace pipefit
