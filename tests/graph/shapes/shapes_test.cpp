#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "graph/shapes/expression.h"
#include "graph/shapes/schemas.h"
#include "support/files.h"
#include "support/onnx_graphs.h"

namespace pipefit::testing {

TEST_CASE("a shape computed from Shape, Gather and Concat is resolved") {
  CHECK(
      type_of_y(
          R"(g (float[batch, sequence, 12] x) => (y) <int64 one = {1}, int64[1] first = {0}, int64[2] heads = {3, -1}> {
    shape = Shape(x)
    batch = Shape<end = 1>(x)
    length = Gather(shape, one)
    row = Unsqueeze(length, first)
    target = Concat<axis = 0>(batch, row, heads)
    y = Reshape(x, target)
  })",
          {{"batch", 2}, {"sequence", 5}}) == "float32[2, 5, 3, 4]");
}

TEST_CASE("the Where chain that TorchScript writes for expand is resolved") {
  CHECK(type_of_y(R"(g (float[batch, 1] x, float[1, 7] row) => (y) <int64[1] keep = {-1}, int64 minus = {-1}> {
    batch = Shape<end = 1>(x)
    asked = Concat<axis = 0>(batch, keep)
    rank = Shape(asked)
    ones = ConstantOfShape<value = int64[1] {1}>(rank)
    marks = Mul(ones, minus)
    kept = Equal(asked, marks)
    target = Where(kept, ones, asked)
    y = Expand(row, target)
  })",
                  {{"batch", 3}}) == "float32[3, 7]");
}

TEST_CASE("a size that passes through a tensor as long as the sequence is resolved at any length") {
  for (const std::int64_t length : {1, 256, 257, 131072}) {
    CHECK(type_of_y(
              R"(g (float[sequence] x) => (y) <int64 zero = {0}, int64 one = {1}, int64 past = {10}, int64 end = {-1}> {
      count = Size(x)
      offsets = Range(zero, count, one)
      positions = Add(offsets, past)
      last = Gather(positions, end)
      total = Add(last, one)
      y = Range(zero, total, one)
    })",
              {{"sequence", length}}) == fmt::format("int64[{}]", length + 10));
  }
}

TEST_CASE("a range written as the NonZero of ones is resolved") {
  CHECK(type_of_y(R"(g (float[sequence] x) => (y) {
    shape = Shape(x)
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    y = NonZero(ones)
  })",
                  {{"sequence", 1024}}, 10) == "int64[1, 1024]");
}

TEST_CASE("a tensor too large to fold leaves what depends on it unresolved") {
  CHECK(type_of_y(R"(g (float[n] x) => (y) {
    shape = Shape(x)
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    y = NonZero(ones)
  })",
                  {{"n", std::int64_t{1} << 40}}) == "int64[1, ?]");
}

TEST_CASE("a size computed in floating point is resolved") {
  CHECK(type_of_y(R"(g (float[1, 1, h, w] x) => (y) <float[4] scales = {1, 1, 1.5, 0.5}> {
    shape = Shape(x)
    reals = Cast<to = 1>(shape)
    scaled = Mul(reals, scales)
    whole = Floor(scaled)
    sizes = Cast<to = 7>(whole)
    y = Resize(x, , , sizes)
  })",
                  {{"h", 7}, {"w", 9}}) == "float32[1, 1, 10, 4]");
}

