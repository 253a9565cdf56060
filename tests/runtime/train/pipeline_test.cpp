#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "pipefit/core/file.h"
#include "pipefit/graph/example.h"
#include "runtime/train/models.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

using graph::LossKind;

/// A small example model, with six samples for it.
struct Example {
  explicit Example(const std::function<void(graph::ExampleOptions&)>& change = [](graph::ExampleOptions&) {})
      : model(build(change)) {
    add_random_data(data, model, {{"batch", 6}, {"sequence", 8}, {"memory_sequence", 4}}, {}, 1, 5);
  }

  static onnx::ModelProto build(const std::function<void(graph::ExampleOptions&)>& change) {
    graph::ExampleOptions options{.layers = 3, .dynamic = true, .vocabulary = 32};
    options.layer.hidden = 16;
    options.layer.heads = 2;
    options.layer.feed_forward = 32;
    change(options);
    return graph::build_example(options).finish();
  }

  [[nodiscard]] Trained run(const TrainingCase& how) const { return plan_and_train(model, data, how); }

  graph::Model model;
  TrainingData data;
};

TrainingCase steps_of(Optimizer optimizer, double rate, int steps) {
  return {.training = {.optimizer = optimizer},
          .options = {.optimizer = {.learning_rate = rate}, .steps = steps, .return_weights = true}};
}

void check_same_losses(const Trained& trained, const Trained& expected) {
  REQUIRE(trained.losses().size() == expected.losses().size());
  for (std::size_t step = 0; step < expected.losses().size(); ++step) {
    CHECK(trained.losses()[step] == doctest::Approx(expected.losses()[step]).epsilon(1e-5));
  }
}

void check_prediction(const Trained& trained) {
  for (std::size_t stage = 0; stage < trained.plan.plan.stages.size(); ++stage) {
    const auto measured = static_cast<double>(trained.result.report.stages[stage].measured_peak);
    CHECK_MESSAGE(
        std::abs(static_cast<double>(trained.plan.plan.stages[stage].memory.fullest_tile) / measured - 1) < 0.05,
        "stage ", stage);
  }
}

bool warns(const TrainingJob& job, std::string_view text) {
  return std::ranges::any_of(job.warnings,
                             [&](const std::string& warning) { return warning.find(text) != std::string::npos; });
}

/// The weight w after training on the loss w * w, from w = 1.
float minimise_square(const TrainingCase& how) {
  const graph::Model model(parse_graph("square (float[1] x) => (float[1] y) <float[1] w = {1}> { y = Mul(x, w) }"));
  const TrainingData data{{{"x", floats({1}, {1})}}, floats({1}, {0})};
  return values_of(plan_and_train(model, data, how).result.weights.at("w")).front();
}

/// For a rate of 1, after the gradients 2 and 1.8.
double second_adam_step() {
  const double mean = ((0.9 * 0.1 * 2) + (0.1 * 1.8)) / (1 - 0.81);
  const double square = ((0.999 * 0.001 * 4) + (0.001 * 1.8 * 1.8)) / (1 - (0.999 * 0.999));
  return mean / std::sqrt(square);
}

TEST_CASE("each optimiser takes the steps worked out by hand") {
  const auto weight_after_two = [](Optimizer optimizer) { return minimise_square(steps_of(optimizer, 0.1, 2)); };
  CHECK(weight_after_two(Optimizer::sgd) == doctest::Approx(0.8 - (0.1 * 1.6)));
  CHECK(weight_after_two(Optimizer::momentum) == doctest::Approx(0.8 - (0.1 * ((0.9 * 2) + 1.6))));
  CHECK(weight_after_two(Optimizer::adam) == doctest::Approx(0.9 - (0.1 * second_adam_step())));
}

TEST_CASE("a checkpoint written by the first release still resumes") {
  // The file holds one step at a rate of 0.1: do not change it. Another rate shows that the run did not start afresh.
  const TemporaryFolder folder;
  const MappedFile stored(source_path("tests/runtime/train/version1.safetensors"));
  TrainingCase how = steps_of(Optimizer::adam, 0.3, 2);
  how.options.checkpoint = {folder.write("state", stored.bytes()), 1, true};
  CHECK(minimise_square(how) == doctest::Approx(0.9 - (0.3 * second_adam_step())));
}

