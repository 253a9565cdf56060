// Random programs of shape arithmetic, evaluated here on plain vectors.

#include <doctest/doctest.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "support/onnx_graphs.h"

namespace pipefit::testing {
namespace {

using Integers = std::vector<std::int64_t>;

/// Starts from the shape of an input, and applies one operator after another.
class ShapeProgram {
 public:
  explicit ShapeProgram(unsigned seed) : random_(seed) {
    values_ = {draw(1, 9), draw(1, 9), draw(1, 9)};
    input_ = fmt::format("float[{}] x", fmt::join(values_, ", "));
    for (int step = 0; step < 8; ++step) add_step();
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("g ({}) => (y) {{ v0 = Shape(x)\n{} y = Identity(v{}) }}", input_, nodes_, steps_);
  }
  [[nodiscard]] const Integers& values() const { return values_; }

 private:
  std::int64_t draw(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<unsigned>(high - low + 1));
  }

  std::string constant(const Integers& values) {
    nodes_ += fmt::format("c{} = Constant<value_ints = [{}]>()\n", ++constants_, fmt::join(values, ", "));
    return fmt::format("c{}", constants_);
  }

  void apply(std::string_view operation, const std::vector<std::string>& operands) {
    nodes_ += fmt::format("v{} = {}(v{}, {})\n", steps_ + 1, operation, steps_, fmt::join(operands, ", "));
    ++steps_;
  }

  void elementwise(std::string_view operation,
                   const std::function<std::int64_t(std::int64_t, std::int64_t)>& function) {
    const std::int64_t operand = draw(1, 5) * (draw(0, 3) == 0 ? -1 : 1);
    apply(operation, {constant({operand})});
    for (std::int64_t& value : values_) value = function(value, operand);
  }

  /// Python's slices, which ONNX's follow for a start within the vector.
  void slice() {
    const auto size = std::ssize(values_);
    const std::int64_t start = draw(-size, size - 1);
    const std::int64_t stop = draw(-size - 2, size + 2);
    const std::int64_t step = draw(1, 2) * (draw(0, 1) == 0 ? -1 : 1);
    const std::int64_t end = stop < 0 ? stop + size : stop;
    Integers picked;
    for (std::int64_t i = (start + size) % size; i >= 0 && i < size && (step > 0 ? i < end : i > end); i += step) {
      picked.push_back(values_[static_cast<std::size_t>(i)]);
    }
    if (picked.empty()) return;
    apply("Slice", {constant({start}), constant({stop}), constant({0}), constant({step})});
    values_ = picked;
  }

  void gather() {
    const auto size = std::ssize(values_);
    const Integers indices{draw(-size, size - 1), draw(-size, size - 1), draw(-size, size - 1)};
    apply("Gather", {constant(indices)});
    Integers picked;
    for (const std::int64_t index : indices) picked.push_back(values_[static_cast<std::size_t>((index + size) % size)]);
    values_ = picked;
  }

  void add_step() {
    switch (draw(0, 9)) {
      case 0:
        return elementwise("Add", std::plus());
      case 1:
        return elementwise("Sub", std::minus());
      case 2:
        return elementwise("Mul", std::multiplies());
      case 3:
        return elementwise("Div", std::divides());
      case 4:
        return elementwise("Mod", [](std::int64_t a, std::int64_t b) { return ((a % b) + b) % b; });
      case 5:
        return elementwise("Max", [](std::int64_t a, std::int64_t b) { return std::max(a, b); });
      case 6:
        return slice();
      case 7:
        return gather();
      case 8:
        std::partial_sum(values_.begin(), values_.end(), values_.begin());
        return apply("CumSum", {constant({0})});
      default:
        values_.insert(values_.end(), {draw(-9, 9), draw(-9, 9)});
        return apply("Concat<axis = 0>", {constant(Integers(values_.end() - 2, values_.end()))});
    }
  }

  std::mt19937 random_;
  Integers values_;
  std::string input_;
  std::string nodes_;
  int steps_ = 0;
  int constants_ = 0;
};

Integers folded_y(std::string_view text) {
  const graph::Model model(parse_onnx(text));
  return graph::infer_shapes(model, {}).integers(*model.find("y")).value_or(Integers{-999});
}

}  // namespace

TEST_CASE("shape arithmetic gives what plain arithmetic gives") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const ShapeProgram program(seed);
    CHECK_MESSAGE(folded_y(program.text()) == program.values(), program.text());
  }
}

TEST_CASE("matrices are folded along the right axis") {
  const auto of_matrix = [](std::string_view node) {
    return folded_y(fmt::format(
        "g () => (y) <int64[2, 3] m = {{1, 0, 3, 4, 5, 0}}, int64 one = {{1}}, int64[2] twice = {{1, 2}}> {{ {} }}",
        node));
  };
  CHECK(of_matrix("y = Transpose(m)") == Integers{1, 4, 0, 5, 3, 0});
  CHECK(of_matrix("y = Gather<axis = 1>(m, one)") == Integers{0, 5});
  CHECK(of_matrix("y = CumSum(m, one)") == Integers{1, 1, 4, 4, 9, 9});
  CHECK(of_matrix("y = NonZero(m)") == Integers{0, 0, 1, 1, 0, 2, 0, 1});
  CHECK(of_matrix("y = Tile(m, twice)") == Integers{1, 0, 3, 1, 0, 3, 4, 5, 0, 4, 5, 0});
  CHECK(of_matrix("y = Concat<axis = 1>(m, m)") == Integers{1, 0, 3, 1, 0, 3, 4, 5, 0, 4, 5, 0});
  CHECK(of_matrix("first, y = Split<axis = 1>(m, twice)") == Integers{0, 3, 5, 0});
}

TEST_CASE("arithmetic that overflows or divides by zero gives no value") {
  for (const char* operation : {"Mul(big, big)", "Div(big, zero)", "Mod(big, zero)", "Pow(big, big)"}) {
    const std::string text =
        fmt::format("g () => (y) <int64 big = {{9000000000}}, int64 zero = {{0}}> {{ y = {} }}", operation);
    const graph::Model model(parse_onnx(text));
    CHECK(!graph::infer_shapes(model, {}).integers(*model.find("y")));
  }
}

}  // namespace pipefit::testing
