#pragma once

#include "pipefit/runtime/train.h"
#include "profile/traits.h"

// Where the runtime meets the planner.

namespace pipefit {

/// What to plan: the job's largest micro-batch. On the CPU, 16-bit operators compute on float32 copies.
SizedModel size_job(const TrainingJob& job, bool on_cpu);

/// Why ONNX Runtime, with these options, will not do just what the plan of the model describes.
std::vector<Note> differences_from_plan(const graph::Model& model, const Dimensions& dimensions,
                                        std::span<const SessionOptions> sessions);

}  // namespace pipefit
