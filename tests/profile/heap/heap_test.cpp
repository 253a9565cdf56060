#include <fmt/format.h>

#include <numeric>
#include <random>

#include "pipefit/profile/heap_layout.h"
#include "pipefit/stage/range_table.h"
#include "profile/heap/packing.h"
#include "support/xla_modules.h"

namespace pipefit::testing {
namespace {

HeapLayout layout_of(const Profile& profile, std::size_t first = 0) {
  const std::vector<OperationId> operations = all_operations(profile);
  return lay_out_heap(profile, DataFlow(profile), std::span(operations).subspan(first));
}

/// A GPU module whose first operation makes `s`, which stands for what an earlier stage sends.
std::string on_gpu(const std::string& instructions) {
  return entry(R"(s = u8[8] custom-call(), backend_config={"operation_queue_id":"0"})" + ("\n" + instructions));
}

std::string on_cpu(const std::string& gpu_text) { return replaced(gpu_text, "operation_queue_id", "other"); }

Bytes later_stages_heap(const std::string& text) { return layout_of(read_hlo(text), 1).temporaries; }

constexpr const char* kTwoBranches = R"(a = u8[4096] custom-call(s)
    b = u8[4096] custom-call(s)
    c = u8[256] custom-call(a)
    d = u8[256] custom-call(b)
    ROOT r = u8[8] custom-call(c, d))";

}  // namespace

