#include "pipefit/output/frameworks.h"

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "pipefit/core/text.h"
#include "pipefit/profile/data_flow.h"
#include "pipefit/solve/planner.h"
#include "pipefit/solve/validate.h"
#include "pipefit/stage/range_table.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

constexpr Bytes kBlock = 100'000;

struct Decoder {
  std::size_t blocks = 32;
  Bytes table = 2 * kBlock;  ///< The embedding, and the head.
  bool tied = false;
  std::string wrapper;
  std::string stack = "model/layers";
};

/// A chain of modules whose activations are too small to move a cut.
Problem decoder_problem(const Decoder& decoder) {
  Problem problem{.profile = {.name = "model", .format = "onnx"}};
  Profile& profile = problem.profile;
  VariableId hidden = profile.variables.add({.role = Role::input, .bytes = 1});
  const auto add_module = [&](const std::string& path, const std::string& type, Bytes bytes, VariableId weight = {}) {
    std::string module = decoder.wrapper + path;
    Operation operation{.scope = module, .type = type};
    std::ranges::replace(module, '/', '.');
    if (!weight.valid()) {
      weight = profile.variables.add({.name = module + ".weight",
                                      .scope = operation.scope,
                                      .role = Role::weights,
                                      .bytes = bytes,
                                      .elements = bytes / 2,
                                      .float_bits = 16,
                                      .trainable = true});
    }
    operation.inputs = {hidden, weight};
    operation.outputs = {hidden = profile.variables.add({.bytes = 1})};
    Layer& layer = problem.layering.layers.back();
    layer.operations.push_back(profile.operations.add(operation));
    layer.modules.push_back(module);
    layer.module = layer.modules.front();
    problem.layering.layer_of.emplace_back(problem.layering.layers.size() - 1);
    problem.layering.reason.emplace_back();
    return weight;
  };
  problem.layering.layers.add({.name = "embedding"});
  const VariableId table = add_module("model/embed_tokens", "Gather", decoder.table);
  for (std::size_t block = 0; block < decoder.blocks; ++block) {
    problem.layering.layers.add({.name = std::to_string(block), .block = true, .stack = "model.layers"});
    add_module(fmt::format("{}/{}", decoder.stack, block), "MatMul", kBlock);
  }
  problem.layering.layers.add({.name = "head"});
  add_module("model/norm", "Mul", 4);
  add_module("lm_head", "MatMul", decoder.table, decoder.tied ? table : VariableId());
  derive_liveness(profile);
  return problem;
}

struct Emitted {
  Problem problem;
  Plan plan;
  std::string text;

  [[nodiscard]] std::vector<Bytes> blocks_worth_of_weights() const {
    std::vector<Bytes> sizes;
    sizes.reserve(plan.stages.size());
    for (const Stage& stage : plan.stages) sizes.push_back(stage.memory.roles[Role::weights] / kBlock);
    return sizes;
  }
};

Emitted emit_for(std::string_view name, const Decoder& decoder, const PlanOptions& options = {.devices = 4}) {
  Emitted emitted{decoder_problem(decoder), {}, {}};
  find_framework(name).constrain(emitted.problem, options);
  emitted.plan = make_plan(emitted.problem, options);
  emitted.text = find_framework(name).emit(emitted.problem, emitted.plan);
  return emitted;
}

/// The first block of each stage but the first. Block b is layer b + 1.
Split default_cuts(std::string_view name, std::size_t blocks, const PlanOptions& options = {.devices = 4}) {
  Problem problem = decoder_problem({.blocks = blocks});
  find_framework(name).constrain(problem, options);
  Split cuts;
  for (const std::size_t layer : problem.default_split(options.devices).value_or(Split{})) {
    if (layer > 0) cuts.push_back(layer - 1);
  }
  return cuts;
}

