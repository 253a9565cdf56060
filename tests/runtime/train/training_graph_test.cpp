#include <doctest/doctest.h>
#include <onnx/checker.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/train/models.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

graph::TrainingGraph differentiate(const graph::Model& model, const graph::TrainingSetup& setup) {
  return graph::make_training_graph(model, graph::infer_shapes(model, {}), setup);
}

TEST_CASE("a batched product with a plain matrix folds the batch into the rows") {
  onnx::ModelProto proto =
      parse_graph("product (float[2,384,1024] a, float[1024,1024] b) => (float[2,384,1024] y) { y = MatMul(a, b) }");
  graph::identity_loss(proto, "y", graph::Reduction::mean);
  const graph::Model model(proto);
  const graph::TrainingGraph training =
      differentiate(model, {.fetch = {"Gradient___a", "Gradient___b"}, .portable = true});
  const nlohmann::json document = nlohmann::json::parse(graph::to_json(training));
  std::vector<nlohmann::json> products;
  for (const nlohmann::json& operation : document.at("maingraph")) {
    CHECK(operation.at("type") != "ReduceSum");
    if (operation.at("type") == "MatMul") products.push_back(operation);
  }
  REQUIRE(products.size() == 3);
  CHECK(products[0].at("inputs").at(0).at("shape") == "[1 768 1024]");
  CHECK(products[0].at("outputs").at(0).at("shape") == "[1 768 1024]");
  CHECK_NOTHROW(onnx::checker::check_model(graph::to_onnx(training), true));
}

TEST_CASE("any tensor and any gradient can be fetched by name") {
  // loss = sum(w * x + h), with h = w * x: the weight is reached on two paths, and h is not an output.
  onnx::ModelProto proto = parse_graph(
      "twice (float[1,2] x) => (float[1,2] y) <float[2] w = {3, 4}> { h = Mul(w, x) g = Mul(w, x) y = Add(g, h) }");
  graph::identity_loss(proto, "y", graph::Reduction::sum);
  const graph::Model model(proto);
  const TrainingData data{{{"x", floats({1, 2}, {1, 2})}}};
  for (const bool portable : {false, true}) {
    const NamedTensors fetched = fetch(
        model, data,
        {.fetch = {"h", "w", "Gradient___h", "Gradient___g", "Gradient___w", "Gradient___x"}, .portable = portable});
    CHECK(values_of(fetched.at("h")) == std::vector<float>{3, 8});
    CHECK(values_of(fetched.at("w")) == std::vector<float>{3, 4});
    CHECK(values_of(fetched.at("Gradient___h")) == std::vector<float>{1, 1});
    CHECK(values_of(fetched.at("Gradient___g")) == std::vector<float>{1, 1});
    CHECK(values_of(fetched.at("Gradient___w")) == std::vector<float>{2, 4});
    CHECK(values_of(fetched.at("Gradient___x")) == std::vector<float>{6, 8});
  }
  CHECK(fails_with("has no tensor called z", [&] { fetch(model, data, {.fetch = {"Gradient___z"}}); }));
}

TEST_CASE("every operator without a rule is named, unless no gradient has to pass it") {
  const graph::Model model(
      parse_graph("odd (float[1,1,2,2] x) => (float[1,1] y) <float[2] early = {1, 2}, float[1] late = {1}> "
                  "{ a = Mul(x, early) b = LRN<size=1>(a) c = Det(b) y = Mul(c, late) }"));
  CHECK(fails_with("no gradient rule for Det, LRN", [&] { differentiate(model, {}); }));
  const graph::TrainingGraph training = differentiate(model, {.freeze = "^early$"});
  REQUIRE(training.parameters.size() == 1);
  CHECK(training.parameters.front().name == "late");
  CHECK(training.frozen == std::vector<std::string>{"early"});
  CHECK(fails_with("nothing to train", [&] { differentiate(model, {.freeze = "."}); }));
}

TEST_CASE("a convolution that cannot be computed is refused before it is differentiated") {
  const auto refuses = [](std::string_view cause, const std::string& weight, const std::string& node) {
    const graph::Model model(
        parse_graph("bad (float[1,1,2,2] x) => (float[] y) <" + weight + "> { y = " + node + "(x, w) }"));
    return fails_with(cause, [&] { graph::infer_shapes(model, {}); });
  };
  for (const std::string type : {"Conv", "ConvTranspose"}) {
    CHECK(refuses(type + " with an empty kernel", "float[1,1,1,0] w = {}", type + "<kernel_shape=[1,1]>"));
    CHECK(refuses(type + " with no groups", "float[1,1,1,1] w = {1}", type + "<group=0>"));
  }
}

TEST_CASE("scalars and integers do not train, and a weight that no gradient reaches is reported") {
  const graph::Model model(
      parse_graph("kinds (float[2] x) => (float[2] y) <float s = {2}, float[1] w = {1}, int64[2] i = {1, 0}, float[2] "
                  "limit = {0, 0}> "
                  "{ a = Mul(x, s) b = Mul(a, w) c = Gather(b, i) m = Greater(c, limit) y = Where(m, c, x) }"));
  const graph::TrainingGraph training = differentiate(model, {});
  REQUIRE(training.parameters.size() == 1);
  CHECK(training.parameters.front().name == "w");
  CHECK(training.unreached == std::vector<std::string>{"limit"});
}

TEST_CASE("a gradient passes straight through quantisation") {
  onnx::ModelProto proto = parse_graph(
      "rounded (float[1,2] x) => (float[1,2] y) <float s = {0.5}, float[2] k = {3, 4}> "
      "{ q = QuantizeLinear<output_dtype=17>(x, s) d = DequantizeLinear(q, s) y = Mul(d, k) }",
      21);
  graph::identity_loss(proto, "y", graph::Reduction::sum);
  const NamedTensors fetched =
      fetch(graph::Model(proto), {{{"x", floats({1, 2}, {1.01F, 2})}}}, {.fetch = {"Gradient___x", "Gradient___k"}});
  CHECK(values_of(fetched.at("Gradient___x")) == std::vector<float>{3, 4});
  CHECK(values_of(fetched.at("Gradient___k")) == std::vector<float>{1, 2});
}

TEST_CASE("dropout drops its share, scales the rest, and gives the gradient the same mask") {
  onnx::ModelProto proto = parse_graph(
      "drop (float[8,500] x) => (float[8,500] y) <float ratio = {0.25}, bool on = {1}> { y = Dropout(x, ratio, on) }");
  graph::identity_loss(proto, "y", graph::Reduction::sum);
  const NamedTensors fetched = fetch(graph::Model(proto), {{{"x", floats({8, 500}, std::vector<float>(4000, 1))}}},
                                     {.fetch = {"y", "Gradient___x"}});
  const std::vector<float> y = values_of(fetched.at("y"));
  CHECK(y == values_of(fetched.at("Gradient___x")));
  CHECK(std::abs(std::ranges::count(y, 0.0F) - 1000) < 110);  // Four standard deviations.
  CHECK(std::ranges::max(y) == doctest::Approx(1 / 0.75));
}

}  // namespace
}  // namespace pipefit::testing
