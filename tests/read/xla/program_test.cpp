#include <fmt/format.h>

#include "pipefit/layers/layers.h"
#include "pipefit/stage/stage_model.h"
#include "support/xla_modules.h"

namespace pipefit::testing {
namespace {

bool is_live_at(const Profile& profile, std::string_view variable, std::string_view operation) {
  const StepRange live = variable_named(profile, variable).live.at(0);
  const std::uint32_t step = profile.operations[operation_named(profile, operation)].steps.begin;
  return live.begin <= step && step < live.end;
}

std::vector<Bytes> weights_of_blocks(const Profile& profile) {
  const StageModel model(profile);
  std::vector<Bytes> weights;
  for (const Layer& layer : find_layers(profile).layers) {
    if (layer.block) weights.push_back(model.memory(layer.operations).roles[Role::weights]);
  }
  return weights;
}

}  // namespace

TEST_CASE("each iteration of a scan is a layer with its slice of the weights") {
  const std::string text = seed("scan");
  const std::string uncounted = replaced(text, R"(, backend_config={"known_trip_count":{"n":"3"}})", "");
  const std::string on_axis_0 =
      replaced(replaced(replaced(text, "16,3,16", "3,16,16"), "16,1,16", "1,16,16"), "%zero, %i,", "%i, %zero,");
  for (const std::string& each : {text, uncounted, on_axis_0}) {
    const Profile profile = read_hlo(each);
    CHECK(weights_of_blocks(profile) == std::vector<Bytes>{1024, 1024, 1024});
    CHECK(profile.operations[operation_named(profile, "product[2]")].work.flops == 2 * 8 * 16 * 16);
    CHECK(variable_named(profile, "y[1]").role == Role::activations);
    CHECK(variable_named(profile, "y[2]").role == Role::output);
  }
}

TEST_CASE("a loop over data is not taken for layers") {
  const Profile profile = read_hlo(replaced(seed("scan"), R"(params[\'kernel\'])", "batch"));
  CHECK(profile.operations[operation_named(profile, "product")].work.flops == 3 * 2 * 8 * 16 * 16);
}

TEST_CASE("a training step's tensors are told apart") {
  const Profile profile = read_hlo(seed("training"));
  CHECK(variable_named(profile, "p/layer_0/kernel").role == Role::weights);
  CHECK(variable_named(profile, "m/layer_0/kernel").role == Role::optimizer_state);
  CHECK(variable_named(profile, "x").role == Role::input);
  CHECK(variable_named(profile, "h0").role == Role::activations);
  CHECK(variable_named(profile, "g0").role == Role::gradients);
  CHECK(variable_named(profile, "dh0").role == Role::scratch);
  CHECK(variable_named(profile, "w1t").role == Role::scratch);
  CHECK(figure(profile, "aliases") == 4 * 1024);
  CHECK(profile.operations[operation_named(profile, "h0")].source == "model.py:12");
}

TEST_CASE("a layer has its forward, backward and update operations, named or not") {
  const std::string merged = replaced(seed("training"), "jvp(layer_0)/tanh",
                                      "transpose(jvp(layer_0))/jvp(layer_0)/checkpoint/rematted_computation/tanh");
  for (const std::string& text : {seed("training"), merged}) {
    const Profile profile = read_hlo(text);
    std::string outline;
    for (const Layer& layer : find_layers(profile).layers) {
      for (const OperationId id : layer.operations) {
        outline += fmt::format("{}:{} ", profile.operations[id].name, name_of(profile.operations[id].phase).front());
      }
      outline += "| ";
    }
    CHECK(outline == "z0:f h0:f dz0:b g0:b new_m0:u new_w0:u | w1t:f z1:f dz1:b g1:b dh0:b new_m1:u new_w1:u | ");
  }
}

TEST_CASE("each micro-batch in flight adds its activations, but no copy of a weight") {
  const Profile profile = read_hlo(seed("training"));
  const StageModel model(profile);
  for (const Layer& layer : find_layers(profile).layers) {  // Each keeps its input and its result.
    CHECK(model.memory(layer.operations, 3).total - model.memory(layer.operations, 1).total == 2 * (512 + 512));
  }
}

TEST_CASE("a cut through a fusion sends the tensor that the whole program never stores") {
  const Profile profile = read_hlo(seed("seam"));
  const StageModel model(profile);
  const Layering layering = find_layers(profile);
  REQUIRE(layering.layers.size() == 2);
  CHECK(profile.reported_peak == (2 * 1024) + 64 + (3 * 512));
  // The first has its kernel, bias, input and result, in which it adds the bias to the product.
  const std::vector<OperationId>& first = layering.layers.front().operations;
  CHECK(model.memory(first).total == 1024 + 64 + (2 * 512));
  CHECK(model.traffic(first).out == 512);
  // The second has no bias. It holds its kernel, input and result, and the activation before the product.
  const std::vector<OperationId>& second = layering.layers.back().operations;
  CHECK(model.memory(second).roles[Role::weights] == 1024);
  CHECK(model.memory(second).total == 1024 + (3 * 512));
}

TEST_CASE("each result of a fusion stays with the layer that computes it") {
  std::string text = replaced(seed("seam"), "ROOT %h = ", "%h = ");
  text = replaced(text, "tanh\"}\n}", "tanh\"}\nROOT %both = (f32[8,16]{1,0}, f32[8,16]{1,0}) tuple(%h, %y)\n}");
  text = replaced(text, "%h1 = f32[8,16]{1,0}", "%h1 = (f32[8,16]{1,0}, f32[8,16]{1,0})");
  const Profile profile = read_hlo(replaced(text, "dot(%h1, %w1)", "custom-call(%h1#0, %h1#1, %w1)"));
  const StageModel model(profile);
  const Layering layering = find_layers(profile);
  REQUIRE(layering.layers.size() == 2);
  CHECK(model.traffic(layering.layers.front().operations).out == 512);
  // Its kernel, input and result, and the activation. It makes no second copy of its input.
  CHECK(model.memory(layering.layers.back().operations).total == 1024 + (3 * 512));
}

TEST_CASE("a pad that the compiler adds goes with its reader") {
  const std::string text = entry(R"(w0 = f32[16,16] parameter(0), metadata={op_name="params['block_0']['kernel']"}
    w1 = f32[16,16] parameter(1), metadata={op_name="params['block_1']['kernel']"}
    x = f32[8,16] parameter(2), metadata={op_name="x"}
    y = f32[8,16] custom-call(x, w0), metadata={op_name="jit(f)/block_0/conv"}
    p = f32[9,16] fusion(y), kind=kLoop, calls=padded, metadata={op_name="jit(f)/block_0/conv"}
    ROOT z = f32[8,16] custom-call(p, w1), metadata={op_name="jit(f)/block_1/conv"})",
                                 R"(padded {
    a = f32[8,16] parameter(0)
    zero = f32[] constant(0)
    ROOT b = f32[9,16] pad(a, zero), padding=0_1x0_0, metadata={op_name="jit(f)/block_0/conv"}
  }
  )");
  const auto sent = [](const Profile& profile) {
    return StageModel(profile).traffic(find_layers(profile).layers.front().operations).out;
  };
  CHECK(sent(read_hlo(text)) == 8 * 16 * 4);
  CHECK(sent(read_hlo(replaced(text, "block_0/conv", "block_0/pad"))) == 9 * 16 * 4);
}

