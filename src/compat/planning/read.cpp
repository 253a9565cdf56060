// The released readers: each parses a model and sizes it with its own back end.

#include "pipefit/read/read.h"

#include "backend/lower.h"
#include "backend/onnxruntime/profiles.h"
#include "pipefit/read/onnx.h"
#include "pipefit/read/onnx_training.h"
#include "pipefit/read/poplar.h"
#include "pipefit/read/snapshot.h"

namespace pipefit {
namespace {

Request request_for(const ReadOptions& options) {
  const TrainingRequest training = options.training.value_or(TrainingRequest());
  Request request;
  request.deployment = {.dimensions = options.dimensions,
                        .module = options.module,
                        .tensor_parallel = options.tensor_parallel,
                        .expert_parallel = options.expert_parallel,
                        .weight_type = options.weight_type,
                        .cache_type = options.cache_type,
                        .training = options.training.has_value(),
                        .loss = training.loss,
                        .freeze = training.freeze};
  return request;
}

}  // namespace

ModelSource open_model(const std::filesystem::path& path) {
  return [model = parse_model(path)](const ReadOptions& options) {
    return with_stored_traits(size_model(model, request_for(options)));
  };
}

Profile read_poplar(const std::filesystem::path& profile, const std::filesystem::path& debug) {
  return with_stored_traits(parse_poplar(profile, debug));
}

Profile profile_model(const graph::Model& model, const graph::Shapes& shapes) {
  return with_stored_traits({forward_profile(model, shapes)});
}

Profile profile_model(const graph::Model& model, const Dimensions& dimensions) {
  Profile profile = forward_profile(model, graph::infer_shapes(model, dimensions));
  record_dimensions(model, dimensions, profile);
  return with_stored_traits({std::move(profile)});
}

Profile profile_training_graph(const graph::TrainingGraph& training, const graph::Model& model,
                               const Dimensions& dimensions) {
  return with_stored_traits({training_profile(training, model, dimensions)});
}

std::string snapshot_of(const ModelSource& source, const ReadOptions& options) {
  const auto size = [&](bool training) {
    ReadOptions asked = options;
    asked.training = training ? std::optional(options.training.value_or(TrainingRequest())) : std::nullopt;
    SizedModel sized{source(asked)};
    sized.traits.backend = stored_traits(sized.profile).backend;
    return sized;
  };
  return save_sized(size, request_for(options).profile_settings(), options.training.has_value());
}

}  // namespace pipefit