TEST_CASE("each framework spells 7, 9, 9, 7 in its own syntax") {
  CHECK(emit_for("vllm", {}).text ==
        "export VLLM_PP_LAYER_PARTITION=7,9,9,7\n# start the server with --pipeline-parallel-size 4\n");
  CHECK(emit_for("sglang", {}).text.starts_with("export SGLANG_PP_LAYER_PARTITION=7,9,9,7\n"));
  CHECK(emit_for("megatron", {}).text ==
        "--pipeline-model-parallel-size 4 --pipeline-model-parallel-layout \"Et*7|t*9|t*9|t*7L\"\n");
  CHECK(emit_for("layers-per-ipu", {}).text == "{\"layers_per_ipu\": [7, 9, 9, 7], \"ipus_per_replica\": 4}\n");
  CHECK(emit_for("torch", {}).text == R"(from torch.distributed.pipelining import SplitPoint

split_spec = {
    "model.layers.7": SplitPoint.BEGINNING,
    "model.layers.16": SplitPoint.BEGINNING,
    "model.layers.25": SplitPoint.BEGINNING,
}
)");
  CHECK(emit_for("poptorch", {}).text == R"(poptorch.BeginBlock(model.model.embed_tokens, "stage0", ipu_id=0)
poptorch.BeginBlock(model.model.layers[7], "stage1", ipu_id=1)
poptorch.BeginBlock(model.model.layers[16], "stage2", ipu_id=2)
poptorch.BeginBlock(model.model.layers[25], "stage3", ipu_id=3)
)");
  const auto map = nlohmann::json::parse(emit_for("accelerate", {}).text);
  CHECK(map.size() == 35);
  CHECK(map["model.layers.6"] == 0);
  CHECK(map["model.layers.7"] == 1);
  CHECK(map["lm_head"] == 3);
}

TEST_CASE("only a framework that allows it gives a huge embedding or head a device of its own") {
  const Decoder decoder{.blocks = 6, .table = 20 * kBlock};
  CHECK(emit_for("megatron", decoder, {.devices = 3}).text.ends_with("\"E|t*6|L\"\n"));
  CHECK(emit_for("vllm", decoder, {.devices = 3}).text.starts_with("export VLLM_PP_LAYER_PARTITION=1,4,1\n"));
  CHECK(emit_for("vllm", decoder, {.devices = 3}).blocks_worth_of_weights() == std::vector<Bytes>{21, 4, 21});
  CHECK(emit_for("torch", decoder, {.devices = 3}).text.find("\"model.norm\"") != std::string::npos);
  CHECK(emit_for("llama.cpp", decoder, {.devices = 2}).text == "-ngl 999 --split-mode layer --tensor-split 6,1\n");
}

TEST_CASE("a tied head is charged where each framework builds it") {
  const Decoder decoder{.blocks = 8, .table = 4 * kBlock, .tied = true};
  const PlanOptions two{.devices = 2};
  CHECK(emit_for("vllm", decoder, two).blocks_worth_of_weights() == std::vector<Bytes>{8, 8});
  CHECK(emit_for("llama.cpp", decoder, two).blocks_worth_of_weights() == std::vector<Bytes>{6, 6});
  CHECK(emit_for("llama.cpp", decoder, two).text.ends_with(" 6,3\n"));
  CHECK(emit_for("layers-per-ipu", decoder, two).text.starts_with(R"({"layers_per_ipu": [2, 6])"));
  const Emitted mapped = emit_for("accelerate", decoder, two);
  CHECK(mapped.blocks_worth_of_weights() == std::vector<Bytes>{6, 6});
  CHECK(nlohmann::json::parse(mapped.text)["lm_head"] == 0);
  CHECK(nlohmann::json::parse(mapped.text)["model.norm"] == 1);
}