TEST_CASE("a tensor that is both stored and computed again crosses a cut once") {
  const std::string stored = R"(%bias {
    %z = f32[8,16]{1,0} parameter(0)
    %b = f32[16]{0} parameter(1)
    %rows = f32[8,16]{1,0} broadcast(%b), dimensions={1}, metadata={op_name="jit(seam)/block_0/add"}
    ROOT %y = f32[8,16]{1,0} add(%z, %rows), metadata={op_name="jit(seam)/block_0/add"}
  }
  ENTRY)";
  std::string text = replaced(replaced(seed("seam"), "ENTRY", stored), "dot(%h1, %w1)", "custom-call(%h1, %y0, %w1)");
  text = replaced(text, "%h1 = ", "%y0 = f32[8,16]{1,0} fusion(%z0, %b0), kind=kLoop, calls=%bias\n%h1 = ");
  const Profile profile = read_hlo(text);
  const StageModel model(profile);
  const Layering layering = find_layers(profile);
  REQUIRE(layering.layers.size() == 2);
  CHECK(model.traffic(layering.layers.front().operations).out == 512);
  CHECK(model.memory(layering.layers.front().operations).total == 1024 + 64 + (2 * 512));
  CHECK(model.memory(layering.layers.back().operations).total == 1024 + (3 * 512));
}

TEST_CASE("a TPU's memory spaces are reported apart, with tiles as padding") {
  const Profile profile = read_hlo(seed("tpu"));
  constexpr Bytes kTiled = Bytes{8} * 256 * 2;
  CHECK(profile.reported_peak == 2 * kTiled);
  CHECK(figure(profile, "vmem") == kTiled);
  CHECK(figure(profile, "host") == 4096);
  CHECK(variable_named(profile, "x").padding == kTiled - (3 * 130 * 2));
  CHECK(has_note(profile, "sharded over 4 devices"));
}

TEST_CASE("calls and branches are inlined, and asynchronous operands live until they are done") {
  const Profile profile = read_hlo(seed("control"));
  CHECK(figure(profile, "arguments") == 1 + 1024 + 5 + 16);
  CHECK(figure(profile, "outputs") == 2048);
  CHECK(is_live_at(profile, "wide", "narrow"));
  CHECK_FALSE(is_live_at(profile, "wide", "started"));
  CHECK(is_live_at(profile, "narrow", "reduced"));
  CHECK_FALSE(is_live_at(profile, "narrow", "gathered"));
  CHECK(is_live_at(profile, "started", "finished"));
  CHECK(profile.variables[variable_named(profile, "kernel{0}").storage].name == "gather{1}");
}

TEST_CASE("a fusion's insides and a bitcast take no memory") {
  const std::string fused =
      "f {\na = f32[256] parameter(0)\nb = f32[64,256] broadcast(a)\nROOT c = f32[512] slice(b)\n}\n";
  const Profile profile =
      read_hlo(entry("p = f32[256] parameter(0)\nq = f32[512] fusion(p), kind=kLoop, calls=f\n"
                     "v = f32[2,256] bitcast(q)\nROOT r = f32[] custom-call(v)",
                     fused));
  CHECK(profile.reported_peak == 1024 + 2048 + 4);
  CHECK(is_live_at(profile, "q", "r"));
}

}  // namespace pipefit::testing
