// Checks every gradient rule and every lowering against central differences of the unchanged model in ONNX Runtime.

#include <doctest/doctest.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/train/models.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

/// `nodes` compute y from the float `inputs`. An input whose name starts with p is positive.
struct RuleCase {
  std::string inputs;
  std::string nodes;
  std::string constants;
  int opset = 18;
};

constexpr float kNudge = 0.002F;

/// Distinct values in (-1, 1), none near zero or near another, so that no nudge crosses a kink.
void fill_spaced(NamedTensors& inputs, std::mt19937& random) {
  std::vector<float*> slots;
  for (auto& [name, tensor] : inputs) {
    for (float& value : tensor.values<float>()) slots.push_back(&value);
  }
  for (std::size_t i = 1; i < slots.size(); ++i) std::swap(slots[i], slots[random() % (i + 1)]);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    *slots[i] = (i % 2 == 0 ? 1.0F : -1.0F) * (0.13F + 0.7F * static_cast<float>(i) / static_cast<float>(slots.size()));
  }
  for (auto& [name, tensor] : inputs) {
    for (float& value : tensor.values<float>()) value += name.starts_with('p') ? 2.0F : 0.0F;
  }
}

class RuleCheck {
 public:
  explicit RuleCheck(const RuleCase& rule)
      : proto_(
            parse_graph(fmt::format("rule ({}) => (float[] y) <{}> {{ {} }}", rule.inputs, rule.constants, rule.nodes),
                        rule.opset)),
        forward_(proto_, {}, Meter()) {
    for (const onnx::ValueInfoProto& input : proto_.graph().input()) {
      TensorLayout layout{onnx::TensorProto::FLOAT, {}};
      for (const auto& dim : input.type().tensor_type().shape().dim()) layout.shape.push_back(dim.dim_value());
      inputs_[input.name()] = Tensor(layout);
    }
    fill_spaced(inputs_, random_);
    probe_ = random_floats(output().layout().shape, random_);
    for (const auto& [name, tensor] : inputs_) differences_[name] = differences(tensor);
  }

  void compare(bool portable) const {
    onnx::ModelProto proto = proto_;
    *proto.mutable_graph()->add_input() =
        graph::make_value_info("probe", onnx::TensorProto::FLOAT, probe_.layout().shape);
    *proto.mutable_graph()->add_node() = graph::make_node("Mul", {"y", "probe"}, {"probed"});
    graph::TrainingSetup setup{
        .freeze = ".", .fetch = {graph::identity_loss(proto, "probed", graph::Reduction::sum)}, .portable = portable};
    for (const auto& entry : inputs_) setup.fetch.push_back("Gradient___" + entry.first);
    TrainingData data{inputs_};
    data.inputs["probe"] = probe_;
    const NamedTensors fetched = fetch(graph::Model(proto), data, setup);
    CHECK(values_of(fetched.at(setup.fetch.front())).front() == doctest::Approx(loss_).epsilon(1e-4));
    for (const auto& [name, expected] : differences_) {
      const Tensor& gradient = fetched.at("Gradient___" + name);
      REQUIRE(gradient.layout() == inputs_.at(name).layout());
      double worst = 0;
      for (std::size_t i = 0; i < expected.size(); ++i) {
        const double error = std::abs(gradient.values<float>()[i] - expected[i]) / (1 + std::abs(expected[i]));
        worst = error <= worst ? worst : error;
      }
      CHECK_MESSAGE(worst < 3e-3, "the gradient of ", name, portable ? " in the portable graph" : "");
    }
  }

 private:
  Tensor output() {
    std::vector<Tensor> inputs;
    for (const std::string& name : forward_.inputs()) inputs.push_back(inputs_.at(name));
    return forward_.run(inputs).front();
  }

  double loss() {
    const Tensor y = output();
    const auto values = y.values<float>();
    return std::inner_product(values.begin(), values.end(), probe_.values<float>().begin(), 0.0, std::plus(),
                              std::multiplies<double>());
  }

  std::vector<double> differences(const Tensor& input) {
    loss_ = loss();
    std::vector<double> slopes;
    for (float& value : input.values<float>()) {
      const float middle = value;
      value = middle + kNudge;
      const double above = loss();
      value = middle - kNudge;
      slopes.push_back((above - loss()) / (2 * kNudge));
      value = middle;
    }
    return slopes;
  }

