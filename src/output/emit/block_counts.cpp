// The frameworks that take a count of blocks for each stage.

#include <fmt/format.h>

#include <algorithm>

#include "backend/lower.h"
#include "core/failure.h"
#include "output/emit/emitters.h"

namespace pipefit::emit {
namespace {

constexpr int kMostTensorSplitValues = 15;
constexpr std::size_t kAllGpuLayers = 999;

std::size_t blocks_in(const Problem& problem, LayerId first, LayerId last) {
  const auto layers = problem.layering.layers.begin();
  return std::ranges::count_if(layers + first.index(), layers + last.index() + 1, &Layer::block);
}

std::string flag_unless_one(std::string_view flag, std::int64_t size) {
  return size > 1 ? fmt::format(" {} {}", flag, size) : "";
}

/// A piece of: export VARIABLE=7,9,9,7 and a comment with the flags that go with it.
std::string partition_piece(std::string_view variable, const Problem& problem, const Schedule& schedule, int stage,
                            std::size_t blocks) {
  std::string text = stage == 0 ? fmt::format("export {}={}", variable, blocks) : fmt::format(",{}", blocks);
  if (!is_last(schedule, stage)) return text;
  return text + fmt::format("\n# start the server with --pipeline-parallel-size {}{}\n", schedule.devices,
                            flag_unless_one("--tensor-parallel-size", rules_of(problem).model.tensor_parallel));
}

}  // namespace

std::string vllm_piece(const Problem& problem, const Schedule& schedule, int stage, LayerId first, LayerId last) {
  return partition_piece("VLLM_PP_LAYER_PARTITION", problem, schedule, stage, blocks_in(problem, first, last));
}

std::string sglang_piece(const Problem& problem, const Schedule& schedule, int stage, LayerId first, LayerId last) {
  return partition_piece("SGLANG_PP_LAYER_PARTITION", problem, schedule, stage, blocks_in(problem, first, last));
}

std::string megatron_piece(const Problem& problem, const Schedule& schedule, int stage, LayerId first, LayerId last) {
  std::string text = "|";
  if (stage == 0) {
    text = fmt::format("--pipeline-model-parallel-size {}{}{} --pipeline-model-parallel-layout \"E", schedule.devices,
                       flag_unless_one("--tensor-model-parallel-size", rules_of(problem).model.tensor_parallel),
                       flag_unless_one("--expert-model-parallel-size", rules_of(problem).model.expert_parallel));
  }
  const std::size_t blocks = blocks_in(problem, first, last);
  if (blocks > 0) text += blocks == 1 ? "t" : fmt::format("t*{}", blocks);
  return is_last(schedule, stage) ? text + "L\"\n" : text;
}

std::string llama_cpp_piece(const Problem& problem, const Schedule& schedule, int stage, LayerId first, LayerId last) {
  if (schedule.devices > kMostTensorSplitValues) {
    throw failure("llama_cpp_device_limit", {problem.profile.name, kMostTensorSplitValues});
  }
  const std::string start =
      stage > 0 ? ","
                : fmt::format("-ngl {} --split-mode layer --tensor-split ",
                              std::max<std::size_t>(kAllGpuLayers,
                                                    std::ranges::count_if(problem.layering.layers, &Layer::block) + 1));
  const std::size_t blocks = blocks_in(problem, first, last);
  return is_last(schedule, stage) ? fmt::format("{}{}\n", start, blocks + 1) : fmt::format("{}{}", start, blocks);
}

/// optimum-graphcore's ipu_config.json.
std::string layers_per_ipu_piece(const Problem& problem, const Schedule& schedule, int stage, LayerId first,
                                 LayerId last) {
  const std::string text =
      fmt::format("{}{}", stage == 0 ? R"({"layers_per_ipu": [)" : ", ", blocks_in(problem, first, last));
  return is_last(schedule, stage) ? fmt::format("{}], \"ipus_per_replica\": {}}}\n", text, schedule.devices) : text;
}

}  // namespace pipefit::emit
