#include <fmt/format.h>

#include "read/xla/hlo_text.h"
#include "read/xla/malformed.h"
#include "read/xla/names.h"
#include "support/xla_modules.h"

namespace pipefit::testing {
namespace {

bool is_refused(std::string_view words, const std::string& text) {
  return fails_with(words, [&] { read_hlo(text); });
}

}  // namespace

TEST_CASE("an array's size follows its element type, tiles and packing") {
  struct Case {
    const char* shape;
    Bytes bytes;
    Bytes padding;
  };
  for (const Case& each : {Case{"f32[]", 4, 0},
                           {"pred[7]{0}", 7, 0},
                           {"c128[2,0]", 0, 0},
                           {"s4[9]{0}", 9, 0},
                           {"s4[9]{0:E(4)}", 5, 0},
                           {"f8e4m3fn[<=12]", 12, 0},
                           {"f32[]{:T(128)}", 512, 508},
                           {"f32[3,5]{1,0:T(2,2)}", 96, 36},              // 4 x 6
                           {"f32[3,200]{0,1:T(8,128)}", 102400, 100000},  // 200 x 128: the first axis is the minor one
                           {"bf16[1000]{0:T(1024)(128)(2,1)}", 2048, 48},
                           {"f32[2,3,5]{2,1,0:T(*,4,4)}", 256, 136},  // 6 x 5 as 8 x 8
                           {"u8[10]{0:L(16)}", 16, 6}}) {
    CAPTURE(each.shape);
    const Profile profile = read_hlo(entry(fmt::format("ROOT p = {} parameter(0)", each.shape)));
    CHECK(profile.variables.front().bytes == each.bytes);
    CHECK(profile.variables.front().padding == each.padding);
  }
}

TEST_CASE("text reads alike however an editor saved it") {
  const std::string text = seed("training");
  const Profile clean = read_hlo(text);
  CHECK(read_hlo("\xEF\xBB\xBF" + replaced(text, "\n", "\r\n")) == clean);
  CHECK(read_hlo("\n\n" + replaced(text, "\n", " \t\n\n")) == clean);
  CHECK(read_hlo(text.substr(0, text.size() - 1)) == clean);
  CHECK(read_hlo(replaced(text, "%", "")) == clean);
}

TEST_CASE("an element of a tuple reads alike as an instruction and as an operand") {
  const std::string front = R"(p = f32[8] parameter(0)
    t = (f32[4], (f32[16], u8[2])) custom-call(p)
  )";
  const Profile spelled_out = read_hlo(entry(front + R"(a = f32[4] get-tuple-element(t), index=0
    i = (f32[16], u8[2]) get-tuple-element(t), index=1
    b = f32[16] get-tuple-element(i), index=0
    ROOT r = f32[28] concatenate(a, p, b)
    u = f32[16] negate(b))"));
  CHECK(read_hlo(entry(front + "ROOT r = f32[28] concatenate(%t#0, p, f32[16] %t#1#0)\nu = f32[16] negate(t#1#0)")) ==
        spelled_out);
  CHECK(is_refused("t has no element 2", entry(front + "ROOT r = f32[4] negate(%t#2)")));
  CHECK(is_refused("p has no element 0", entry(front + "ROOT r = f32[4] negate(%p#0)")));
}

TEST_CASE("a module that is cut off anywhere is refused with the last line's number") {
  for (const char* name : {"scan", "tpu", "control"}) {
    const std::string text = seed(name);
    for (std::size_t length = 10; length < text.rfind('}'); ++length) {
      const std::string_view part = std::string_view(text).substr(0, length);
      const auto line = 1 + std::ranges::count(part.substr(0, length - 1), '\n');
      std::string message;
      try {
        static_cast<void>(xla::parse_hlo_text(part));
      } catch (const xla::Malformed& fault) {
        message = fault.what();
      }
      REQUIRE_MESSAGE(message.starts_with(fmt::format("line {}: the file is cut off", line)), message);
    }
  }
}

TEST_CASE("faults in a module are named") {
  CHECK(is_refused("module.txt: line 3: q is used before it is defined", entry("p = f32[] negate(q)")));
  CHECK(is_refused("f33 is not a known element type", entry("p = f33[] parameter(0)")));
  CHECK(is_refused("defined twice", entry("p = f32[] parameter(0)\np = f32[] parameter(1)")));
  CHECK(is_refused("larger than 1 PiB", entry("p = f32[4294967296,4294967296] parameter(0)")));
  CHECK(is_refused("has no bound", entry("p = f32[?] parameter(0)")));
  CHECK(is_refused("each dimension once", entry("p = f32[2,2]{0,0} parameter(0)")));
  CHECK(is_refused("no tuple element", entry("p = (f32[]) parameter(0)\ng = f32[] get-tuple-element(p), index=1")));
}

TEST_CASE("nesting and expansion past the limits are refused") {
  const auto nested = [](std::size_t depth) {
    return entry("p = " + std::string(depth, '(') + "f32[]" + std::string(depth, ')') + " parameter(0)");
  };
  CHECK(read_hlo(nested(64)).variables.size() == 1);
  CHECK(is_refused("tuples nest more than 64 deep", nested(65)));
  CHECK(is_refused("tuples nest more than 64 deep", nested(1'000'000)));
  CHECK(is_refused("brackets nest more than 64", entry("p = f32[] parameter(0), a=" + std::string(100'000, '{'))));

  std::string calls = "c0 {\np = f32[] constant(0)\n}\n";
  for (int level = 1; level <= 70; ++level) {
    calls += fmt::format("c{} {{\np = f32[] call(), to_apply=c{}\n}}\n", level, level - 1);
  }
  CHECK(figure(read_hlo(entry("r = f32[] call(), to_apply=c60", calls)), "outputs") == 4);
  CHECK(is_refused("calls and loops nest more than 64 deep", entry("r = f32[] call(), to_apply=c70", calls)));
  const std::string endless = replaced(replaced(seed("scan"), "16,3,16", "16,99999999,16"), "\"3\"", "\"99999999\"");
  CHECK(is_refused("a scan unrolls to more than", endless));
}

TEST_CASE("an operation's name gives its scope and its pass") {
  struct Case {
    const char* op_name;
    const char* scope;
    std::optional<Phase> phase;
  };
  for (const Case& each :
       {Case{"jit(f)/jit(main)/Net/layers_3/mlp/dot_general", "Net/layers_3/mlp", {}},
        {"jit(train)/transpose(jvp(layer_3))/mul", "layer_3", Phase::backward},
        {"jit(f)/jvp(Net)/while/body/closed_call/block/jit(silu)/mul", "Net/block", Phase::forward},
        {"jit(f)/transpose(jvp(Net))/a/jvp(Net)/a/checkpoint/rematted_computation/b/exp", "Net/a/b", Phase::backward},
        {"jit(f)/head/transpose[permutation=(1, 0)]", "head", {}},
        {"jit(f)/attention/bsd,df->bsf/dot_general;jit(f)/other/add", "attention", {}},
        {"gradient_tape/model/dense_2/MatMul", "model/dense_2", Phase::backward}}) {
    CAPTURE(each.op_name);
    const xla::OperationName name = xla::parse_op_name(each.op_name);
    CHECK(name.scope == each.scope);
    CHECK(name.phase == each.phase);
  }
}

}  // namespace pipefit::testing