  std::mt19937 random_{1};
  onnx::ModelProto proto_;
  Session forward_;
  NamedTensors inputs_;
  Tensor probe_;
  double loss_ = 0;
  std::map<std::string, std::vector<double>> differences_;
};

std::vector<RuleCase> elementwise_cases() {
  std::vector<RuleCase> cases;
  for (const char* type : {"Abs",
                           "Acos",
                           "Asin",
                           "Asinh",
                           "Atan",
                           "Atanh",
                           "Celu",
                           "Cos",
                           "Cosh",
                           "Elu<alpha=0.7>",
                           "Erf",
                           "Exp",
                           "HardSigmoid<alpha=1.0>",
                           "HardSwish",
                           "Identity",
                           "LeakyRelu<alpha=0.2>",
                           "Mish",
                           "Neg",
                           "Relu",
                           "Selu",
                           "Sigmoid",
                           "Sin",
                           "Sinh",
                           "Softplus",
                           "Softsign",
                           "Tan",
                           "Tanh",
                           "Softmax",
                           "Softmax<axis=0>",
                           "LogSoftmax",
                           "LogSoftmax<axis=0>",
                           "Dropout",
                           "com.microsoft.Gelu",
                           "com.microsoft.FastGelu",
                           "com.microsoft.QuickGelu"}) {
    cases.push_back({"float[2,3] x", fmt::format("y = {}(x)", type)});
  }
  for (const char* type : {"Acosh", "Log", "Reciprocal", "Sqrt"})
    cases.push_back({"float[2,3] p", fmt::format("y = {}(p)", type)});
  for (const char* shapes : {"float[2,3] a, float[2,3] b", "float[2,1,3] a, float[4,1] b", "float a, float[2,3] b",
                             "float[1,2,3] a, float[3] b"}) {
    for (const char* type : {"Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean"})
      cases.push_back({shapes, fmt::format("y = {}(a, b)", type)});
  }
  cases.insert(cases.end(),
               {
                   {"float[2,3] x", "y = Gelu(x)", "", 20},
                   {"float[2,3] x", R"(y = Gelu<approximate="tanh">(x))", "", 20},
                   {"float[2,3] x", "a = Mul(x, x) b = Add(a, x) y = Sub(b, x)"},
                   {"float[2,3] a, float[3] b, float[2,1] c", "y = Max(a, b, c)"},
                   {"float[2,3] p, float[3] x", "y = Pow(p, x)"},
                   {"float[2,3] x", "a = Pow(x, two) b = Pow(x, three) c = Pow(x, zero) y = Sum(a, b, c)",
                    "float two = {2}, int64 three = {3}, float zero = {0}"},
                   {"float[2,3] a, float[3] b", "c = Greater(a, zero) y = Where(c, a, b)", "float zero = {0}"},
                   {"float[3,4] x, float a, float b", "low = Min(a, b) high = Max(a, b) y = Clip(x, low, high)"},
                   {"float[3,4] x", "y = Clip(x, , high)", "float high = {0}"},
                   {"float[2,3,2] x, float[3,1] a", "y = PRelu(x, a)"},
                   {"float[2,3] x", "d = Cast<to=11>(x) e = Mul(d, d) y = CastLike(e, x)"},
                   {"float[2,3] x", "a = Floor(x) b = Sign(x) c = Mul(a, b) d = Add(c, b) y = Mul(d, x)"},
               });
  return cases;
}