TEST_CASE("stages, schedules, micro-batches and recomputation change neither the losses nor the dropout") {
  const Example example([](graph::ExampleOptions& options) {
    options.decoder = true;
    options.layer.hidden_dropout = 0.1;
  });
  TrainingCase how = steps_of(Optimizer::momentum, 0.1, 3);
  const Trained whole = example.run(how);
  CHECK(whole.losses().back() < whole.losses().front());
  struct Variant {
    int devices;
    int micro_batches;
    ScheduleKind schedule;
    Recompute recompute;
  };
  for (const Variant& variant : {Variant{2, 3, ScheduleKind::gpipe, Recompute::none},
                                 {4, 6, ScheduleKind::one_f_one_b, Recompute::none},
                                 {3, 4, ScheduleKind::one_f_one_b, Recompute::all},
                                 {2, 3, ScheduleKind::gpipe, Recompute::all}}) {
    INFO(variant.devices, " stages, ", variant.micro_batches, " micro-batches");
    how.devices = variant.devices;
    how.micro_batches = variant.micro_batches;
    how.training.schedule = variant.schedule;
    how.training.recompute = variant.recompute;
    const Trained divided = example.run(how);
    check_same_losses(divided, whole);
    CHECK(divided.job.warnings.empty());
    if (6 % variant.micro_batches == 0) check_prediction(divided);
  }
}

TEST_CASE("1F1B and recomputation each measure less memory than GPipe") {
  const Example example;
  TrainingCase how = steps_of(Optimizer::sgd, 0.1, 1);
  how.micro_batches = 6;
  const auto peak = [&](ScheduleKind schedule, Recompute recompute) {
    how.training.schedule = schedule;
    how.training.recompute = recompute;
    return example.run(how).result.report.stages.front().measured_peak;
  };
  const Bytes all_stashed = peak(ScheduleKind::gpipe, Recompute::none);
  CHECK(peak(ScheduleKind::one_f_one_b, Recompute::none) < all_stashed / 2);
  CHECK(peak(ScheduleKind::gpipe, Recompute::all) < all_stashed / 2);
}

TEST_CASE("a mixture of experts in FP8 trains, stashes bytes, and warns of its capacity") {
  TrainingCase how = steps_of(Optimizer::adam, 0.01, 4);
  how.devices = 2;
  how.micro_batches = 2;
  const Example plain([](graph::ExampleOptions& options) { options.layer.experts = 4; });
  const Example quantized([](graph::ExampleOptions& options) {
    options.layer.experts = 4;
    options.layer.arithmetic.fp8.emplace();
  });
  const Trained trained = quantized.run(how);
  CHECK(trained.losses().back() < trained.losses().front());
  CHECK(warns(trained.job, "expert capacity"));
  check_prediction(trained);
  const Profile& profile = trained.plan.problem.profile;
  int stashed = 0;
  for (const Operation& operation : profile.operations) {
    for (const VariableId id : operation.inputs) {
      if (operation.phase != Phase::backward || profile.variables[id].float_bits != 8) continue;
      CHECK(profile.variables[id].bytes == profile.variables[id].elements);
      ++stashed;
    }
  }
  CHECK(stashed > 0);
  check_prediction(plain.run(how));
}

/// Three layers, of which the first and the last use the weight `tied`. The graph lists a late use of h0 first.
onnx::ModelProto tied_layers() {
  onnx::ModelProto proto = parse_graph(R"(tied (float[n,48] x) => (float[n,48] y) {
    ["/layers.0/a"] a = MatMul(x, tied) ["/layers.0/b"] h0 = Tanh(a)
    ["/layers.2/skip"] skip = Sin(h0)
    ["/layers.1/a"] b = MatMul(h0, middle) ["/layers.1/b"] h1 = Tanh(b)
    ["/layers.2/a"] c = MatMul(h1, tied) ["/layers.2/b"] d = MatMul(c, tied) ["/layers.2/c"] y = Add(d, skip) })");
  std::mt19937 random(3);
  for (const char* name : {"tied", "middle"}) add_weight(proto, name, random_floats({48, 48}, random, 0.2F));
  return proto;
}

struct Tied {
  std::mt19937 random{4};
  graph::Model model{tied_layers()};
  TrainingData data{{{"x", random_floats({4, 48}, random)}}, random_floats({4, 48}, random)};
};

