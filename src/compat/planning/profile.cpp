// The released functions of a bare Profile: each takes the traits and the back end from the profile itself.

#include "backend/lower.h"
#include "cost/memory/heap_allocator.h"
#include "layers/find_layers.h"
#include "output/profile/views.h"
#include "pipefit/output/profile_views.h"
#include "pipefit/stage/heap_memory.h"
#include "plan/pipeline.h"
#include "profile/heap/layout.h"
#include "profile/live_ranges.h"

namespace pipefit {

void derive_liveness(Profile& profile) { set_live_ranges(profile, profile.allocation == Allocation::on_demand); }

bool is_seam(const Profile& profile, const DataFlow& flow, VariableId id) {
  return profile.allocation == Allocation::heap && heap::is_seam_result(profile, flow, id);
}

bool may_be_fused_away(const Profile& profile, const DataFlow& flow, VariableId id) {
  return profile.allocation == Allocation::heap && heap::may_fuse_away(profile, flow, id);
}

HeapLayout lay_out_heap(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations,
                        std::uint8_t space) {
  return heap::lay_out(profile, flow, operations, stored_traits(profile).order, space);
}

MemoryUse heap_stage_memory(const Profile& profile, const DataFlow& flow, std::span<const OperationId> operations) {
  return compiled_alone(profile, flow, operations, stored_traits(profile).order);
}

StageModel::StageModel(const Profile& profile) : StageModel(profile, released_rules(profile).cost) {}

Layering find_layers(const Profile& profile, const LayerOptions& options) {
  Layering layering = find_layers(profile, stored_traits(profile), options);
  word_notes(layering);
  return layering;
}

void add_training(Profile& profile, Layering& layering, const TrainingOptions& options) {
  ProblemRules rules = rules_for(stored_traits(profile));
  find_backend(rules.backend).add_training({profile, layering, rules, options, Request()});
  word_notes(profile);
}

std::string render_summary(const Profile& profile, const Style& style, std::size_t top) {
  return render_summary(StageModel(profile), style, top);
}

std::string render_operations(const Profile& profile, const Layering& layering, const Style& style) {
  const StageModel model(profile);
  return render_operations(model, layering, make_pipeline(model, {}, 1).devices.front(), style);
}

std::string render_layers(const Profile& profile, const Layering& layering, const Style& style) {
  const StageModel model(profile);
  return render_layers(model, layering, make_pipeline(model, {}, 1).devices.front(), style);
}

Footprint footprint_of(const Profile& profile, const Layering& layering) {
  return footprint_of(StageModel(profile), layering);
}

}  // namespace pipefit