std::vector<RuleCase> layout_cases() {
  return {
      {"float[2,3,2] x", "y = Reshape(x, s)", "int64[2] s = {0, -1}"},
      {"float[2,1,3] x", "a = Squeeze(x, one) b = Unsqueeze(a, one) y = Flatten<axis=2>(b)", "int64[1] one = {1}"},
      {"float[2,3,4] x", "y = Transpose<perm=[1,2,0]>(x)"},
      {"float[2,3,4] x", "y = Transpose(x)"},
      {"float[3,1] x", "y = Expand(x, s)", "int64[3] s = {2, 1, 4}"},
      {"float[2,3] x", "y = Tile(x, s)", "int64[2] s = {2, 3}"},
      {"float[2,3] a, float[2,1] b", "y = Concat<axis=-1>(a, b, a)"},
      {"float[2,6] x", "a, b, c = Split<axis=1>(x, s) y = Mul(a, c)", "int64[3] s = {1, 2, 3}"},
      {"float[2,5] x",
       "q = SplitToSequence<axis=1>(x, two) a = SequenceAt(q, last) b = SequenceAt(q, first) y = Mul(a, b)",
       "int64 two = {2}, int64 last = {-1}, int64 first = {0}"},
      {"float[2,3] x", "q = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(q)"},
      {"float[2] a, float[3] b",
       "q = SequenceConstruct(a, b) r = SequenceInsert(q, a) y = ConcatFromSequence<axis=0>(r)"},
      {"float[2,3] x",
       "n = Size(x) c = Equal(n, six) y = If<then_branch = g () => (float[] t) { t = Sin(x) }, else_branch = h () => "
       "(float[] e) { e = Cos(x) }>(c)",
       "int64 six = {6}"},
      {"float[4,5] x", "y = Slice(x, s, e)", "int64[2] s = {1, -3}, int64[2] e = {3, 99}"},
      {"float[4,5] x", "y = Slice(x, s, e, a, t)",
       "int64[2] s = {-1, 0}, int64[2] e = {-9, 4}, int64[2] a = {1, 0}, int64[2] t = {-2, 3}"},
      {"float[3,4] x", "y = Pad(x, s, v)", "int64[4] s = {1, -1, 0, 2}, float v = {3}"},
      {"float[3,4] x", "y = Pad(x, s, , a)", "int64[2] s = {1, 2}, int64[1] a = {-1}"},
      {"float[3,4] x", R"(y = Pad<mode="reflect">(x, s))", "int64[4] s = {1, 2, 0, 2}"},
      {"float[3,4] x", R"(y = Pad<mode="edge">(x, s))", "int64[4] s = {1, 2, 0, 2}"},
      {"float[2,3,3] x", "y = Trilu<upper=0>(x, k)", "int64 k = {-1}"},
      {"float[1,8,2,1] x", "y = DepthToSpace<blocksize=2>(x)"},
      {"float[1,8,2,1] x", R"(y = DepthToSpace<blocksize=2, mode="CRD">(x))"},
      {"float[1,2,4,2] x", "y = SpaceToDepth<blocksize=2>(x)"},
      {"float[1,2,2,3] x", R"(y = Resize<mode="nearest">(x, , s))", "float[4] s = {1, 1, 2, 1.5}"},
      {"float[1,2,4,3] x", R"(y = Resize<mode="linear">(x, , , s))", "int64[4] s = {1, 2, 3, 7}"},
      {"float[1,1,3,4] x", R"(y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, , , s))",
       "int64[4] s = {1, 1, 5, 6}"},
      {"float[4,3] x", "y = Gather(x, i)", "int64[2,3] i = {0, 3, 3, -1, 1, 0}"},
      {"float[2,4,3] x", "y = Gather<axis=-2>(x, i)", "int32 i = {2}"},
      {"float[2,4,3] x", "a = Sin(x) y = Gather<axis=1>(a, i)", "int64 i = {-3}"},
      {"float[3,4] x", "y = GatherElements<axis=1>(x, i)", "int64[2,3] i = {0, 3, 3, -1, 1, 0}"},
      {"float[3,4] x", "l = LogSoftmax(x) y = GatherElements<axis=1>(l, i)", "int64[3,1] i = {0, 3, 1}"},
      {"float[3,4,2] x", "y = GatherND(x, i)", "int64[3,2] i = {0, 3, 2, 1, 0, 3}"},
      {"float[3,4,2] x", "y = GatherND<batch_dims=1>(x, i)", "int64[3,1] i = {0, 3, 2}"},
      {"float[2,4] x, float[2,2] u", "y = ScatterElements<axis=1>(x, i, u)", "int64[2,2] i = {0, 3, 2, 1}"},
      {"float[2,4] x, float[2,2] u", R"(y = ScatterElements<axis=1, reduction="add">(x, i, u))",
       "int64[2,2] i = {3, 3, 2, 1}"},
      {"float[4,2] x, float[2,2] u", "y = ScatterND(x, i, u)", "int64[2,1] i = {3, 1}"},
      {"float[3,5] x", "y, i = TopK(x, k)", "int64[1] k = {2}"},
      {"float[3,4] x", "i = ArgMax<axis=1, keepdims=0>(x) h = OneHot(i, n, v) y = Mul(h, x)",
       "int64 n = {4}, float[2] v = {0, 1}"},
  };
}