TEST_CASE("with the head in the first layer, runs of layers cost what their operations do, and the plan is valid") {
  std::mt19937 random(2);
  for (const bool training : {false, true}) {
    Problem problem = decoder_problem({.blocks = 5, .tied = true});
    for (Variable& variable : problem.profile.variables) {
      if (variable.role == Role::weights) continue;
      variable.bytes = static_cast<Bytes>(1 + (random() % kBlock));
      variable.float_bits = 16;
    }
    PlanOptions options{.devices = 3, .micro_batches = 1};
    if (training) add_training(problem.profile, problem.layering, options.training.emplace());
    find_framework("accelerate").constrain(problem, options);
    const StageModel model(problem.profile);
    const RangeTable table(model, problem.layering, [](std::size_t, std::size_t, Bytes) { return true; });
    for (std::size_t end = 1; end <= problem.layering.layers.size(); ++end) {
      for (std::size_t begin = 0; begin < end; ++begin) {
        const std::vector<OperationId> operations = operations_of(problem.layering, begin, end);
        CHECK(table.at(begin, end).memory == model.memory(operations).fullest_tile);
        CHECK(table.at(begin, end).stash == model.memory(operations).stash);
        CHECK(table.at(begin, end).untimed_transfer == model.traffic(operations).untimed);
      }
    }
    CHECK(find_plan_fault(problem, make_plan(problem, options)).value_or("").empty());
  }
}

TEST_CASE("every stage of a server pays for a vision tower") {
  Problem problem = decoder_problem({.blocks = 11});
  problem.profile.format = "checkpoint";
  for (const int layer : {1, 2, 3}) {
    problem.layering.layers[LayerId(layer)].block = false;
    problem.profile.variables[problem.profile.operations[OperationId(layer)].inputs.back()].name =
        "vision_tower.weight";
  }
  find_framework("vllm").constrain(problem, {});
  const Plan plan = make_plan(problem, {.devices = 2});
  CHECK(find_framework("vllm").emit(problem, plan).starts_with("export VLLM_PP_LAYER_PARTITION=4,4\n"));
  CHECK(Emitted{problem, plan, {}}.blocks_worth_of_weights() == std::vector<Bytes>{9, 9});
}

TEST_CASE("a class that builds the embedding and head on every stage gets the reserve that covers them") {
  const auto notes_for = [](const std::string& type, bool tied) {
    Problem problem = decoder_problem({.table = 2048, .tied = tied});
    problem.profile.attributes["model_type"] = type;
    find_framework("vllm").constrain(problem, {.devices = 3});
    return problem.notes;
  };
  CHECK(notes_for("llama", false).empty());
  CHECK(notes_for("mixtral", false).at(0).ends_with("--reserve 2.00KiB,4.00KiB,2.00KiB"));
  CHECK(notes_for("gemma2", true).at(0).ends_with("--reserve 0,2.00KiB,0"));
}

TEST_CASE("the baseline is each framework's own split of 34 blocks") {
  CHECK(default_cuts("vllm", 34) == Split{8, 17, 26});            // 8, 9, 9, 8
  CHECK(default_cuts("sglang", 34) == Split{8, 16, 25});          // 8, 8, 9, 9
  CHECK(default_cuts("layers-per-ipu", 34) == Split{8, 16, 24});  // 8, 8, 8, 10
  CHECK(default_cuts("llama.cpp", 34) == Split{9, 18, 27});       // 35 slots
  CHECK(default_cuts("llama.cpp", 34, {.devices = 2, .memory = {24, 8}}) == Split{27});
  CHECK(default_cuts("megatron", 34).empty());
  CHECK(default_cuts("megatron", 32) == Split{8, 16, 24});
  CHECK(default_cuts("vllm", 3).empty());
}

/// The device of each block and then of the output layer, as llama.cpp's load_tensors chooses it.
std::vector<int> replay_llama_cpp(std::string_view tensor_split, std::size_t blocks) {
  std::vector<float> ends;
  for (const std::string_view share : split(tensor_split, ',')) {
    ends.push_back((ends.empty() ? 0 : ends.back()) + static_cast<float>(parse_number(share).value()));
  }
  std::vector<int> devices;
  for (std::size_t slot = 0; slot <= blocks; ++slot) {
    const float position = static_cast<float>(slot) / static_cast<float>(blocks + 1);
    devices.push_back(
        static_cast<int>(std::ranges::count_if(ends, [&](float end) { return end / ends.back() <= position; })));
  }
  return devices;
}

