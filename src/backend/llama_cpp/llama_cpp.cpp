// llama.cpp shares out slots: the blocks, then the output layer. Slot i goes to the first device whose cumulative
// share exceeds i / slots, so shares that are whole numbers of slots are followed exactly.

#include <algorithm>
#include <numeric>

#include "backend/backends.h"
#include "backend/common/cuts.h"
#include "backend/common/weight_placement.h"

namespace pipefit::backend {
namespace {

/// Without --tensor-split the shares are the devices' free memory. The arithmetic is float32, as there.
std::vector<std::size_t> llama_cpp_default(std::vector<float> shares, std::size_t blocks, std::size_t stages) {
  if (shares.size() != stages) shares.assign(stages, 1);
  std::partial_sum(shares.begin(), shares.end(), shares.begin());
  const float total = shares.back();
  if (total <= 0) return {};
  for (float& share : shares) share /= total;
  const auto device_of = [&](std::size_t slot) {
    return std::ranges::upper_bound(shares, static_cast<float>(slot) / static_cast<float>(blocks + 1)) - shares.begin();
  };
  if (device_of(blocks) + 1 != std::ssize(shares)) return {};
  std::vector<std::size_t> counts(stages);
  for (std::size_t block = 0; block < blocks; ++block) ++counts[device_of(block)];
  return counts;
}

std::vector<float> memory_shares(const PlanOptions& options) {
  std::vector<float> shares(options.memory.begin(), options.memory.end());
  if (!shares.empty()) return shares;
  for (const Device& preset : options.presets) shares.push_back(static_cast<float>(preset.memory.value_or(0)));
  return shares;
}

void constrain_llama_cpp(Problem& problem, const PlanOptions& options) {
  refuse_training(problem, options);
  refuse_tensor_parallelism(problem);
  require_one_stack(problem);
  cut_between_blocks(problem, {.head = true});
  set_default_counts(problem, [shares = memory_shares(options)](std::size_t blocks, std::size_t stages) {
    return llama_cpp_default(shares, blocks, stages);
  });
  keep_embedding_on_host(problem);
}

}  // namespace

Backend llama_cpp() { return {.name = "llama.cpp", .emitter = "llama.cpp", .constrain = constrain_llama_cpp}; }

}  // namespace pipefit::backend