std::vector<RuleCase> reduction_cases() {
  std::vector<RuleCase> cases;
  for (const std::string type : {"Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"}) {
    const std::string x = type == "LogSum" ? "p" : "x";
    cases.push_back(
        {"float[2,3,2] " + x, fmt::format("y = Reduce{}<keepdims=0>({}, a)", type, x), "int64[2] a = {-1, 0}"});
    cases.push_back({"float[2,3] " + x, fmt::format("y = Reduce{}({})", type, x)});
  }
  const std::string channels = "float[3,2,2] x, float[2] s, float[2] b";
  const std::string statistics = "float[2] m = {0.1, -0.2}, float[2] v = {0.5, 2}";
  const std::string labels = "int64[3,2] t = {0, 2, -100, 1, 1, 2}, float[3] w = {0.5, 1, 2}";
  cases.insert(
      cases.end(),
      {
          {"float[2,3,2] x", "y = ReduceMean<axes=[1]>(x)", "", 13},
          {"float[2,3,2] x", "a = Softmax<axis=1>(x) y = ReduceSum<axes=[0]>(a)", "", 11},
          {"float[2,3] x", "z = Mul(x, m) a = Add(z, x) y = ReduceProd(a, one)",
           "float[3] m = {1, -1, 0}, int64[1] one = {1}"},
          {"float[2,3] x", "s = Pow(x, two) m = ReduceMean(s, one) y = Mul(x, m)",
           "float two = {2}, int64[1] one = {1}"},
          {"float[2,4] x", "y = CumSum(x, a)", "int64 a = {1}"},
          {"float[4,2] x", "y = CumSum<exclusive=1, reverse=1>(x, a)", "int64 a = {0}"},
          {"float[2,2,2,3] x", "y = GlobalAveragePool(x)"},
          {"float[2,2,2,3] x", "y = GlobalMaxPool(x)"},
          {"float[2,2,4] x, float[4] s, float[4] b", "y = LayerNormalization(x, s, b)"},
          {"float[2,2,3] x, float[2,3] s", "y = LayerNormalization<axis=1, epsilon=0.1>(x, s)", "", 17},
          {"float[2,4] x, float[4] s", "y = RMSNormalization(x, s)", "", 23},
          {"float[2,4] x, float[4] s", "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.01>(x, s)"},
          {"float[1,2,4] x, float[1,2,4] r, float[4] s, float[4] b, float[4] c",
           "y = com.microsoft.SkipLayerNormalization(x, r, s, b, c)"},
          {"float[1,2,4] x, float[1,2,4] r, float[4] s",
           "n, , , t = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.01>(x, r, s) y = Mul(n, t)"},
          {"float[2,3] x, float[3] b", "y = com.microsoft.BiasGelu(x, b)"},
          {channels, "y = BatchNormalization(x, s, b, m, v)", statistics},
          {channels, "y, m2, v2 = BatchNormalization<training_mode=1>(x, s, b, m, v)", statistics},
          {"float[2,2,4] x, float[2] s, float[2] b", "y = InstanceNormalization(x, s, b)"},
          {"float[1,4,3] x, float[4] s, float[4] b", "y = GroupNormalization<num_groups=2>(x, s, b)", "", 21},
          {"float[3,3,2] x", "y = SoftmaxCrossEntropyLoss<ignore_index=-100>(x, t, w)", labels},
          {"float[3,3,2] x",
           R"(l, q = SoftmaxCrossEntropyLoss<ignore_index=-100, reduction="sum">(x, t) y = Mul(l, q))", labels},
          {"float[3,3,2] x", R"(y = NegativeLogLikelihoodLoss<ignore_index=-100, reduction="none">(x, t, w))", labels},
      });
  return cases;
}

