#include <doctest/doctest.h>
#include <fmt/format.h>

#include <string>
#include <utility>
#include <vector>

#include "graph/model/scopes.h"
#include "pipefit/graph/nodes.h"
#include "pipefit/stage/stage_model.h"
#include "support/onnx_graphs.h"

namespace pipefit::testing {
namespace {

Bytes peak_of(const Profile& profile) { return StageModel(profile).memory(all_operations(profile)).fullest_tile; }

std::string scope_with(std::string name, std::string_view key = {}, std::string_view value = {}) {
  onnx::NodeProto node = graph::make_node("Add", {}, {"out"}, {}, std::move(name));
  if (!key.empty()) graph::set_metadata(*node.mutable_metadata_props(), key, value);
  return node_scope(node);
}

}  // namespace

TEST_CASE("a small network has the sizes, roles, lifetimes and work worked out by hand") {
  const Profile profile = profile_text(R"(g (float[batch, 2] x) => (y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
    product = MatMul(x, w)
    active = Relu(product)
    y = Neg(active)
  })",
                                       {{"batch", 10}});
  CHECK(bytes_in_role(profile, Role::weights) == 24);
  CHECK(bytes_in_role(profile, Role::input) == 80);
  CHECK(bytes_in_role(profile, Role::activations) == 240);
  CHECK(bytes_in_role(profile, Role::output) == 120);
  CHECK(variable_named(profile, "product").live == std::vector<StepRange>{{0, 2}});
  CHECK(peak_of(profile) == 24 + 80 + 120 + 120);
  CHECK(profile.operations[OperationId(0)].work.flops == 2 * 10 * 2 * 3);
  CHECK(profile.operations[OperationId(0)].work.bytes_moved == 80 + 24 + 120);
  CHECK(profile.dimensions == Dimensions{{"batch", 10}});
  CHECK(profile.notes.empty());
}

TEST_CASE("every element type has its size, and types under a byte are packed") {
  using Type = onnx::TensorProto;
  const std::vector<std::pair<Bytes, std::vector<int>>> bytes_of_15{
      {4, {Type::INT2, Type::UINT2}},
      {8, {Type::INT4, Type::UINT4, Type::FLOAT4E2M1}},
      {15,
       {Type::BOOL, Type::INT8, Type::UINT8, Type::FLOAT8E4M3FN, Type::FLOAT8E4M3FNUZ, Type::FLOAT8E5M2,
        Type::FLOAT8E5M2FNUZ, Type::FLOAT8E8M0}},
      {30, {Type::INT16, Type::UINT16, Type::FLOAT16, Type::BFLOAT16}},
      {60, {Type::INT32, Type::UINT32, Type::FLOAT}},
      {120, {Type::INT64, Type::UINT64, Type::DOUBLE, Type::COMPLEX64}},
      {240, {Type::COMPLEX128}},
  };
  int covered = 0;
  for (const auto& [bytes, types] : bytes_of_15) {
    for (const int type : types) {
      onnx::ModelProto proto = parse_onnx("g () => (y) <float[3, 5] w = {0}> { y = Transpose(w) }");
      proto.mutable_graph()->mutable_initializer(0)->set_data_type(type);
      proto.mutable_graph()->mutable_initializer(0)->clear_float_data();
      const Profile profile = profile_model(graph::Model(proto), Dimensions());
      CHECK_MESSAGE(variable_named(profile, "w").bytes == bytes, graph::element_name(type));
      CHECK_MESSAGE(variable_named(profile, "y").bytes == bytes, graph::element_name(type));
      ++covered;
    }
  }
  CHECK(covered == Type::DataType_MAX - 1);  // All but strings.
}

TEST_CASE("stored strings count their characters, and computed ones are unresolved") {
  const Profile profile =
      profile_text(R"(g (int64[4] ids) => (y) <string[2] words = {"ab", "cde"}> { y = Gather(words, ids) })");
  CHECK(variable_named(profile, "words").bytes == 5);
  CHECK(profile.unresolved == std::vector<std::string>{"y"});
}

TEST_CASE("a sparse initialiser counts as dense") {
  onnx::ModelProto proto = parse_onnx("g () => (y) { y = Relu(w) }");
  auto& sparse = *proto.mutable_graph()->add_sparse_initializer();
  *sparse.mutable_values() = graph::make_scalar("w", onnx::TensorProto::FLOAT, 1);
  sparse.add_dims(100);
  CHECK(bytes_in_role(profile_model(graph::Model(proto), Dimensions()), Role::weights) == 400);
}

TEST_CASE("a tied weight counts once in a model, and once in each stage that reads it") {
  const Profile profile = profile_text(R"(g (float[1, 2] x) => (y) <float[2, 2] w = {1, 2, 3, 4}> {
    h = MatMul(x, w)
    y = MatMul(h, w)
  })");
  const StageModel stages(profile);
  CHECK(stages.memory(all_operations(profile)).roles[Role::weights] == 16);
  for (const OperationId id : profile.operations.ids())
    CHECK(stages.memory(std::vector{id}).roles[Role::weights] == 16);
}

TEST_CASE("an initialiser that is also listed as an input is a weight") {
  const Profile profile = profile_text("g (float[2] x, float[2] w = {1, 2}) => (y) { y = Add(x, w) }");
  CHECK(bytes_in_role(profile, Role::weights) == 8);
  CHECK(bytes_in_role(profile, Role::input) == 8);
}

