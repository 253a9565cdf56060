#pragma once

#include "pipefit/solve/problem.h"

namespace pipefit::backend {

/// A mark on a module cuts the program at the moment of its call, so a stage has all that runs between two marks,
/// whichever layers data flow gave it to. Here `skip` is called last in its block, but reads only the block's input:
///
///     calls       down.1 | pool  norm  conv  skip  add
///     layers      down.1 | skip  norm  conv  skip  conv      by data flow
///     after this  down.1 | skip  norm  conv  conv  conv      and `skip` can start no stage
///
/// Clears the Layer::module of each layer that is called out of turn, and moves operations to the layers of the mark
/// that they follow. A graph whose modules overlap has lost the order of the calls, and stays as it is.
void follow_call_order(Problem& problem);

}  // namespace pipefit::backend
