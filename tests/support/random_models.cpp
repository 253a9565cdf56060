#include "support/random_models.h"

#include <bit>
#include <string>
#include <utility>

namespace pipefit::testing {
namespace {

Variable float_tensor(const Profile& profile, Role role, Bytes bytes) {
  return {.name = "v" + std::to_string(profile.variables.size()),
          .role = role,
          .bytes = bytes,
          .elements = bytes,
          .float_bits = 32};
}

}  // namespace

ModelMaker::ModelMaker() {
  problem_.profile = {.name = "made", .format = "onnx", .fingerprint = "made", .time_origin = Origin::measured};
}

VariableId ModelMaker::input(Bytes bytes) {
  return problem_.profile.variables.add(float_tensor(problem_.profile, Role::input, bytes));
}

VariableId ModelMaker::weight(Bytes bytes) {
  return problem_.profile.variables.add(float_tensor(problem_.profile, Role::weights, bytes));
}

void ModelMaker::next_layer(bool block) {
  problem_.layering.layers.add({.name = std::to_string(problem_.layering.layers.size()), .block = block});
}

VariableId ModelMaker::operation(std::vector<VariableId> inputs, Bytes output_bytes, double time) {
  Profile& profile = problem_.profile;
  Layering& layering = problem_.layering;
  const VariableId output = profile.variables.add(float_tensor(profile, Role::activations, output_bytes));
  layering.layers.back().operations.push_back(
      profile.operations.add({.name = "op" + std::to_string(profile.operations.size()),
                              .inputs = std::move(inputs),
                              .outputs = {output},
                              .work = {.time = time}}));
  layering.layer_of.add(LayerId(layering.layers.size() - 1));
  layering.reason.add("made");
  return output;
}

VariableId ModelMaker::view(VariableId of) {
  const VariableId made = operation({of}, problem_.profile.variables[of].bytes, 0);
  problem_.profile.variables[made].storage = of;
  return made;
}

Problem ModelMaker::finish(VariableId result, const std::optional<TrainingOptions>& training) {
  problem_.profile.variables[result].is_result = true;
  derive_liveness(problem_.profile);
  if (training) add_training(problem_.profile, problem_.layering, *training);
  return std::move(problem_);
}

Problem like_layers(int layers, Bytes weight, Bytes inner, Bytes handed_on,
                    const std::optional<TrainingOptions>& training) {
  ModelMaker maker;
  VariableId last = maker.input(handed_on);
  for (int layer = 0; layer < layers; ++layer) {
    maker.next_layer();
    last = maker.operation({maker.operation({last, maker.weight(weight)}, inner)}, handed_on);
  }
  return maker.finish(last, training);
}

int pick(std::mt19937& random, int least, int most) { return least + static_cast<int>(random() % (most - least + 1)); }

Problem random_problem(std::mt19937& random, int layers, const std::optional<TrainingOptions>& training) {
  ModelMaker maker;
  const auto size = [&] { return Bytes{4} * pick(random, 1, pick(random, 0, 3) == 0 ? 200 : 30); };
  const auto any_of = [&](const std::vector<VariableId>& ids) { return ids[random() % ids.size()]; };
  std::vector<VariableId> tensors = {maker.input(size()), maker.input(size())};
  std::vector<VariableId> weights;
  for (int layer = 0; layer < layers; ++layer) {
    maker.next_layer();
    for (int count = pick(random, 1, 4); count > 0; --count) {
      if (pick(random, 0, 4) == 0) {
        tensors.push_back(maker.view(pick(random, 0, 2) == 0 ? any_of(tensors) : tensors.back()));
        continue;
      }
      std::vector<VariableId> inputs = {pick(random, 0, 7) == 0 ? any_of(tensors) : tensors.back()};
      if (pick(random, 0, 2) == 0) inputs.push_back(any_of(tensors));
      if (pick(random, 0, 1) == 0) {
        weights.push_back(!weights.empty() && pick(random, 0, 4) == 0 ? any_of(weights) : maker.weight(size()));
        inputs.push_back(weights.back());
      }
      const Bytes bytes = size();
      tensors.push_back(maker.operation(inputs, bytes, pick(random, 1, 20)));
    }
  }
  return maker.finish(maker.operation({tensors.back()}, size()), training);
}

void for_each_split(std::size_t layers, int stages, const std::function<void(const Split&)>& visit) {
  for (unsigned cuts = 0; cuts < 1U << (layers - 1); ++cuts) {
    if (std::popcount(cuts) != stages - 1) continue;
    Split split = {0};
    for (std::size_t layer = 1; layer < layers; ++layer) {
      if ((cuts >> (layer - 1) & 1U) != 0) split.push_back(layer);
    }
    visit(split);
  }
}

}  // namespace pipefit::testing
