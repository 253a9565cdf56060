#include "pipefit/graph/split.h"

#include <doctest/doctest.h>
#include <onnx/checker.h>
#include <onnx/defs/printer.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "pipefit/core/file.h"
#include "pipefit/graph/extract.h"
#include "pipefit/graph/tensor_data.h"
#include "support/files.h"
#include "support/onnx_text.h"

namespace pipefit::testing {
namespace {

using Names = std::vector<std::string>;

template <typename Values>
Names names_of(const Values& values) {
  Names names;
  for (const auto& value : values) names.push_back(value.name());
  return names;
}

/// Three stages of two nodes, with a tied weight, a skip over the middle stage and a mask that all read.
onnx::ModelProto tied_model() {
  onnx::ModelProto model = model_from_text(R"(
      g (float[N, 32] x, float[N, 1] mask) => (float[N, 32] y) {
        a = MatMul(x, tied)
        b = Mul(a, mask)
        c = MatMul(b, own)
        d = Mul(c, mask)
        e = MatMul(d, tied)
        y = Sum(e, a, mask)
      })");
  const std::vector<std::int64_t> dims = {32, 32};
  for (const auto& [name, value] : {std::pair{"tied", 1.0}, std::pair{"own", 2.0}}) {
    *model.mutable_graph()->add_initializer() =
        graph::make_tensor(name, onnx::TensorProto::FLOAT, dims, std::vector<double>(1024, value));
  }
  return model;
}

const std::vector<std::vector<int>> kThreeStages = {{0, 1}, {2, 3}, {4, 5}};

TEST_CASE("each stage gets only its own weights, and a skip goes straight to its reader") {
  const graph::ModelSplit split = graph::split_model(graph::Model(tied_model()), kThreeStages, {{"N", 4}});
  CHECK(names_of(split.stages[0].graph().initializer()) == Names{"tied"});
  CHECK(names_of(split.stages[1].graph().initializer()) == Names{"own"});
  CHECK(names_of(split.stages[2].graph().initializer()) == Names{"tied"});
  CHECK(names_of(split.stages[0].graph().output()) == Names{"a", "b"});
  CHECK(names_of(split.stages[1].graph().input()) == Names{"b", "mask"});
  CHECK(names_of(split.stages[2].graph().input()) == Names{"d", "a", "mask"});
}

TEST_CASE("an axis at a cut is fixed, named after the dimension that it follows, or open") {
  const graph::Model model(model_from_text(R"(
      g (float[B, S, 4] x) => (float[?, ?, 4] y) {
        turned = Transpose<perm = [1, 0, 2]>(x)
        twice = Concat<axis = 1>(turned, turned)
        y = Relu(twice)
      })"));
  // Equal values must not confuse the dimensions with each other or with the fixed axis.
  const graph::ModelSplit split = graph::split_model(model, {{0, 1}, {2}}, {{"B", 4}, {"S", 4}});
  CHECK(onnx::ProtoToString(split.stages[1].graph().input(0).type()) == "float[S,?,4]");
}

TEST_CASE("constants are copied to their readers, and what a subgraph reads crosses the cut") {
  const graph::Model model(model_from_text(R"(
      g (float[2] x, bool flag) => (float[2] y) {
        two = Constant<value_float = 2.0>()
        a = Neg(x)
        y = If(flag) <then_branch = t () => (float[2] p) { p = Mul(a, two) },
                      else_branch = e () => (float[2] q) { q = Neg(x) }>
      })"));
  const graph::ModelSplit split = graph::split_model(model, {{0, 1}, {2}}, {});
  CHECK(split.stages[0].graph().node_size() == 1);
  CHECK(split.stages[1].graph().node(0).op_type() == "Constant");
  CHECK(names_of(split.stages[1].graph().input()) == Names{"flag", "a", "x"});
}

TEST_CASE("a weight that is fed becomes an input of its own shape") {
  const onnx::ModelProto part = graph::extract_model(
      tied_model(), {.nodes = {0}, .outputs = {"a"}, .is_fed = [](const std::string& name) { return name == "tied"; }});
  CHECK(part.graph().initializer().empty());
  CHECK(onnx::ProtoToString(part.graph().input(1).type()) == "float[32,32]");
}

TEST_CASE("stages that miss a node, repeat one or run backwards are refused") {
  const graph::Model model(tied_model());
  const auto refused = [&](std::string_view reason, const std::vector<std::vector<int>>& stages) {
    return fails_with(reason, [&] { graph::split_model(model, stages, {{"N", 1}}); });
  };
  CHECK(refused("each node", {{0, 1}, {2, 3, 4}}));
  CHECK(refused("each node", {{0, 1, 2}, {2, 3, 4, 5}}));
  CHECK(refused("later stage", {{2, 3, 4, 5}, {0, 1}}));
}

TEST_CASE("written stages pass the checker and hold their weights, embedded or beside them") {
  const TemporaryFolder folder;
  const graph::Model model = graph::load_model(folder.write("model.onnx", tied_model().SerializeAsString()));
  const graph::ModelSplit split = graph::split_model(model, kThreeStages, {{"N", 4}});
  const std::filesystem::path out = folder.path() / "out";
  for (const std::int64_t largest_embedded : {0, 4096}) {
    const std::vector<graph::WrittenStage> written = graph::write_split(model, split, out, largest_embedded);
    CHECK(std::filesystem::exists(out / "stage_1.onnx.data") == (largest_embedded == 0));
    for (const graph::WrittenStage& stage : written)
      CHECK_NOTHROW(onnx::checker::check_model((out / stage.file).string()));
    const graph::Model middle = graph::load_model(out / "stage_1.onnx");
    CHECK(graph::read_reals(middle.graph().initializer(0), out) == std::vector<double>(1024, 2.0));
  }
  const auto manifest = nlohmann::json::parse(MappedFile(out / "manifest.json").bytes());
  CHECK(manifest["shared_weights"] == R"([{"name": "tied", "stages": [0, 2]}])"_json);
  CHECK(manifest["tensors"][2] == R"({"name": "a", "from": 0, "to": [2], "output": false, "type": "float32",
                                      "shape": [4, 32], "bytes": 512})"_json);

  graph::write_split(model, graph::split_model(model, {{0, 1, 2, 3, 4, 5}}, {{"N", 4}}), out);
  CHECK_FALSE(std::filesystem::exists(out / "stage_2.onnx"));
}

TEST_CASE("a split never replaces the model that it reads") {
  const TemporaryFolder folder;
  const graph::Model model = graph::load_model(folder.write("stage_0.onnx", tied_model().SerializeAsString()));
  const graph::ModelSplit split = graph::split_model(model, kThreeStages, {{"N", 4}});
  CHECK(fails_with("belongs to the model", [&] { graph::write_split(model, split, folder.path()); }));
}

}  // namespace
}  // namespace pipefit::testing