TEST_CASE("llama.cpp's rounding of the emitted shares puts every block where the plan has it") {
  const std::vector<int> naive = replay_llama_cpp("7,9,9,7", 32);
  CHECK(std::ranges::count(naive, 0) == 8);
  std::mt19937 random(11);
  for (int trial = 0; trial < 40; ++trial) {
    const Decoder decoder{.blocks = 15 + (random() % 112), .table = static_cast<Bytes>(1 + (random() % 20)) * kBlock};
    const Emitted emitted = emit_for("llama.cpp", decoder, {.devices = static_cast<int>(1 + (random() % 15))});
    std::vector<int> planned;
    for (const Stage& stage : emitted.plan.stages) {
      planned.resize(stage.last_layer.index(), stage.device);
    }
    CAPTURE(emitted.text);
    CHECK(replay_llama_cpp(trim(std::string_view(emitted.text).substr(emitted.text.rfind(' '))), decoder.blocks) ==
          planned);
  }
}

TEST_CASE("an export wrapper's prefix is dropped, and a model's own `model` is kept") {
  for (const std::string_view name : {"torch", "poptorch", "accelerate"}) {
    CHECK(emit_for(name, {.wrapper = "model/"}).text == emit_for(name, {}).text);
    CHECK(emit_for(name, {.wrapper = "encoder/"}).text.find("encoder.model.layers") != std::string::npos);
  }
}

TEST_CASE("names stay text in Python and JSON") {
  const Decoder decoder{.blocks = 2, .table = kBlock, .stack = "a\"); quit(\\\n"};
  const PlanOptions two{.devices = 2};
  CHECK(emit_for("poptorch", decoder, two)
            .text.ends_with(R"x(poptorch.BeginBlock(model.get_submodule("a\"); quit(\\\n.1"), "stage1", ipu_id=1))x"
                            "\n"));
  CHECK(emit_for("torch", decoder, two).text.find(R"x("a\"); quit(\\\n.1": SplitPoint)x") != std::string::npos);
  CHECK(nlohmann::json::parse(emit_for("accelerate", decoder, two).text)[decoder.stack + ".1"] == 1);
  CHECK(emit_for("poptorch", {.stack = "class"}).text.find(R"(get_submodule("class.7"))") != std::string::npos);
}

TEST_CASE("interleaved stages go round the devices") {
  const Problem problem = decoder_problem({});
  const Schedule schedule{.kind = ScheduleKind::interleaved, .devices = 2, .chunks = 2};
  CHECK(find_framework("poptorch")
            .piece(problem, schedule, 2, LayerId(9), LayerId(9))
            .ends_with("\"stage2\", ipu_id=0)\n"));
  CHECK(find_framework("megatron").piece(problem, schedule, 0, LayerId(0), LayerId(1)) ==
        "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout \"Et");
  CHECK(find_framework("megatron").piece(problem, schedule, 1, LayerId(2), LayerId(3)) == "|t*2");
}

TEST_CASE("what a framework cannot be told is refused") {
  CHECK(find_framework("Llama_CPP").name == "llama.cpp");
  CHECK(fails_with("one of: poptorch, layers-per-ipu", [] { find_framework("deepspeed"); }));
  CHECK(fails_with("is for inference", [] { emit_for("vllm", {}, {.training = TrainingOptions{}}); }));
  CHECK(fails_with("inside a layer", [] { emit_for("torch", {}, {.granularity = Granularity::operation}); }));
  CHECK(fails_with("15 devices at most", [] { emit_for("llama.cpp", {}, {.devices = 16}); }));
  CHECK(fails_with("none was found", [] { emit_for("megatron", {.blocks = 0}); }));
  Problem problem = decoder_problem({});
  problem.layering.layers[LayerId(20)].stack = "decoder.layers";
  CHECK(fails_with("one list of blocks", [&] { find_framework("sglang").constrain(problem, {}); }));
  problem.profile.format = "xla";
  CHECK(fails_with("names PyTorch modules", [&] { find_framework("torch").constrain(problem, {}); }));
}

}  // namespace
}  // namespace pipefit::testing