TEST_CASE_FIXTURE(Tied, "a weight that two stages share gets the gradient of all its uses") {
  const std::vector<float> gradient =
      values_of(fetch(model, data, {.fetch = {"Gradient___tied"}, .portable = true}).at("Gradient___tied"));
  const std::vector<float> before = values_of(fetch(model, data, {.fetch = {"tied"}}).at("tied"));
  for (const bool optimize : {false, true}) {
    TrainingCase how = steps_of(Optimizer::sgd, 1, 1);
    how.devices = 3;
    how.micro_batches = 2;
    how.options.sessions.assign(3, {.optimize = optimize});
    const std::vector<float> after = values_of(plan_and_train(model, data, how).result.weights.at("tied"));
    float worst = 0;
    for (std::size_t i = 0; i < after.size(); ++i)
      worst = std::max(worst, std::abs(before[i] - gradient[i] - after[i]));
    CHECK(worst < 1e-6);
    how.options.steps = 4;
    check_same_losses(plan_and_train(model, data, how), plan_and_train(model, data, steps_of(Optimizer::sgd, 1, 4)));
  }
}

TEST_CASE_FIXTURE(Tied, "a saved model has the trained weights, and the frozen ones as they were") {
  TrainingCase how = steps_of(Optimizer::sgd, 1, 2);
  how.setup.freeze = "mid";
  const Trained trained = plan_and_train(model, data, how);
  const TemporaryFolder folder;
  save_model(model.proto(), trained.result.weights, {}, folder.path() / "trained.onnx");
  const graph::Model saved = graph::load_model(folder.path() / "trained.onnx");
  CHECK(values_of(fetch(saved, data, {.fetch = {"middle"}}).at("middle")) ==
        values_of(fetch(model, data, {.fetch = {"middle"}}).at("middle")));
  how.options.steps = 3;
  CHECK(plan_and_train(saved, data, how).losses().front() == plan_and_train(model, data, how).losses().back());
}

TEST_CASE_FIXTURE(Tied,
                  "a run resumes from its checkpoint to the same bits, and under another plan to the same losses") {
  const TemporaryFolder folder;
  data.batch_size = 2;
  TrainingCase how = steps_of(Optimizer::adam, 0.01, 6);
  how.devices = 3;
  const Trained unbroken = plan_and_train(model, data, how);
  for (const int devices : {3, 1}) {
    how.devices = 3;
    how.options.steps = 3;
    how.options.checkpoint = {folder.path() / fmt::format("state{}", devices), 2, true};
    plan_and_train(model, data, how);
    how.devices = devices;
    how.options.steps = 6;
    const Trained resumed = plan_and_train(model, data, how);
    check_same_losses(resumed, unbroken);
    if (devices == 3)
      CHECK(values_of(resumed.result.weights.at("tied")) == values_of(unbroken.result.weights.at("tied")));
  }
}

TEST_CASE_FIXTURE(Tied, "a checkpoint that does not suit the run is refused and left alone") {
  const TemporaryFolder folder;
  TrainingCase how = steps_of(Optimizer::adam, 0.01, 2);
  how.options.checkpoint.file = folder.path() / "state";
  plan_and_train(model, data, how);
  const std::string good(MappedFile(how.options.checkpoint.file).bytes());
  const auto refuses = [&](std::string_view text, const TrainingCase& changed) {
    return fails_with(text, [&] { plan_and_train(model, data, changed); });
  };
  CHECK(refuses("--resume", how));
  how.options.checkpoint.resume = true;
  TrainingCase other = how;
  other.training.optimizer = Optimizer::sgd;
  CHECK(refuses("another optimizer", other));
  other = how;
  other.setup.freeze = "middle";
  CHECK(refuses("set of trained weights", other));
  other = how;
  other.options.steps = 1;
  CHECK(refuses("past --steps", other));
  CHECK(MappedFile(how.options.checkpoint.file).bytes() == good);

  std::string later = good;
  later.replace(later.find(R"("version":"1")"), 13, R"("version":"7")");
  folder.write("state", later);
  CHECK(refuses("version 7", how));
  for (const std::size_t length : {std::size_t{0}, std::size_t{5}, std::size_t{100}, good.size() - 1}) {
    folder.write("state", good.substr(0, length));
    CHECK(refuses("damaged", how));
  }
}

