#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstdint>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "pipefit/core/error.h"
#include "pipefit/read/read.h"
#include "support/files.h"
#include "support/onnx_graphs.h"

namespace pipefit::testing {
namespace {

constexpr std::string_view kScaled = "g (float[n, 1000] x) => (y) { y = Mul(x, w) }";

std::vector<double> counting(std::size_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

onnx::ModelProto with_weight() {
  onnx::ModelProto proto = parse_onnx(kScaled);
  *proto.mutable_graph()->add_initializer() =
      graph::make_tensor("w", onnx::TensorProto::FLOAT, std::vector<std::int64_t>{1000}, counting(1000));
  return proto;
}

Profile read_bytes(std::string_view bytes, const Dimensions& dimensions = {{"n", 2}}) {
  const TemporaryFolder folder;
  return read_profile(folder.write("model.onnx", bytes), {.dimensions = dimensions});
}

std::string error_reading(const onnx::ModelProto& proto, const Dimensions& dimensions = {}) {
  return error_of([&] { read_bytes(proto.SerializeAsString(), dimensions); });
}

bool names_file_and(const std::string& message, std::string_view cause) {
  const bool found = message.find("model.onnx") != std::string::npos && message.find(cause) != std::string::npos;
  if (!found) MESSAGE(message);
  return found;
}

}  // namespace

TEST_CASE("an embedded weight stays in the file, and can be read from there") {
  const TemporaryFolder folder;
  const graph::Model model = graph::load_model(folder.write("model.onnx", with_weight().SerializeAsString()));
  CHECK(model.proto().ByteSizeLong() < 400);
  CHECK(graph::read_reals(model.graph().initializer(0), folder.path()) == counting(1000));
}

TEST_CASE("a model whose weight file is absent has the same profile") {
  onnx::ModelProto proto = with_weight();
  const Profile embedded = read_bytes(proto.SerializeAsString());
  graph::set_external_data(*proto.mutable_graph()->mutable_initializer(0), "absent.bin", 0, 4000);
  CHECK(read_bytes(proto.SerializeAsString()) == embedded);
  CHECK(bytes_in_role(embedded, Role::weights) == 4000);
}

TEST_CASE("a shape in an external file is fetched if the file is there, and unresolved if not") {
  onnx::ModelProto proto = parse_onnx("g (float[6] x) => (y) <int64[2] target = {2, 3}> { y = Reshape(x, target) }");
  const std::string data = graph::read_data(proto.graph().initializer(0), {});
  graph::set_external_data(*proto.mutable_graph()->mutable_initializer(0), "data.bin", 0, data.size());
  const TemporaryFolder folder;
  const auto path = folder.write("model.onnx", proto.SerializeAsString());
  CHECK(read_profile(path).unresolved == std::vector<std::string>{"y"});
  folder.write("data.bin", data);
  CHECK(variable_named(read_profile(path), "y").shape == "float32[2, 3]");
}

TEST_CASE("external data outside the model's folder is refused") {
  onnx::TensorProto tensor = graph::make_scalar("w", onnx::TensorProto::FLOAT, 1);
  for (const char* location : {"../data.bin", "a/../../data.bin", "/data.bin", ""}) {
    graph::set_external_data(tensor, location, 0, 4);
    CHECK(fails_with("not in the model's folder", [&] { graph::external_data(tensor, "models"); }));
  }
}

TEST_CASE("nodes in any order give the same tensors") {
  const onnx::ModelProto sorted = parse_onnx(R"(g (float[2, 3] x) => (y) {
    a = Relu(x) b = Transpose(a) c = MatMul(a, b) d = MatMul(c, x) e = Concat<axis = 0>(d, a) y = Neg(e)
  })");
  std::mt19937 random(1);
  for (int trial = 0; trial < 20; ++trial) {
    onnx::ModelProto shuffled = sorted;
    auto& nodes = *shuffled.mutable_graph()->mutable_node();
    std::shuffle(nodes.pointer_begin(), nodes.pointer_end(), random);
    CHECK(profile_model(graph::Model(shuffled), Dimensions()) == profile_model(graph::Model(sorted), Dimensions()));
  }
}

TEST_CASE("a file that is no model is named with the cause") {
  CHECK(names_file_and(error_of([] { read_bytes(""); }), "empty"));
  CHECK(names_file_and(error_of([] { read_bytes("version https://git-lfs.github.com/spec/v1\noid sha256:00\n"); }),
                       "Git LFS"));
  CHECK(names_file_and(error_of([] { read_bytes("some notes\n"); }), "not in a format"));
  const TemporaryFolder folder;
  CHECK(fails_with("directory", [&] { read_profile(folder.path()); }));
  CHECK(fails_with("directory", [&] { graph::load_model(folder.path()); }));
}

TEST_CASE("a file cut at any length is refused") {
  onnx::ModelProto proto = with_weight();
  proto.mutable_opset_import()->DeleteSubrange(1, 2);
  const std::string whole = proto.SerializeAsString();
  for (std::size_t length = 1; length < whole.size(); length += length < 150 || length + 50 > whole.size() ? 1 : 37) {
    CHECK(names_file_and(error_of([&] { read_bytes(whole.substr(0, length)); }), ""));
  }
}

TEST_CASE("an invalid graph is named with the cause") {
  const auto error = [](std::string_view text) { return error_reading(parse_onnx(text)); };
  CHECK(names_file_and(error("g (float[2] x) => (y) { a = Add(x, y) y = Relu(a) }"), "cycle"));
  CHECK(names_file_and(error("g (float[2] x) => (y) { y = Add(x, y) }"), "cycle"));
  CHECK(names_file_and(error("g (float[2] x) => (y) { y = Relu(z) }"), "z, which nothing defines"));
  CHECK(names_file_and(error("g (float[2] x) => (y) { y = Relu(x) y = Neg(x) }"), "defined twice"));
  CHECK(names_file_and(error("g (float[2] x) => (y) { y = MatMul(x) }"), "is missing"));
  CHECK(names_file_and(error("g (float[2] x) => (x) { }"), "no operations"));
}

TEST_CASE("a node that ONNX's own rule cannot survive is refused") {
  const auto refused = [](std::string_view node, std::string_view cause) {
    const std::string text = fmt::format(
        "g (float[2, 4, 8] x, float[1, 4, 2, 2] image, int64[2, 1] ids, int64[3000000000] long) => (y) {{ y = {} }}",
        node);
    return names_file_and(error_reading(parse_onnx(text, 23)), cause);
  };
  CHECK(refused("GatherND<batch_dims = -2>(x, ids)", "batch_dims cannot be -2"));
  CHECK(refused("LayerNormalization<axis = 2147483648>(x, x)", "axis cannot be"));
  CHECK(refused("Attention<q_num_heads = 2, kv_num_heads = 0>(x, x, x)", "kv_num_heads cannot be 0"));
  CHECK(refused("DepthToSpace<blocksize = 4294967296>(image)", "blocksize cannot be"));
  CHECK(refused("Resize(x, , , long)", "3000000000 axes"));
  CHECK(refused("Expand(x, long)", "3000000000 axes"));
  CHECK(refused("ConstantOfShape(long)", "3000000000 axes"));
}

TEST_CASE("negative and overflowing dimensions are refused") {
  const auto error = [](std::string_view text, const Dimensions& dimensions = {}) {
    return error_reading(parse_onnx(text), dimensions);
  };
  CHECK(names_file_and(error("g (float[-3] x) => (y) { y = Relu(x) }"), "negative"));
  CHECK(names_file_and(error("g () => (y) <float[-3] w = {1}> { y = Relu(w) }"), "negative"));
  CHECK(names_file_and(error("g () => (y) <int64[1] size = {-3}> { y = ConstantOfShape(size) }"), "negative"));
  CHECK(error("g (float[n] x) => (y) { y = Relu(x) }", {{"n", -1}}).find("negative") != std::string::npos);
  const std::int64_t huge = std::int64_t{1} << 32;
  CHECK(names_file_and(error("g (float[n, n] x) => (y) { y = Relu(x) }", {{"n", huge}}), "overflow"));
  CHECK(names_file_and(error("g (float[n, 1] x, float[n] z) => (y) { y = Add(x, z) }", {{"n", huge}}), "overflow"));
  CHECK(names_file_and(error("g (float[n] x) => (y) { y = Relu(x) }", {{"n", huge << 22}}), "overflow"));
  // 2^32 x 2^32 wraps round to 0, which would be a valid size.
  CHECK(
      names_file_and(error("g (float[n] x) => (y) { size = Shape(x) y = Tile(x, size) }", {{"n", huge}}), "overflow"));
}

TEST_CASE("a damaged file gives a profile or an Error, and nothing else") {
  const std::string whole = parse_onnx(R"(g (float[n, 4, 6, 6] x, float[4, 2, 3, 3] w, bool flag) => (y)
      <int64[3] target = {0, 4, -1}, int64[1] one = {1}, int64[1] three = {3}, int64 trips = {3}> {
    c = Conv<group = 2, strides = [1, 1], pads = [1, 1, 1, 1]>(x, w)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    r = Reshape(p, target)
    s = Slice(r, one, three, one)
    t = Transpose<perm = [0, 2, 1]>(s)
    a, b = Split<axis = 2, num_outputs = 2>(t)
    i = If(flag) <then_branch = t () => (u) { u = Neg(a) }, else_branch = e () => (v) { v = local.F(b) }>
    y = Loop(trips, , i) <body = b (k, more, z) => (more, next) { next = Concat<axis = 1>(z, b) }>
  }
  <domain: "local", opset_import: ["": 21]> F (in) => (out) { out = Relu(in) })")
                                .SerializeAsString();
  REQUIRE(read_bytes(whole).unresolved.empty());
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    std::string damaged = whole;
    damaged[random() % damaged.size()] = static_cast<char>(random() % (trial % 2 == 0 ? 8 : 256));
    onnx::ModelProto proto;
    if (!proto.ParseFromString(damaged)) continue;
    refused += error_of([&] { profile_model(graph::Model(proto), {{"n", 2}}); }).empty() ? 0 : 1;
  }
  CHECK(refused > 100);
}

}  // namespace pipefit::testing
