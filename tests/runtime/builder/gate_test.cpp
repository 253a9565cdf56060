#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "evaluate.h"
#include "pipefit/graph/moe.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

struct Routing {
  std::size_t experts = 0;
  std::size_t capacity = 0;
  Reals weights;
  Reals mask;
  double loss = 0;

  [[nodiscard]] double at(std::size_t token, std::size_t expert, std::size_t slot) const {
    return weights.at((((token * experts) + expert) * capacity) + slot);
  }
  [[nodiscard]] double share(std::size_t token, std::size_t expert) const {
    double sum = 0;
    for (std::size_t slot = 0; slot < capacity; ++slot) sum += at(token, expert, slot);
    return sum;
  }
};

Routing route(const Reals& logits, std::int64_t experts, std::optional<std::uint64_t> seed = {}) {
  const std::int64_t tokens = std::ssize(logits) / experts;
  graph::Builder builder("gate");
  const graph::Gate gate =
      graph::top2_gate(builder, builder.input("logits", kFloat32, {tokens, experts}), experts, seed);
  builder.output(gate.combine_weights, "weights", kFloat32, {tokens, experts, "capacity"});
  builder.output(gate.dispatch_mask, "mask", onnx::TensorProto::BOOL, {tokens, experts, "capacity"});
  builder.output(gate.auxiliary_loss, "loss", kFloat32, {});
  NamedReals results = evaluate(builder.finish(), {{"logits", logits}});
  return {static_cast<std::size_t>(experts), results["weights"].size() / logits.size(), results["weights"],
          results["mask"], results["loss"].at(0)};
}

Reals repeated_rows(const Reals& row, int count) {
  Reals rows;
  for (int i = 0; i < count; ++i) rows.insert(rows.end(), row.begin(), row.end());
  return rows;
}

/// The gate as two loops over the tokens, with a counter for each expert.
Reals weights_by_counting(const Reals& logits, std::size_t experts) {
  const std::size_t tokens = logits.size() / experts;
  const std::size_t capacity = ((2 * tokens) + experts - 1) / experts;
  Reals weights(logits.size() * capacity);
  Reals totals(tokens);
  std::vector<std::size_t> taken(experts);
  for (const std::size_t choice : {0U, 1U}) {
    for (std::size_t token = 0; token < tokens; ++token) {
      std::vector<std::size_t> ranking(experts);
      std::iota(ranking.begin(), ranking.end(), token * experts);
      std::ranges::sort(ranking, std::greater(), [&](std::size_t i) { return logits[i]; });
      const std::size_t slot = taken[ranking[choice] % experts]++;
      if (slot < capacity)
        totals[token] += weights[(ranking[choice] * capacity) + slot] = std::exp(logits[ranking[choice]]);
    }
  }
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0) weights[i] /= totals[i / (experts * capacity)];
  }
  return weights;
}

}  // namespace

TEST_CASE("of 8 tokens that prefer expert 0 of 4, the first four take its slots in order") {
  Reals logits = repeated_rows({5, 0, 0, 0}, 8);
  for (std::size_t token = 0; token < 8; ++token) logits[(4 * token) + 1 + (token % 3)] = 1;
  const Routing routing = route(logits, 4);
  REQUIRE(routing.capacity == 4);
  for (std::size_t token = 0; token < 8; ++token) {
    for (std::size_t slot = 0; slot < 4; ++slot) CHECK((routing.at(token, 0, slot) > 0) == (slot == token));
    const double second = token < 4 ? 1 / (1 + std::exp(4)) : 1;
    CHECK(routing.share(token, 1 + (token % 3)) == doctest::Approx(second));
  }
}

TEST_CASE("a token that finds both its experts full has no weight at all") {
  const Routing routing = route(repeated_rows({2, 1, 0, 0}, 8), 4);
  for (std::size_t token = 0; token < 8; ++token) {
    CHECK(routing.share(token, 0) + routing.share(token, 1) == doctest::Approx(token < 4 ? 1 : 0));
  }
}

TEST_CASE("the gate routes random tokens as counting them one by one does") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 25; ++trial) {
    const std::size_t experts = 2 + (random() % 6);
    Reals logits = uniform(random, experts * (1 + (random() % 20)), -2, 2);
    for (std::size_t i = 0; i < logits.size(); i += experts) logits[i] += trial % 3;  // Crowds expert 0.
    const Routing routing = route(logits, static_cast<std::int64_t>(experts));
    CHECK(excess(routing.weights, weights_by_counting(logits, experts), 1e-5, 1e-7) <= 1);
    CHECK(std::ranges::equal(routing.mask, routing.weights,
                             [](double set, double weight) { return (set != 0) == (weight != 0); }));
    CHECK(std::ranges::all_of(routing.weights, [](double weight) { return weight >= 0 && weight <= 1; }));
  }
}

TEST_CASE("the auxiliary loss is the mean of each expert's mean gate times its share of first choices") {
  // Gates 3/4 and 1/4 twice, then 1/4 and 3/4: means 7/12 and 5/12, shares 2/3 and 1/3.
  const double three = std::log(3);
  CHECK(route({three, 0, three, 0, 0, three}, 2).loss == doctest::Approx(((7.0 / 12 * 2 / 3) + (5.0 / 12 / 3)) / 2));
}

TEST_CASE("logits far apart give finite weights") {
  const Routing routing = route({1e4, -1e4, 0, -1e4, 1e4, 0}, 3);
  CHECK(routing.share(0, 0) == 1);
  CHECK(routing.share(1, 1) == 1);
  CHECK(std::accumulate(routing.weights.begin(), routing.weights.end(), 0.0) == 2);
}

TEST_CASE("with a seed the second expert is sampled in proportion to its gate") {
  constexpr int kTokens = 600;
  const Reals logits = repeated_rows({3, std::log(3), 0}, kTokens);
  const Routing routing = route(logits, 3, 7);
  int unlikely = 0;
  for (std::size_t token = 0; token < kTokens; ++token) unlikely += routing.share(token, 2) > 0 ? 1 : 0;
  CHECK(std::abs(unlikely - (kTokens / 4)) < 35);  // The standard deviation is 10.6.
  CHECK(routing.weights == route(logits, 3, 7).weights);
  CHECK(routing.weights != route(logits, 3, 8).weights);
}

TEST_CASE("a gate needs two experts") {
  CHECK(fails_with("at least 2", [] { route({1, 2}, 1); }));
}

}  // namespace pipefit::testing