std::vector<RuleCase> product_cases() {
  std::vector<RuleCase> cases;
  for (const auto& [a, b] : {std::pair("2,3", "3,4"),
                             {"2,2,3", "3,4"},
                             {"2,3", "2,3,2"},
                             {"2,1,2,3", "3,3,2"},
                             {"3", "3"},
                             {"3", "2,3,2"},
                             {"2,2,3", "3"}}) {
    cases.push_back({fmt::format("float[{}] a, float[{}] b", a, b), "y = MatMul(a, b)"});
  }
  cases.insert(
      cases.end(),
      {
          {"float[2,3,2] a, float[2,4,3] b",
           "c = Transpose<perm=[0,2,1]>(a) d = Transpose<perm=[0,2,1]>(b) y = MatMul(c, d)"},
          {"float[2,2,3] a, float[4,3] b", "d = Transpose(b) y = MatMul(a, d)"},
          {"float[3,2] a, float[3,4] b", "y = com.microsoft.FusedMatMul<transA=1, alpha=0.5>(a, b)"},
          {"float[2,3] a, float[3,4] b, float[4] c", "y = Gemm<alpha=0.5, beta=2.0>(a, b, c)"},
          {"float[3,2] a, float[4,3] b, float[2,1] c", "y = Gemm<transA=1, transB=1>(a, b, c)"},
          {"float[2,3] a, float[4,3] b", "y = Gemm<transB=1>(a, b)"},
          {"float[2,3,2] a, float[2,4] b", R"(y = Einsum<equation="sec,sm->ecm">(a, b))"},
          {"float[2,2,3] a, float[2,3,2] b", R"(y = Einsum<equation="...ij, ...jk">(a, b))"},
          {"float[2,3] a, float[3] b, float[2,1] c", R"(y = Einsum<equation="ij,j,kj->i">(a, b, c))"},
          {"float[1,2,3,2] q, float[1,2,3,2] k, float[1,2,3,2] v", "y = Attention<is_causal=1>(q, k, v)", "", 23},
          {"float[2,2,4,5] x, float[3,2,3,2] w, float[3] b", "y = Conv<pads=[1,0,1,1]>(x, w, b)"},
          {"float[2,4,5,6] x, float[4,2,2,2] w", "y = Conv<strides=[2,3], dilations=[2,1], group=2>(x, w)"},
          {"float[2,2,3,3] x, float[3,2,1,1] w", "y = Conv(x, w)"},
          {"float[1,3,6,5] x, float[2,3,3,2] w", "y = Conv<pads=[1,0,3,1], dilations=[2,1]>(x, w)"},
          {"float[1,2,4,4] x, float[3,2,1,1] w", "y = Conv<strides=[2,2]>(x, w)"},
          {"float[2,2,7,8] x, float[2,1,6,5] w", "y = Conv<strides=[2,2], pads=[2,2,2,2], group=2>(x, w)"},
          {"float[2,2,6] x, float[2,2,3] w", R"(y = Conv<strides=[2], auto_pad="SAME_LOWER">(x, w))"},
          {"float[1,1,3,3,3] x, float[2,1,2,2,2] w", R"(y = Conv<auto_pad="SAME_UPPER">(x, w))"},
          {"float[2,4,2,3] x, float[4,1,3,2] w, float[2] b",
           "y = ConvTranspose<strides=[2,2], pads=[1,0,1,0], output_padding=[1,0], group=2>(x, w, b)"},
          {"float[1,2,5,5] x", "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"},
          {"float[2,2,7] x", "y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)"},
          {"float[1,2,5,4] x", "y = AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,1,1,0]>(x)"},
          {"float[1,2,5,4] x",
           "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>(x)"},
          {"float[2,1,7] x", "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)"},
      });
  return cases;
}

void check_rules(const std::vector<RuleCase>& cases) {
  for (const RuleCase& rule : cases) {
    INFO(rule.inputs, ": ", rule.nodes);
    CHECK_EQ(error_of([&] {
               const RuleCheck check(rule);
               check.compare(false);
               // Only products differ between the two forms of the graph.
               if (rule.nodes.find("Mat") != std::string::npos || rule.nodes.find("Conv") != std::string::npos)
                 check.compare(true);
             }),
             "");
  }
}

TEST_CASE("elementwise gradients equal finite differences, with broadcasting") { check_rules(elementwise_cases()); }
TEST_CASE("gradients of copies and indexing equal finite differences") { check_rules(layout_cases()); }
TEST_CASE("gradients of reductions, normalisations and losses equal finite differences") {
  check_rules(reduction_cases());
}
TEST_CASE("gradients of products, convolutions and pools equal finite differences") { check_rules(product_cases()); }

TEST_CASE("every rule has a case") {
  // Quantisation has no slope to measure: the straight-through test covers it.
  std::set<std::string> covered{"QuantizeLinear", "DequantizeLinear"};
  for (const auto& cases : {elementwise_cases(), layout_cases(), reduction_cases(), product_cases()}) {
    for (const RuleCase& rule : cases) {
      const onnx::ModelProto model = parse_graph(fmt::format("rule () => () {{ {} }}", rule.nodes));
      for (const onnx::NodeProto& node : model.graph().node()) covered.insert(node.op_type());
    }
  }
  for (const std::string_view type : graph::operators_with_rules())
    CHECK_MESSAGE(covered.contains(std::string(type)), type);
}

}  // namespace
}  // namespace pipefit::testing