TEST_CASE("a loss that becomes NaN stops the run at its step, names the first bad tensor and keeps the checkpoint") {
  // Each step takes 0.4 or more off w, so the logarithm of the third step has a negative argument.
  onnx::ModelProto proto =
      parse_graph(R"(falling (float[n,1] x) => (float[n,1] y) <float[1] w = {1}, float[1] v = {1}> {
    ["/layers.0/a"] a = Mul(x, w) ["/layers.0/b"] bad = Log(a) ["/layers.1/a"] c = Identity(bad) ["/layers.1/b"] y = Add(c, v) })");
  graph::identity_loss(proto, "y", graph::Reduction::mean);
  const graph::Model model(proto);
  const TrainingData data{{{"x", floats({2, 1}, {1, 2})}}};
  const TemporaryFolder folder;
  TrainingCase how = steps_of(Optimizer::sgd, 0.4, 10);
  how.devices = 2;
  how.options.checkpoint = {folder.path() / "state", 1, true};
  const std::string message = error_of([&] { plan_and_train(model, data, how); });
  for (const char* part : {"at step 3", "the first bad tensor is bad (", "keeps the state after step 2"})
    CHECK_MESSAGE(message.find(part) != std::string::npos, message);
  how.options.steps = 2;
  CHECK(values_of(plan_and_train(model, data, how).result.weights.at("w")).front() ==
        doctest::Approx(0.6 - (0.4 / 0.6)));
}

TEST_CASE("micro-batches that change the result are warned of, and only then") {
  const auto job_of = [](const std::string& nodes, int micro_batches) {
    onnx::ModelProto proto =
        parse_graph(fmt::format("g (float[n,2] x) => (float[] y) <float[2] w = {{1, 2}}, float[2] m = {{0, 0}}, "
                                "float[2] v = {{1, 1}}> {{ h = Mul(x, w) {} }}",
                                nodes));
    graph::identity_loss(proto, "y", graph::Reduction::none);
    return prepare_training(graph::Model(proto), {{{"x", floats({4, 2}, {1, 2, 3, 4, 5, 6, 7, 8})}}}, {},
                            micro_batches);
  };
  CHECK(job_of("y = ReduceMean(h)", 2).warnings.empty());
  CHECK(warns(job_of("y = ReduceSum(h)", 2), "a sum, not a mean"));
  CHECK(warns(job_of("a = ReduceMean(h) y = Mul(a, a)", 2), "not a mean over the samples"));
  CHECK(job_of("a = ReduceMean(h) y = Mul(a, a)", 1).warnings.empty());
  CHECK(warns(job_of("a, b, c = BatchNormalization<training_mode=1>(h, w, w, m, v) y = ReduceMean(a)", 2),
              "BatchNormalization"));
}

TEST_CASE("a 16-bit model trains on the CPU to the losses of float32, within its rounding") {
  const auto train_as = [](const std::string& type, std::int32_t element) {
    onnx::ModelProto proto = parse_graph(fmt::format("narrow (float[n,32] x) => ({}[n,32] y) {{ a = Cast<to={}>(x) b = "
                                                     "MatMul(a, w) c = Tanh(b) y = MatMul(c, w) }}",
                                                     type, element),
                                         21);
    std::mt19937 random(2);
    add_weight(proto, "w", convert_tensor(random_floats({32, 32}, random, 0.3F), element, "w"));
    const graph::Model model(proto);
    const Trained trained =
        plan_and_train(model, {{{"x", random_floats({4, 32}, random)}}, random_floats({4, 32}, random)},
                       steps_of(Optimizer::sgd, 0.5, 5));
    check_prediction(trained);
    return trained.losses().back();
  };
  const double exact = train_as("float", onnx::TensorProto::FLOAT);
  CHECK(std::abs(train_as("float16", onnx::TensorProto::FLOAT16) / exact - 1) < 0.003);
  CHECK(std::abs(train_as("bfloat16", onnx::TensorProto::BFLOAT16) / exact - 1) < 0.02);
}

TEST_CASE("float16 weights keep a float32 copy, which collects steps too small for them, and the plan counts it") {
  onnx::ModelProto proto =
      parse_graph("half (float[1,4096] x) => (float[1,4096] y) { v = Cast<to=1>(w) y = Mul(x, v) }");
  const std::vector<float> ones(4096, 1);
  add_weight(proto, "w", convert_tensor(floats({4096}, ones), onnx::TensorProto::FLOAT16, "w"));
  graph::identity_loss(proto, "y", graph::Reduction::sum);
  const graph::Model model(proto);
  const Trained trained =
      plan_and_train(model, {{{"x", floats({1, 4096}, ones)}}}, steps_of(Optimizer::sgd, 1e-4, 100));
  CHECK(values_of(convert_tensor(trained.result.weights.at("w"), onnx::TensorProto::FLOAT, "w")).front() ==
        doctest::Approx(0.99).epsilon(3e-4));
  check_prediction(trained);
}

}  // namespace
}  // namespace pipefit::testing