TEST_CASE("symbolic dimensions are evaluated as Python evaluates them") {
  const Dimensions values{{"s0", 7}, {"past", 3}, {"batch-size", 5}};
  const std::vector<std::pair<std::string, std::int64_t>> cases{
      {"s0 + past", 10},   {"2*s0 - 1", 13},         {"s0**2", 49},        {"(s0 - 1)//2 + 1", 4},
      {"floor(s0/2)", 3},  {"ceiling(s0/2)", 4},     {"Min(512, s0)", 7},  {"Max(1, past - s0)", 1},
      {"Mod(-s0, 4)", 1},  {"-s0 % 4", 1},           {"s0 - past - 1", 3}, {"FloorDiv(s0*past, 2)", 10},
      {"2**past**2", 512}, {"floor(s0/2 + 1/2)", 4}, {"batch-size", 5},
  };
  for (const auto& [text, expected] : cases)
    CHECK_MESSAGE(graph::evaluate_dimension(text, values).value == expected, text);
  CHECK(graph::evaluate_dimension("s0 + other", values).names == std::vector<std::string>{"s0", "other"});
  CHECK(graph::evaluate_dimension("number of tokens", values).names == std::vector<std::string>{"number of tokens"});
  CHECK(!graph::evaluate_dimension(std::string(100'000, '('), values).value);
  CHECK(fails_with("not a possible size", [&] { graph::evaluate_dimension("past - s0", values); }));
  CHECK(fails_with("not a possible size", [&] { graph::evaluate_dimension("s0//(past - 3)", values); }));
}

TEST_CASE("missing dimensions are listed once each, with options to copy") {
  const std::string text =
      R"(g (float[batch, sequence] x, float[batch, "past + sequence", ?] mask) => (y) { y = Relu(mask) })";
  const std::string message = error_of([&] { type_of_y(text, {{"batch", 1}}); });
  CHECK(message.find("no value: sequence, past, mask:2") != std::string::npos);
  CHECK(message.find("--dim sequence=512 --dim past=") != std::string::npos);
  CHECK(type_of_y(text, {{"batch", 1}, {"sequence", 4}, {"past", 0}, {"mask:2", 6}}) == "float32[1, 4, 6]");
}

TEST_CASE("a declared shape fills only what inference leaves open") {
  CHECK(type_of_y("g (float[n] x) => (float[99] y) { y = Relu(x) }", {{"n", 3}}) == "float32[3]");
  CHECK(type_of_y(R"(g (float[n] x) => (float["2*n", 5] y) { y = local.Mystery(x) })", {{"n", 3}}) == "float32[6, 5]");
  CHECK(type_of_y(
            "g (float[n] x) => (float[m] y) <float[m] twice> { twice = Concat<axis = 0>(x, x) y = local.Mystery(x) }",
            {{"n", 3}}) == "float32[6]");
}

TEST_CASE("dimensions at which a node cannot run are an error that names it") {
  const std::string add = R"(g (float[n] x, float[512] table) => (y) { ["positions"] y = Add(x, table) })";
  CHECK(
      fails_with("Add node positions cannot run on float32[600], float32[512]", [&] { type_of_y(add, {{"n", 600}}); }));
  const std::string reshape = "g (float[n] x) => (y) <int64[2] target = {2, 3}> { y = Reshape(x, target) }";
  CHECK(fails_with("the target shape is float32[2, 3]", [&] { type_of_y(reshape, {{"n", 7}}); }));
}

TEST_CASE("contrib operators have the shapes that their definitions give") {
  CHECK(type_of_y(R"(g (float16[2, 3, 64] x, uint8[48, 2, 16] w, float16[96] scales) => (y) {
    y = com.microsoft.MatMulNBits<K = 64, N = 48, block_size = 32>(x, w, scales)
  })") == "float16[2, 3, 48]");
  CHECK(
      type_of_y(
          R"(g (float[2, 3, 64] qkv, float[2, 2, 9, 8] k, float[2, 2, 9, 8] v, int32[2] lengths) => (y) <int32 total = {12}> {
    out, y, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(qkv, , , k, v, lengths, total)
  })") == "float32[2, 2, 12, 8]");
  CHECK(type_of_y(R"(g (float[2, 3, 64] qkv, float[2, 2, 9, 8] k, float[2, 2, 9, 8] v) => (y) {
    y, keys, values = com.microsoft.SparseAttention<num_heads = 4, kv_num_heads = 2>(qkv, , , k, v)
  })") == "float32[2, 3, 32]");
  CHECK(type_of_y(R"(g (float[2, 3, 8] x, float[8, 24] w, float[24] b, float[2, 2, 4, 5, 2] past) => (y) {
    out, y = com.microsoft.Attention<num_heads = 4>(x, w, b, , past)
  })") == "float32[2, 2, 4, 8, 2]");
  CHECK(type_of_y(R"(g (float16[2, 3, 8] x, float16[8] w) => (y) {
    out, mean, y, sum = com.microsoft.SkipSimplifiedLayerNormalization(x, x, w)
  })") == "float32[2, 3, 1]");
  CHECK(type_of_y(R"(g (int32[2, 3] ids, float[50, 8] words, float[9, 8] places, float[8] w) => (y) {
    y, mask = com.microsoft.EmbedLayerNormalization(ids, , words, places, , w, w)
  })") == "float32[2, 3, 8]");
}

TEST_CASE("the definitions that bypass ONNX's registry are the registry's") {
  graph::Schemas schemas;
  for (const onnx::OpSchema& known : onnx::OpSchemaRegistry::get_all_schemas()) {
    for (int opset = 7; opset <= 24; ++opset) {
      const onnx::OpSchema* expected = onnx::OpSchemaRegistry::Schema(known.Name(), opset, "");
      const onnx::OpSchema* found = schemas.find("", known.Name(), opset);
      const auto version = [](const onnx::OpSchema* schema) { return schema != nullptr ? schema->SinceVersion() : 0; };
      CHECK_MESSAGE(version(found) == version(expected), known.Name());
    }
  }
}

}  // namespace pipefit::testing
