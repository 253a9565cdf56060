#include <doctest/doctest.h>
#include <fmt/format.h>
#include <onnx/checker.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "runtime/train/models.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

using graph::Reduction;

/// Linear(10, 10) from `x` to `y` as PyTorch starts it, with a LogSoftmax `l`, a float `goal` and a `label`.
struct LinearCase {
  LinearCase()
      : proto(parse_graph("linear (float[1,10] x, float[1,10] goal, int64[1] label) => (float[1,10] y) "
                          "<float five = {5}> { y = Gemm<transB=1>(x, w, b) l = LogSoftmax(y) }")) {
    std::mt19937 random(7);
    const float bound = 1 / std::sqrt(10.0F);
    add_weight(proto, "w", random_floats({10, 10}, random, bound));
    add_weight(proto, "b", random_floats({10}, random, bound));
    data.inputs = {{"x", random_floats({1, 10}, random, 1.7F)},
                   {"goal", random_floats({1, 10}, random, 1.7F)},
                   {"label", labels({1}, {3})}};
  }

  std::string node(const std::string& type, const std::vector<std::string>& inputs) {
    const std::string name = fmt::format("t{}", proto.graph().node_size());
    *proto.mutable_graph()->add_node() = graph::make_node(type, inputs, {name});
    return name;
  }

  void output(const std::string& loss) {
    *proto.mutable_graph()->add_output() = graph::make_value_info(loss, onnx::TensorProto::FLOAT, {});
  }

  /// Trains for 2,500 steps, checks the loss, and returns the output that the trained weights give.
  std::vector<float> train_to(const std::string& loss) {
    output(loss);
    CHECK_NOTHROW(onnx::checker::check_model(proto));
    const graph::Model model(proto);
    TrainingCase how{.setup = {.loss = graph::LossKind::graph}};
    how.options.steps = 2500;
    const Trained trained = plan_and_train(model, data, how);
    CHECK(trained.losses().size() == 2500);
    CHECK(trained.losses().front() > 1);
    CHECK(trained.losses().back() < 0.1);
    return values_of(fetch(model, data, {.fetch = {"y"}}, trained.result.weights).at("y"));
  }

  double value_of(const std::string& loss) {
    output(loss);
    const graph::Model model(proto);
    return plan_and_train(model, data, {}).losses().front();
  }

  onnx::ModelProto proto;
  TrainingData data;
};

std::ptrdiff_t argmax(const std::vector<float>& values) { return std::ranges::max_element(values) - values.begin(); }

TEST_CASE_FIXTURE(LinearCase, "a linear layer trains with five times the mean squared error") {
  train_to(node("Mul", {graph::mse_loss(proto, "y", "goal"), "five"}));
}

TEST_CASE_FIXTURE(LinearCase,
                  "a linear layer reaches its target with five times the square of the mean absolute error") {
  const std::string error = graph::l1_loss(proto, "y", "goal");
  const std::vector<float> y =
      train_to(graph::identity_loss(proto, node("Mul", {node("Mul", {error, error}), "five"}), Reduction::mean));
  const std::vector<float> goal = values_of(data.inputs.at("goal"));
  for (std::size_t i = 0; i < y.size(); ++i) CHECK(std::abs(y[i] - goal[i]) < 1e-2);
}

TEST_CASE_FIXTURE(LinearCase, "a linear layer learns its label with five times the negative log-likelihood") {
  CHECK(argmax(train_to(node("Mul", {graph::nll_loss(proto, "l", "label"), "five"}))) == 3);
}

TEST_CASE_FIXTURE(LinearCase, "two losses train when their sum is wrapped in identity_loss") {
  const std::string sum = node("Add", {graph::nll_loss(proto, "l", "label"), graph::nll_loss(proto, "l", "label")});
  CHECK(argmax(train_to(graph::identity_loss(proto, sum, Reduction::mean))) == 3);
}

TEST_CASE_FIXTURE(LinearCase, "two losses that are not wrapped are refused") {
  const std::string sum = node("Add", {graph::nll_loss(proto, "l", "label"), graph::nll_loss(proto, "l", "label")});
  const std::string message = error_of([&] { value_of(sum); });
  CHECK(message.starts_with("Multiple independent losses found"));
  CHECK(message.find("wrap the final loss") != std::string::npos);
}

TEST_CASE_FIXTURE(LinearCase, "a graph without a loss is refused") {
  const graph::Model model(proto);
  CHECK(error_of([&] {
          plan_and_train(model, data, {.setup = {.loss = graph::LossKind::graph}});
        }).starts_with("Couldn't find a loss in graph"));
}

