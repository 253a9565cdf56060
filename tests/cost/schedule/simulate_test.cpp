#include <doctest/doctest.h>

#include <sstream>
#include <string>

#include "cost/schedule/actions.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

/// "F00 I01": forward, input gradient, weight gradient or backward; then the stage, and the micro-batch.
std::vector<Action> row(const std::string& text) {
  std::vector<Action> actions;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    actions.push_back({word[1] - '0', word[2] - '0', static_cast<ActionKind>(std::string_view("FIWB").find(word[0]))});
  }
  return actions;
}

}  // namespace

TEST_CASE("putting off weight gradients shortens a step, and holds the stash longer") {
  const std::vector<ActionCosts> stages(2, {1, 1, 1, 100, 10, 1});
  //  device 0  F F . . B B . B B
  //  device 1  . F B B F B B
  const SimulatedStep whole = simulate_step({row("F00 F01 B00 B01"), row("F10 B10 F11 B11")}, stages);
  CHECK(whole.time == 9);
  CHECK(whole.peaks == std::vector<Bytes>{121, 111});
  //  device 0  F F . I W I W
  //  device 1  . F I F I W W
  const SimulatedStep parted = simulate_step({row("F00 F01 I00 W00 I01 W01"), row("F10 I10 F11 I11 W10 W11")}, stages);
  CHECK(parted.time == 7);
  CHECK(parted.bubble == doctest::Approx(1.0 / 7));
  CHECK(parted.peaks == std::vector<Bytes>{121, 121});
}

TEST_CASE("a device's peak is that of its stages together, wherever the table places them") {
  // A V: device 0 has the first stage and the last. Only one of them works at a time.
  const std::vector<ActionCosts> stages = {{1, 1, 0, 1000, 10, 300}, {1, 1, 0, 5, 1, 0}, {1, 1, 0, 2000, 20, 400}};
  const SimulatedStep step = simulate_step({row("F00 F20 B20 B00"), row("F10 B10")}, stages);
  CHECK(step.peaks == std::vector<Bytes>{3000 + 30 + 400, 6});
  CHECK(step.time == 6);
}

TEST_CASE("a table that waits for itself is an error") {
  CHECK(fails_with("deadlocks", [] { simulate_step({row("B00 F00")}, std::vector<ActionCosts>(1)); }));
}

}  // namespace pipefit::testing
