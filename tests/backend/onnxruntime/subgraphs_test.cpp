#include <doctest/doctest.h>
#include <fmt/format.h>

#include <string>
#include <vector>

#include "support/files.h"
#include "support/onnx_graphs.h"

namespace pipefit::testing {

TEST_CASE("an If on a shape takes the branch that the shape decides") {
  const std::string text = R"(g (float[n] x) => (y) <int64 limit = {4}> {
    count = Size(x)
    long = Greater(count, limit)
    y = If(long) <then_branch = t () => (a) { a = Relu(x) }, else_branch = e () => (b) { b = Concat<axis = 0>(x, x, x) }>
  })";
  CHECK(type_of_y(text, {{"n", 5}}) == "float32[5]");
  CHECK(type_of_y(text, {{"n", 4}}) == "float32[12]");
}

TEST_CASE("an If on data is planned for the larger branch, with the weights of both") {
  const Profile profile = profile_text(R"(g (float[2] x, bool flag) => (y) {
    y = If(flag) <
      then_branch = t () => (a) <float[2] u = {1, 2}> { a = Add(x, u) },
      else_branch = e () => (b) <float[3] v = {1, 2, 3}> { joined = Concat<axis = 0>(x, v) b = Relu(joined) }>
  })");
  CHECK(variable_named(profile, "y").bytes == 20);
  CHECK(bytes_in_role(profile, Role::weights) == 8 + 12);
  CHECK(bytes_in_role(profile, Role::scratch) == 20);  // `joined`; `b` is `y` itself.
  CHECK(profile.unresolved.empty());
}

TEST_CASE("a tensor that only a subgraph reads lives until its node, however the file orders them") {
  const Profile profile = profile_text(R"(g (float[2] x, bool flag) => (y) {
    y = If(flag) <then_branch = t () => (a) { a = Neg(early) }, else_branch = e () => (b) { b = Neg(x) }>
    early = Relu(x)
  })");
  CHECK(profile.operations[OperationId(0)].type == "Relu");
  CHECK(variable_named(profile, "early").live == std::vector<StepRange>{{0, 2}});
}

TEST_CASE("a Loop stacks one slice for each iteration, and its work adds up") {
  const Profile profile = profile_text(R"(g (float[2, 3] x, float[3, 3] w) => (y) <int64 trips = {1000000}> {
    last, y = Loop(trips, , x) <body = b (i, more, state) => (again, next, slice) {
      again = Identity(more)
      next = MatMul(state, w)
      slice = Identity(next)
    }>
  })");
  CHECK(variable_named(profile, "y").shape == "float32[1000000, 2, 3]");
  CHECK(profile.operations[OperationId(0)].work.flops == 1e6 * 2 * 2 * 3 * 3);
}

TEST_CASE("a Loop whose tensor grows is followed iteration by iteration") {
  const std::string text = R"(g (float[2] x, float[n] steps) => (y) {
    trips = Size(steps)
    y = Loop(trips, , x) <body = b (i, more, state) => (again, next) {
      again = Identity(more)
      next = Concat<axis = 0>(state, x)
    }>
  })";
  CHECK(type_of_y(text, {{"n", 7}}) == "float32[16]");
  CHECK(type_of_y(text, {{"n", 1'000'000'000}}) == "float32[?]");
}

TEST_CASE("a Loop that data can end has an unresolved stack") {
  const Profile profile = profile_text(R"(g (float[2] x, bool flag) => (y) <int64 trips = {10}> {
    y = Loop(trips, flag) <body = b (i, more) => (again, slice) { again = Identity(more) slice = Relu(x) }>
  })");
  CHECK(profile.unresolved == std::vector<std::string>{"y"});
}

TEST_CASE("a Scan slices and stacks along its axes") {
  CHECK(type_of_y(R"(g (float[2] start, float[2, 7] x) => (y) {
    last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (sum, column) => (next, both) {
      next = Add(sum, column)
      both = Concat<axis = 0>(next, column)
    }>(start, x)
  })") == "float32[7, 4]");
}

TEST_CASE("a sequence keeps the shape of each item") {
  CHECK(type_of_y(R"(g (float[7, 2] x) => (y) <int64 three = {3}, int64 end = {-1}> {
    parts = SplitToSequence(x, three)
    tail = SequenceAt(parts, end)
    more = SequenceInsert(parts, tail)
    y = ConcatFromSequence<axis = 0>(more)
  })") == "float32[8, 2]");
}

TEST_CASE("local functions are inlined with their attributes, under the scope of their call") {
  const Profile profile = profile_text(R"(g (float[2, 3] x) => (y) {
    ["layers.0"] h = local.Block<along = 0>(x)
    ["layers.1"] y = local.Block<along = 1>(h)
  }
  <domain: "local", opset_import: ["": 21, "local": 1]>
  Block <along> (in) => (out) { twice = Concat<axis: int = @along>(in, in) out = local.Activation(twice) }
  <domain: "local", opset_import: ["": 21]>
  Activation (in) => (out) { out = Relu(in) })");
  REQUIRE(profile.operations.size() == 4);
  CHECK(variable_named(profile, "h").shape == "float32[4, 3]");
  CHECK(variable_named(profile, "y").shape == "float32[4, 6]");
  CHECK(profile.operations[OperationId(2)].scope == "layers/1");
}

TEST_CASE("a function that calls itself, or that expands without bound, is refused") {
  const auto function = [](int index, int callee) {
    return fmt::format(
        R"(<domain: "local", opset_import: ["local": 1]> F{0} (a) => (c) {{ b = local.F{1}(a) c = local.F{1}(b) }})",
        index, callee);
  };
  std::string text = "g (float[2] x) => (y) { y = local.F0(x) }";
  CHECK(fails_with("calls itself", [&] { profile_text(text + function(0, 0)); }));
  for (int index = 0; index < 60; ++index) text += function(index, index + 1);
  CHECK(fails_with("expand to more than", [&] { profile_text(text); }));
}

}  // namespace pipefit::testing
