#include "pipefit/stage/layer_pairs.h"

#include <cstdint>
#include <map>
#include <optional>
#include <utility>

#include "core/failure.h"

namespace pipefit {
namespace {

constexpr std::size_t kMostLayerPairs = 5'000'000;

struct LayersOfVariable {
  std::optional<std::uint32_t> creator;
  std::vector<std::uint32_t> users;  // Ascending, with the creator.
};

IdVector<VariableId, LayersOfVariable> layers_of_variables(const Profile& profile,
                                                           std::span<const std::vector<OperationId>> layers) {
  IdVector<VariableId, LayersOfVariable> found(profile.variables.size());
  for (std::uint32_t layer = 0; layer < layers.size(); ++layer) {
    for (const OperationId id : layers[layer]) {
      const Operation& operation = profile.operations[id];
      for (const VariableId output : operation.outputs) found[output].creator = layer;
      for (const auto* list : {&operation.inputs, &operation.outputs, &operation.touched}) {
        for (const VariableId variable : *list) {
          std::vector<std::uint32_t>& users = found[variable].users;
          if (users.empty() || users.back() != layer) users.push_back(layer);
        }
      }
    }
  }
  return found;
}

class PairTotals {
 public:
  explicit PairTotals(const Profile& profile) : profile_(profile) {}

  [[nodiscard]] LayerPair of_one(VariableId id) const {
    const Variable& variable = profile_.variables[id];
    const Bytes weights = variable.role == Role::weights ? variable.bytes : 0;
    return {.bytes = variable.bytes, .weights = weights, .variables = 1, .largest = id};
  }

  void merge(LayerPair& total, const LayerPair& more) const {
    total.bytes += more.bytes;
    total.weights += more.weights;
    total.variables += more.variables;
    if (!total.largest.valid() || profile_.variables[more.largest].bytes > profile_.variables[total.largest].bytes) {
      total.largest = more.largest;
    }
  }

  void add(std::size_t first, std::size_t second, const LayerPair& more) {
    merge(pairs_.try_emplace({first, second}, LayerPair{first, second}).first->second, more);
    if (pairs_.size() > kMostLayerPairs) {
      throw failure("too_many_layer_pairs", {profile_.name, kMostLayerPairs});
    }
  }

  [[nodiscard]] std::vector<LayerPair> sorted() const {
    std::vector<LayerPair> pairs;
    pairs.reserve(pairs_.size());
    for (const auto& entry : pairs_) pairs.push_back(entry.second);
    return pairs;
  }

 private:
  const Profile& profile_;
  std::map<std::pair<std::size_t, std::size_t>, LayerPair> pairs_;
};

}  // namespace

std::vector<LayerPair> memory_affinity(const Profile& profile, std::span<const std::vector<OperationId>> layers) {
  PairTotals totals(profile);
  // Variables with the same users, such as a function's, go through the quadratic loop together.
  std::map<std::vector<std::uint32_t>, LayerPair> by_users;
  const auto found = layers_of_variables(profile, layers);
  for (const VariableId id : found.ids()) totals.merge(by_users[found[id].users], totals.of_one(id));
  for (const auto& [users, shared] : by_users) {
    for (std::size_t first = 0; first < users.size(); ++first) {
      for (std::size_t second = first; second < users.size(); ++second) totals.add(users[first], users[second], shared);
    }
  }
  return totals.sorted();
}

std::vector<LayerPair> layer_communication(const Profile& profile, std::span<const std::vector<OperationId>> layers) {
  PairTotals totals(profile);
  const auto found = layers_of_variables(profile, layers);
  for (const VariableId id : found.ids()) {
    const auto& [creator, users] = found[id];
    for (const std::uint32_t user : users) {
      if (creator && user != *creator) totals.add(*creator, user, totals.of_one(id));
    }
  }
  return totals.sorted();
}

}  // namespace pipefit
