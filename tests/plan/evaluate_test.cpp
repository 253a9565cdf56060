#include <doctest/doctest.h>

#include <atomic>

#include "pipefit/output/plan_views.h"
#include "pipefit/pipefit.h"
#include "pipefit/read/read.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

using Names = std::vector<std::string>;

pipefit::Model stored(const std::string& name) { return pipefit::Model(source_path("tests/released/stored/" + name)); }

pipefit::Model decoder() {
  return pipefit::Model(
      TemporaryFolder().write("config.json", R"({"model_type": "llama", "hidden_size": 64, "intermediate_size": 128,
    "num_hidden_layers": 6, "num_attention_heads": 4, "vocab_size": 512, "torch_dtype": "bfloat16"})"));
}

}  // namespace

TEST_CASE("evaluate gives the plan of the released functions") {
  const std::filesystem::path path = source_path("data/sample.onnx");
  const Dimensions sizes = {{"batch", 2}, {"sequence", 64}};
  const PlanOptions options{.devices = 3, .training = TrainingOptions{}};
  const Plan released = make_plan(make_problem(read_profile(path, {sizes, TrainingRequest{}}), options), options);
  const PlanResult result = evaluate(pipefit::Model(path), {.dimensions = sizes, .devices = 3, .training = true});
  CHECK(result.plan.peak_memory == released.peak_memory);
  CHECK(result.plan.step_time == released.step_time);
  CHECK(result.unused_options.empty());
}

TEST_CASE("advice is a code and values, and what it names fits") {
  const pipefit::Model model = decoder();
  Deployment deployment{.devices = 2};
  deployment.memory = {evaluate(model, deployment).plan.peak_memory - 1};
  const PlanResult result = evaluate(model, deployment);
  CHECK(result.advice.empty());
  REQUIRE(result.coded_advice.front().code == "fits_on_more_devices");
  deployment.devices = static_cast<int>(std::get<std::int64_t>(result.coded_advice.front().values.front().value));
  CHECK(evaluate(model, deployment).plan.fits);
}

TEST_CASE("each option that a back end leaves out is reported") {
  const pipefit::Model graph = stored("model.onnx");
  CHECK(evaluate(graph, {.module = "m", .tensor_parallel = 2, .weight_type = "fp8", .cache_type = "fp8"})
            .unused_options == Names{"module", "tensor-parallel", "weight-type", "cache-type"});
  CHECK(evaluate(graph, {.devices = 1, .bandwidth = 1e9, .time_limit = 1, .data_parallel = 2}).unused_options ==
        Names{"bandwidth", "time-limit", "data-parallel"});
  CHECK(evaluate(graph, {.devices = 2, .bandwidth = 1e9, .time_limit = 1, .chunks = 2, .zero = 1, .data_parallel = 2})
            .unused_options.empty());
  CHECK(evaluate(decoder(), {.cache_type = "fp8", .loss = "mse", .freeze = "embed"}).unused_options ==
        Names{"cache-type", "loss"});
  CHECK(evaluate(stored("xla.pfit"), {.optimizer = Optimizer::sgd}).unused_options == Names{"optimizer"});
}

TEST_CASE("a back end is the model's own, the emitter's, or the one that is named") {
  const pipefit::Model model = decoder();
  const auto table = [&](const Deployment& deployment) { return render_plan(evaluate(model, deployment), {}); };
  CHECK(table({}).find(", back end ideal\n") != std::string::npos);
  CHECK(table({}).find("counting tensors only") != std::string::npos);
  CHECK(table({.backend = "ideal"}) == table({}));
  CHECK(table({.backend = "llama.cpp", .devices = 2}) == table({.devices = 2, .emit = "llama.cpp"}));
  CHECK(table({.backend = "llama.cpp", .devices = 2}) != table({.backend = "vllm", .devices = 2}));
  CHECK(table({.emit = "torch"}).find(", back end torch-pipelining\n") != std::string::npos);
  CHECK(fails_with("--backend vllm is for inference", [&] { table({.backend = "vllm", .training = true}); }));
  CHECK(fails_with("not for ideal", [&] { table({.backend = "ideal", .emit = "vllm"}); }));
  CHECK(fails_with("no @VERSION", [&] { table({.backend = "ideal@2"}); }));
  CHECK(fails_with("--backend ideal", [&] { table({.backend = "xla"}); }));
  CHECK(fails_with("--backend xla", [&] { evaluate(stored("xla.pfit"), {.backend = "onnxruntime"}); }));
}

TEST_CASE("long work reports its progress, and stops when it is cancelled") {
  const pipefit::Model model = decoder();
  const Deployment deployment{.devices = 2, .memory = {1 << 24}, .maximize = "context"};
  std::atomic<std::int64_t> done = 0;
  Callbacks callbacks{.begin_task = [&](const std::string& /*task*/, std::int64_t /*total*/) -> Callbacks::Advance {
    return [&](std::int64_t amount) { done += amount; };
  }};
  CHECK(evaluate(model, deployment, callbacks).maximum->value > 0);
  const std::int64_t all = done.exchange(0);
  callbacks.cancelled = [&] { return done > all / 4; };
  CHECK_THROWS_AS(evaluate(model, deployment, callbacks), Cancelled);
  CHECK(done < all / 2);
}

}  // namespace pipefit::testing
