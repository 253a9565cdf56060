#include <fmt/format.h>

#include "backend/lower.h"
#include "pipefit/core/log.h"

namespace pipefit {

std::string save_model_profile(const ParsedModel& model, const Request& request) {
  const auto size = [&](bool training) {
    Request asked = training ? request : request.without_training();
    asked.deployment.training = training;
    return size_model(model, asked);
  };
  return save_sized(size, request.profile_settings(), request.trains());
}

std::string save_sized(const std::function<SizedModel(bool training)>& size, const Settings& settings,
                       bool needs_training) {
  SizedModel inference = size(false);
  // Training changes neither of these, and they are the slowest to read.
  const bool is_final =
      rules_for(inference.traits).cost.allocator->is_by_tile() || has_backward_pass(inference.profile);
  const Profile profile = with_stored_traits(std::move(inference));
  TrainingVariant variant;
  try {
    if (!is_final) {
      if (Profile training = with_stored_traits(size(true)); training != profile) variant = std::move(training);
    }
  } catch (const Error& error) {
    if (needs_training) throw;
    log_info(in_words({"saved_profile_refuses_training", {error.what()}}));
    variant = error.what();
  }
  return encode_profile(profile, settings, variant);
}

SizedModel restore_sized(const MappedFile& file, const std::string& name, const Request& request) {
  auto [profile, known] = decode_profile(file.bytes(), name, request.trains());
  for (const auto& [dimension, value] : profile.dimensions)
    known.emplace(dimension_setting(dimension), std::to_string(value));
  request.use_profile_settings();
  for (const auto& [option, value] : request.profile_settings()) {
    const auto stored = known.find(option);
    if (stored != known.end() && stored->second == value) continue;
    const std::string before = stored == known.end() ? "without " + option : "with " + option + '=' + stored->second;
    throw FixedSizeError(fmt::format("{} was saved {}, so it cannot answer for {}={}", name, before, option, value),
                         "a saved profile has fixed sizes: give the original model, or save it again with that option");
  }
  ModelTraits traits = stored_traits(profile);
  return {std::move(profile), std::move(traits)};
}

}  // namespace pipefit
