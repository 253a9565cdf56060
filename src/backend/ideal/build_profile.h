#pragma once

#include "pipefit/read/read.h"
#include "profile/traits.h"
#include "read/checkpoint/model.h"

namespace pipefit::checkpoint {

/// A chain of one operation for each unit, as one device of each stage runs it.
SizedModel build_profile(const Model& model, const ReadOptions& options);

}  // namespace pipefit::checkpoint