TEST_CASE("a view adds no bytes and keeps its storage alive") {
  const Profile profile = profile_text(R"(g (float[10, 10] x) => (y) {
    stored = Relu(x)
    flat = Flatten<axis = 0>(stored)
    same = Identity(flat)
    y = Neg(same)
  })");
  CHECK(variable_named(profile, "stored").live == std::vector<StepRange>{{0, 4}});
  CHECK(variable_named(profile, "same").live.empty());
  CHECK(peak_of(profile) == 3 * 400);
}

TEST_CASE("a Constant is held throughout, and a large floating one is a weight") {
  onnx::ModelProto proto = parse_onnx(R"(g (float[300] x) => (y) {
    table = Constant<value = float[1] {0}>()
    two = Constant<value_float = 2.0>()
    sum = Add(x, table)
    y = Mul(sum, two)
  })");
  *proto.mutable_graph()->mutable_node(0)->mutable_attribute(0)->mutable_t() =
      graph::make_tensor("", onnx::TensorProto::FLOAT, std::vector<std::int64_t>{300}, std::vector<double>(300));
  const Profile profile = profile_model(graph::Model(proto), Dimensions());
  CHECK(bytes_in_role(profile, Role::weights) == 1200);
  CHECK(variable_named(profile, "two").always_live);
  CHECK(peak_of(profile) == (4 * 1200) + 4);
}

TEST_CASE("an unresolved tensor is named with its cause and is never 0 bytes") {
  const Profile unknown = profile_text("g (float[8] x) => (y) { h = local.Mystery(x) y = Relu(h) }");
  CHECK(unknown.unresolved == std::vector<std::string>{"h", "y"});
  CHECK(variable_named(unknown, "h").bytes > 0);
  CHECK(has_note(unknown, "the Mystery node that makes h"));

  const std::string text = "g (float[8, 8] x) => (int64[2, found] y) { y = NonZero(x) }";
  CHECK(variable_named(profile_text(text), "y").bytes == 16);
  CHECK(has_note(profile_text(text), "--dim found=N"));
  const Profile set = profile_text(text, {{"found", 5}});
  CHECK(set.unresolved.empty());
  CHECK(variable_named(set, "y").bytes == 80);
}

TEST_CASE("a --dim that the model lacks is noted") {
  CHECK(has_note(profile_text("g (float[n] x) => (y) { y = Relu(x) }", {{"n", 1}, {"batch", 2}}),
                 "--dim batch has no effect"));
}

TEST_CASE("a decoder's past keys and values are cache, by name or by their place in an attention operator") {
  const Profile named =
      profile_text(R"(g (float[1, 2, 1, 4] key, float[1, 2, past, 4] "past_key_values.0.key", int64[1] cache_position)
      => ("present.0.key") { "present.0.key" = Concat<axis = 2>("past_key_values.0.key", key) })",
                   {{"past", 10}});
  CHECK(bytes_in_role(named, Role::cache) == 4 * 2 * 10 * 4);
  CHECK(bytes_in_role(named, Role::output) == 4 * 2 * 11 * 4);
  CHECK(has_note(named, "one buffer"));

  const Profile fused = profile_text(R"(g (float[1, 1, 8] q, float[1, 2, 10, 4] a, float[1, 2, 10, 4] b) => (y) {
    y, c, d = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, , , , a, b)
  })");
  CHECK(bytes_in_role(fused, Role::cache) == 2 * 4 * 2 * 10 * 4);

  const Profile forecaster =
      profile_text("g (float[1, 24, 3] past_values) => (representation) { representation = Relu(past_values) }");
  CHECK(bytes_in_role(forecaster, Role::cache) == 0);
}

TEST_CASE("convolutions and Einsum count their multiply-adds") {
  const auto flops = [](std::string_view text) { return profile_text(text).operations[OperationId(0)].work.flops; };
  CHECK(flops("g (float[1, 4, 8, 8] x, float[6, 2, 3, 3] w) => (y) { y = Conv<group = 2>(x, w) }") ==
        2 * (6 * 6 * 6) * (2 * 3 * 3));
  CHECK(
      flops(R"(g (float[7, 2, 3] a, float[7, 3, 5] b) => (y) { y = Einsum<equation = "...ij,...jk->...ik">(a, b) })") ==
      2 * 7 * 2 * 3 * 5);
  CHECK(flops("g (float[3, 2] a, float[3, 5] b) => (y) { y = Gemm<transA = 1>(a, b) }") == 2 * 2 * 3 * 5);
}

TEST_CASE("scopes come from each exporter's own place") {
  CHECK(scope_with("/model/encoder/layer.0/attention/Add") == "model/encoder/layer/0/attention");
  CHECK(scope_with("/layer1/layer1.0/conv/Add") == "layer1/0/conv");
  CHECK(scope_with("node_add_3", "pkg.torch.onnx.name_scopes", "['', 'model', 'model.h.5', 'add_3']") == "model/h/5");
  CHECK(scope_with("node_add_3", "namespace", ": Root/model: GPT2Model/model.h.5: GPT2Block/add_3: aten.add.Tensor") ==
        "model/h/5");
  CHECK(scope_with("p2o.Add.3").empty());
  CHECK(scope_with("Add_12").empty());
  CHECK(weight_scope("model.layers.3.mlp.weight") == "model/layers/3/mlp");
}

}  // namespace pipefit::testing