TEST_CASE("a result's allocation is lent to one temporary at a time") {
  const Profile profile = read_hlo(entry(R"(p = u8[64] parameter(0)
    a = u8[1024] custom-call(p)
    b = u8[512] custom-call(a)
    c = u8[128] custom-call(b)
    ROOT r = u8[4096] custom-call(c))"));
  // `a` borrows the result. There would be room for `b` beside it, but `b` and `c` go to the heap.
  CHECK(layout_of(profile).temporaries == 512 + 128);
  CHECK(layout_of(profile).total() == 64 + 4096 + 512 + 128);
  // A later stage receives `b`, which is then an argument.
  CHECK(layout_of(profile, 2).arguments == 512);
  CHECK(layout_of(profile, 2).temporaries == 128);
}

TEST_CASE("an elementwise result takes the place of an operand that dies") {
  const std::string text = entry(R"(p = u8[64] parameter(0)
    a = f32[256] custom-call(p)
    b = f32[256] tanh(a)
    ROOT r = u8[64] custom-call(b))");
  CHECK(layout_of(read_hlo(text)).temporaries == 1024);
  CHECK(layout_of(read_hlo(replaced(text, "tanh", "reverse"))).temporaries == 2048);
  CHECK(layout_of(read_hlo(replaced(text, "custom-call(b)", "custom-call(a, b)"))).temporaries == 2048);
}

TEST_CASE("a donated argument is lent while it is idle, and the planner's bound allows for that") {
  const std::string text = entry(R"(w = f32[256] parameter(0), metadata={op_name="params"}
    x = u8[64] parameter(1), metadata={op_name="x"}
    a = u8[64] custom-call(w, x)
    b = f32[256] custom-call(a)
    c = u8[64] custom-call(b)
    ROOT r = f32[256] custom-call(c))");
  const Profile profile = read_hlo(replaced(text, "true", "true, input_output_alias={ {}: (0, {}) }"));
  CHECK(profile.reported_peak == 1024 + 64 + 64);
  const Layering layering = find_layers(profile);
  const RangeTable table(StageModel(profile), layering, [](std::size_t, std::size_t, Bytes) { return true; });
  CHECK(table.at(0, layering.layers.size()).memory <= profile.reported_peak);
}

TEST_CASE("a part of a program takes what its heap takes, and no run of operations is below its bound") {
  for (const char* name : {"seam", "training", "control"}) {
    const Profile profile = read_hlo(seed(name));
    const StageModel model(profile);
    Layering singles;
    for (const OperationId id : profile.operations.ids())
      singles.layer_of.add(singles.layers.add({.operations = {id}}));
    const RangeTable table(model, singles, [](std::size_t, std::size_t, Bytes) { return true; });
    CHECK(!model.bound_is_exact(1));
    for (std::size_t begin = 0; begin < profile.operations.size(); ++begin) {
      for (std::size_t end = begin + 1; end <= profile.operations.size() - (begin == 0 ? 1 : 0); ++end) {
        const std::vector<OperationId> operations = operations_of(singles, begin, end);
        CHECK(model.memory(operations).total == lay_out_heap(profile, model.flow(), operations).total());
        CHECK(table.at(begin, end).memory <= model.memory(operations).total);
      }
    }
  }
}

TEST_CASE("a GPU program's stage finishes one branch before it starts the next") {
  const std::string text = on_gpu(kTwoBranches);
  CHECK(later_stages_heap(text) == 4096 + 256 + 256);
  CHECK(later_stages_heap(on_cpu(text)) == 4096 + 4096 + 256);
  // With a transfer to overlap, XLA orders for time, so the program's own order is the better guide.
  const std::string transfer = "t = u8[0] all-reduce-start(s)\nu = u8[0] all-reduce-done(t)\nROOT";
  CHECK(later_stages_heap(replaced(text, "ROOT", transfer)) == 4096 + 4096 + 256);
}

TEST_CASE("no run of a GPU program's operations is below its bound, though it is reordered") {
  const Profile profile = read_hlo(on_gpu(kTwoBranches));
  const StageModel model(profile);
  Layering singles;
  for (const OperationId id : profile.operations.ids()) singles.layer_of.add(singles.layers.add({.operations = {id}}));
  const RangeTable table(model, singles, [](std::size_t, std::size_t, Bytes) { return true; });
  for (std::size_t begin = 0; begin < profile.operations.size(); ++begin) {
    for (std::size_t end = begin + 1; end <= profile.operations.size(); ++end) {
      CHECK(table.at(begin, end).memory <= model.memory(operations_of(singles, begin, end)).total);
    }
  }
  CHECK(table.at(1, 3).memory == 8 + 4096 + 4096);  // What it receives and sends.
}

TEST_CASE("on a GPU, a result takes the place of an operand that dies there in the stage's own order") {
  const std::string text = on_gpu(R"(a = f32[256] custom-call(s)
    t = f32[256] tanh(a)
    k = u8[256] custom-call(a)
    ROOT r = u8[8] custom-call(t, k))");
  CHECK(later_stages_heap(text) == 1024 + 256);
  CHECK(later_stages_heap(replaced(text, "tanh", "reverse")) == 1024 + 1024 + 256);
}

TEST_CASE("on a GPU, a donated weight is copied if it is updated before its last reader runs") {
  const std::string text = replaced(on_gpu(R"(w = f32[256] parameter(0), metadata={op_name="params"}
    pair = (u8[4096], u8[256]) custom-call(s)
    dx = u8[8192] custom-call(w, pair#1)
    new = f32[256] custom-call(w, pair#0)
    ROOT r = (f32[256], u8[8192]) tuple(new, dx))"),
                                    "true", "true, input_output_alias={ {0}: (0, {}) }");
  // The update runs first, as it frees the large gradient, which borrows the place of `dx` until then.
  CHECK(later_stages_heap(text) == 1024 + 256);
  // An update that has to wait for the other reader needs no copy, even if the whole program has one.
  const std::string waits = replaced(text, "pair#0", "pair#0, dx");
  CHECK(later_stages_heap(waits) == 4096 + 256);
  const std::string copies = replaced(replaced(waits, "(w, ", "(c, "), "dx = ", "c = f32[256] copy(w)\ndx = ");
  CHECK(later_stages_heap(copies) == 4096 + 256);
  // Nor does an argument that nothing reads. The small temporary borrows it.
  CHECK(later_stages_heap(replaced(waits, "(w, ", "(")) == 4096);
}

TEST_CASE("a heap holds its fullest moment and is no larger than its buffers") {
  std::mt19937 random(4);  // NOLINT(*-msc*, *-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    std::vector<heap::Buffer> buffers(1 + (random() % 40));
    std::vector<Bytes> live(600);
    Bytes all = 0;
    for (heap::Buffer& buffer : buffers) {
      buffer.bytes = 64 * static_cast<Bytes>(1 + (random() % 50));
      buffer.first = 1 + (random() % 300);
      buffer.last = buffer.first + (random() % 290);
      for (std::uint32_t step = buffer.first; step <= buffer.last; ++step) live[step] += buffer.bytes;
      all += buffer.bytes;
    }
    const heap::Heap packed = heap::pack_heap(buffers);
    CHECK(std::accumulate(packed.fullest.values.begin(), packed.fullest.values.end(), Bytes{0}) ==
          std::ranges::max(live));
    CHECK(packed.bytes >= std::ranges::max(live));
    CHECK(packed.bytes <= all);
  }
}

}  // namespace pipefit::testing
