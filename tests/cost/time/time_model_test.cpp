#include "cost/time/time_model.h"

#include <doctest/doctest.h>

#include "support/onnx_graphs.h"

namespace pipefit::testing {

TEST_CASE("one measured operation times products of its size, and leaves the others to the roofline") {
  const graph::Model model(parse_onnx(R"(
    g (float[2, 4, 8] x, float[8, 8] a, float[8, 8] b, float[8, 3] c) => (float[2, 4, 3] y) {
      first = MatMul(x, a)
      second = MatMul(first, b)
      y = MatMul(second, c)
    })"));
  Profile profile = profile_model(model, Dimensions());
  const auto work = [&](int index) -> Work& { return profile.operations[OperationId(index)].work; };
  CHECK(work(2).product == ProductSize{.batch = 1, .rows = 8, .columns = 3, .depth = 8, .bits = 32});
  work(0).time = 5;
  profile.time_origin = Origin::measured;

  const Device device{.float32_flops = 2, .memory_bandwidth = 1e9};
  const TimeModel partly(profile, 32);
  CHECK(partly.seconds(work(0), device) == 5);
  CHECK(partly.seconds(work(1), device) == 5);
  CHECK(partly.seconds(work(2), device) == 8 * 3 * 8);
  CHECK(partly.uses_roofline());
  CHECK(partly.origin() == Origin::estimated);

  work(1).time = 6;
  work(2).time = 7;
  const TimeModel wholly(profile, 32);
  CHECK(wholly.seconds(work(1), device) == 6);
  CHECK(!wholly.uses_roofline());
  CHECK(wholly.origin() == Origin::measured);
}

}  // namespace pipefit::testing
