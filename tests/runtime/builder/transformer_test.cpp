#include <doctest/doctest.h>
#include <onnx/checker.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <random>
#include <string>

#include "evaluate.h"
#include "pipefit/core/file.h"
#include "pipefit/graph/example.h"
#include "pipefit/graph/random.h"
#include "pipefit/layers/layers.h"
#include "pipefit/read/onnx.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

constexpr std::size_t kWidth = 8;
constexpr std::size_t kLength = 4;

graph::ExampleOptions small_stack() {
  return {.layer = {.hidden = kWidth, .heads = 2, .feed_forward = 16}, .layers = 3, .batch = 1, .sequence = kLength};
}

NamedReals stack_inputs() {
  std::mt19937 random(3);
  return {{"input", uniform(random, kLength * kWidth, -1, 1)},
          {"memory", uniform(random, kLength * kWidth, -1, 1)},
          {"attention_mask", {1, 0, 1, 1}},
          {"memory_mask", {1, 1, 1, 0}}};
}

Reals stack_output(const graph::ExampleOptions& options, const NamedReals& inputs = stack_inputs()) {
  return evaluate(graph::build_example(options).finish(), inputs).at("output");
}

/// For each token of the output, 'x' if it changes when one token of an input does, else '.'.
std::string influence(const graph::ExampleOptions& options, const std::string& input, std::size_t token) {
  NamedReals inputs = stack_inputs();
  const Reals before = stack_output(options, inputs);
  inputs[input][token * kWidth] += 1;
  const Reals after = stack_output(options, inputs);
  std::string marks(kLength, '.');
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (before[i] != after[i]) marks[i / kWidth] = 'x';
  }
  return marks;
}

/// Ones of shape [batch, 10, 100], thinned.
Reals thinned(decltype(graph::dropout) thin, std::int64_t batch, std::uint64_t seed, double samples_seen = 0) {
  graph::Builder builder("thin");
  builder.output(thin(builder, builder.input("x", kFloat32, {batch, 10, 100}), 0.2, seed), "y", kFloat32,
                 {batch, 10, 100});
  onnx::ModelProto model = builder.finish();
  set_values(initializer_named(model, graph::kSamplesSeen), {samples_seen});
  return evaluate(model, {{"x", Reals(static_cast<std::size_t>(batch) * 1000, 1)}}).at("y");
}

}  // namespace

TEST_CASE("masks hide later tokens and padding") {
  graph::ExampleOptions options = small_stack();
  CHECK(influence(options, "input", 2) == "xxxx");
  options.layer.causal = true;
  CHECK(influence(options, "input", 2) == "..xx");
  options.padding_mask = true;
  CHECK(influence(options, "input", 1) == ".x..");
  options.decoder = true;
  CHECK(influence(options, "memory", 2) == "xxxx");
  CHECK(influence(options, "memory", 3) == "....");
}

TEST_CASE("a sample that is all padding gives finite values") {
  graph::ExampleOptions options = small_stack();
  options.padding_mask = options.layer.arithmetic.float16 = true;
  NamedReals inputs = stack_inputs();
  inputs["attention_mask"] = {0, 0, 0, 0};
  CHECK(std::ranges::all_of(stack_output(options, inputs), [](double value) { return std::isfinite(value); }));
}

TEST_CASE("query-key layer scaling and float16 change the result by rounding only") {
  graph::ExampleOptions options = small_stack();
  const Reals plain = stack_output(options);
  options.layer.query_key_layer_scaling = true;
  CHECK(excess(stack_output(options), plain, 1e-5, 1e-6) <= 1);
  options.layer.arithmetic.float16 = true;
  CHECK(excess(stack_output(options), plain, 1e-2, 2e-3) <= 1);
  CHECK(stack_output(options) != plain);
}

TEST_CASE("dropout zeroes its share of the elements, scales up the rest, and follows its seed") {
  const Reals values = thinned(graph::dropout, 20, 1);
  CHECK(std::abs(std::ranges::count(values, 0.0) - 4000) < 200);  // The standard deviation is 57.
  CHECK(std::ranges::count(values, 0.0) + std::ranges::count(values, 1.25) == 20000);
  CHECK(values == thinned(graph::dropout, 20, 1));
  const Reals others = thinned(graph::dropout, 20, 2);
  const auto dropped_by_both = [](double a, double b) { return a + b == 0 ? 1 : 0; };
  CHECK(std::abs(std::transform_reduce(values.begin(), values.end(), others.begin(), 0, std::plus(), dropped_by_both) -
                 800) < 100);
}