/// The first loss of y = w * x with w = 1, on the rows (1, 2) and (3, 5).
double first_loss(const std::function<void(onnx::ModelProto&)>& add_loss, TrainingCase how = {},
                  const std::optional<Tensor>& target = {}) {
  onnx::ModelProto proto =
      parse_graph("scale (float[n,2] x) => (float[n,2] y) <float[2] w = {1, 1}> { y = Mul(x, w) }");
  add_loss(proto);
  const graph::Model model(proto);
  const double whole = plan_and_train(model, {{{"x", floats({2, 2}, {1, 2, 3, 5})}}, target}, how).losses().front();
  how.micro_batches = 2;
  CHECK(plan_and_train(model, {{{"x", floats({2, 2}, {1, 2, 3, 5})}}, target}, how).losses().front() ==
        doctest::Approx(whole));
  return whole;
}

double named_loss(graph::LossKind kind, const Tensor& target) {
  return first_loss([](onnx::ModelProto&) {}, {.setup = {.loss = kind}}, target);
}

TEST_CASE("identity_loss takes the mean or the sum, and an unreduced loss counts as its sum") {
  for (const auto& expected : {std::pair(Reduction::mean, 2.75), {Reduction::sum, 11.0}, {Reduction::none, 11.0}}) {
    CHECK(first_loss([&](onnx::ModelProto& proto) { graph::identity_loss(proto, "y", expected.first); }) ==
          expected.second);
  }
}

TEST_CASE("a marker that was written by hand reduces as its attribute, or else its function, says") {
  const auto marked = [](const std::string& body, const graph::Attributes& attributes) {
    return first_loss([&](onnx::ModelProto& proto) {
      onnx::NodeProto& marker = *proto.mutable_graph()->add_node() =
          graph::make_node("IdentityLoss", {"y"}, {"loss"}, attributes);
      onnx::FunctionProto& function = *proto.add_functions();
      function.set_name("IdentityLoss");
      *function.add_node() = graph::make_node(body, {"in"}, {"out"});
      marker.set_domain("mine");
      function.set_domain("mine");
    });
  };
  CHECK(marked("Identity", {graph::string_attribute("reduction", "sum")}) == 11);
  CHECK(marked("ReduceSum", {}) == 11);
  CHECK(marked("ReduceMean", {}) == 2.75);
  CHECK(fails_with("none, mean or sum", [&] { marked("Identity", {graph::string_attribute("reduction", "max")}); }));
}

TEST_CASE("the named losses have the values worked out by hand") {
  using enum graph::LossKind;
  const Tensor goal = floats({2, 2}, {0, 2, 5, 2});
  CHECK(named_loss(mse, goal) == doctest::Approx((1 + 0 + 4 + 9) / 4.0));
  CHECK(named_loss(l1, goal) == doctest::Approx((1 + 0 + 2 + 3) / 4.0));
  CHECK(named_loss(nll, labels({2}, {0, 1})) == doctest::Approx(-(1 + 5) / 2.0));
  const double first = std::log(1 + std::exp(1));
  const double second = std::log(1 + std::exp(-2));
  CHECK(named_loss(cross_entropy, labels({2}, {0, 1})) == doctest::Approx((first + second) / 2));
  CHECK(named_loss(cross_entropy, floats({2, 2}, {1, 0, 0, 1})) == doctest::Approx((first + second) / 2));
  CHECK(named_loss(cross_entropy, labels({2}, {-100, 1})) == doctest::Approx(second));
}

TEST_CASE("another tensor can be added to the loss") {
  const TrainingCase how{.setup = {.loss = graph::LossKind::l1, .added = {{"y", 0.5}}}};
  CHECK(first_loss([](onnx::ModelProto&) {}, how, floats({2, 2}, {0, 2, 5, 2})) == doctest::Approx(1.5 + (0.5 * 2.75)));
}

TEST_CASE("a target that does not suit the loss is refused") {
  using enum graph::LossKind;
  CHECK(fails_with("the same shape", [] { named_loss(mse, floats({2}, {0, 1})); }));
  CHECK(fails_with("integer labels", [] { named_loss(cross_entropy, floats({2}, {0, 1})); }));
  CHECK(fails_with("the label 2, but the classes are 0 to 1", [] { named_loss(cross_entropy, labels({2}, {0, 2})); }));
  CHECK(fails_with("every label", [] { named_loss(nll, labels({2}, {-100, -100})); }));
}

}  // namespace
}  // namespace pipefit::testing
