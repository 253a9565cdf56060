#include "pipefit/runtime/pipeline.h"
#include "read/parsed_model.h"
#include "runtime/planning.h"

namespace pipefit {

Profile profile_of(const TrainingJob& job, bool on_cpu) { return with_stored_traits(size_job(job, on_cpu)); }

std::vector<std::string> runtime_notes(const graph::Model& model, const Dimensions& dimensions,
                                       std::span<const SessionOptions> sessions) {
  return in_words({}, differences_from_plan(model, dimensions, sessions));
}

}  // namespace pipefit