TEST_CASE("a sample has the same mask in whichever micro-batch it falls") {
  const Reals whole = thinned(graph::dropout, 5, 1);
  CHECK(thinned(graph::dropout, 2, 1, 3) == Reals(whole.begin() + 3000, whole.end()));
}

TEST_CASE("drop-path drops whole samples") {
  const Reals values = thinned(graph::drop_path, 200, 1);
  for (auto sample = values.begin(); sample != values.end(); sample += 1000)
    CHECK(std::count(sample, sample + 1000, *sample) == 1000);
  CHECK(std::abs((std::ranges::count(values, 0.0) / 1000) - 40) < 18);  // The standard deviation is 5.7.
}

TEST_CASE("every kind of example is valid ONNX, with all shapes resolved and a block for each layer") {
  for (unsigned kind = 0; kind < 16; ++kind) {
    graph::ExampleOptions options = small_stack();
    options.dynamic = true;
    options.layer.experts = (kind & 1U) != 0 ? 4 : 0;
    if ((kind & 2U) != 0) options.layer.arithmetic.fp8.emplace();
    options.layer.arithmetic.float16 = options.layer.sample_experts = (kind & 4U) != 0;
    if ((kind & 8U) != 0) {
      options.vocabulary = 11;
      options.decoder = options.padding_mask = options.layer.causal = true;
      options.layer.hidden_dropout = options.layer.attention_dropout = options.layer.drop_path = 0.1;
    }
    const onnx::ModelProto proto = graph::build_example(options).finish();
    CHECK_NOTHROW(onnx::checker::check_model(proto, true));
    const Profile profile = profile_model(graph::Model(proto), {{"batch", 2}, {"sequence", 5}, {"memory_sequence", 3}});
    CHECK(profile.unresolved.empty());
    CHECK(std::ranges::count(find_layers(profile).layers, true, &Layer::block) == 3);
  }
}

TEST_CASE("a saved example has the parameters of its architecture, with or without their values") {
  const TemporaryFolder folder;
  const graph::Builder builder = graph::build_example(small_stack());
  constexpr std::int64_t kPerLayer =
      (2 * 2 * 8) + (9 * 24) + (9 * 8) + (9 * 16) + (17 * 8);  // Norms, then (in + 1) x out.
  for (const bool with_weights : {true, false}) {
    builder.save(folder.path() / "model.onnx", with_weights);
    const graph::Model model = graph::load_model(folder.path() / "model.onnx");
    std::int64_t parameters = 0;
    for (const Variable& variable : profile_model(model, Dimensions()).variables)
      parameters += variable.trainable ? variable.elements : 0;
    CHECK(parameters == 3 * kPerLayer);
    CHECK(graph::has_data(*model.tensor(*model.find("layers.0.mlp.up.weight")).initializer, folder.path()) ==
          with_weights);
  }
}

TEST_CASE("the sample model is what its script writes") {
  const TemporaryFolder folder;
  graph::build_example({.layer = {.hidden = 512, .heads = 8, .feed_forward = 2048, .causal = true},
                        .layers = 12,
                        .dynamic = true,
                        .vocabulary = 32000})
      .save(folder.path() / "sample.onnx", false);
  const bool same =
      MappedFile(folder.path() / "sample.onnx").bytes() == MappedFile(source_path("data/sample.onnx")).bytes();
  CHECK_MESSAGE(same, "run scripts/make-sample");
}

TEST_CASE("impossible layers are refused") {
  const auto refused = [](std::string_view text, const graph::TransformerOptions& layer) {
    return fails_with(text, [&] { graph::build_example({.layer = layer}); });
  };
  CHECK(refused("does not divide among 3 heads", {.hidden = 8, .heads = 3}));
  CHECK(refused("dropout rate of 1", {.hidden_dropout = 1}));
  CHECK(refused("history 0", {.arithmetic = {.fp8 = graph::Fp8Recipe{.history = 0}}}));
}

}  // namespace pipefit::testing
