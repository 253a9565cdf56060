#include "pipefit/output/plan_views.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "pipefit/output/saved_plan.h"
#include "support/files.h"
#include "support/random_models.h"

namespace pipefit::testing {
namespace {

/// The fields that are read back from a plan of version 1. It must open in every later release.
constexpr std::string_view kFirstVersion = R"({"version": 1,
  "stages": [{"layer_from": "0", "layer_to": "0", "device": "accelerator"},
             {"layer_from": "1", "layer_to": "3", "device": "accelerator"}],
  "model": {"name": "made", "format": "onnx", "fingerprint": "made"},
  "options": {"memory": "4000"}, "dimensions": {"batch": 2}})";

Problem four_layers() { return like_layers(4, 1000, 400, 100); }

SavedPlan saved_from(std::string_view text) {
  const TemporaryFolder folder;
  return read_saved_plan(folder.write("plan.json", text));
}

std::string edited(std::string_view from, std::string_view to) {
  std::string text(kFirstVersion);
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace

TEST_CASE("a plan's JSON has the fields of the contract") {
  const auto plan = nlohmann::json::parse(
      render_plan(plan_and_compare(four_layers(), {.devices = 2, .memory = {3000}}), {.format = Format::json}));
  CHECK(plan["version"] == 1);
  CHECK(plan["fits"] == true);
  CHECK(plan["optimal"] == true);
  CHECK(plan["objective"] == "memory");
  CHECK(plan["bottleneck"].dump() == "2600");
  CHECK(plan["stages"][1]["layer_from"] == "2");
  CHECK(plan["stages"][1]["layer_to"] == "3");
  CHECK(plan["stages"][1]["mem"]["max_tile_mem"] == 2600);
  CHECK(plan["stages"][1]["time"] == 4.0);
}

TEST_CASE("the verdict names the device that is furthest over, not the largest") {
  const Problem problem = four_layers();
  CHECK(plan_verdict(problem, cost_split(problem, {.memory = {1000, 9000}}, {0, 1})) ==
        "Does not fit on 2 devices: the tightest device takes 1.56 KiB of 1000 B, 600 B too much.");
}

TEST_CASE("a plan with a tensor of unknown size does not claim to fit") {
  Problem problem = four_layers();
  problem.profile.unresolved = {"mystery"};
  CHECK(plan_verdict(problem, make_plan(problem, {.devices = 1, .memory = {9000}})).starts_with("May fit"));
}

TEST_CASE("a plan of version 1 opens, however its file was saved") {
  for (const std::string& text : {std::string(kFirstVersion), "\xEF\xBB\xBF" + edited("\n", "\r\n")}) {
    const SavedPlan saved = saved_from(text);
    CHECK(saved.settings.at("memory") == "4000");
    CHECK(saved.dimensions.at("batch") == 2);
    CHECK(replay(saved, four_layers(), {}).plan.peak_memory == 3600);
  }
}

TEST_CASE("a saved plan gives the same stages again, by layer or by operation") {
  std::mt19937 random(14);
  for (int round = 0; round < 20; ++round) {
    const Problem problem = random_problem(random, 5);
    const PlanOptions options{.devices = 3,
                              .granularity = round % 2 == 0 ? Granularity::layer : Granularity::operation};
    const PlanResult made = plan_and_compare(problem, options);
    const Plan again = replay(saved_from(render_plan(made, {.format = Format::json})), problem, {}).plan;
    REQUIRE(again.stages.size() == 3);
    for (std::size_t stage = 0; stage < 3; ++stage)
      CHECK(again.stages[stage].operations == made.plan.stages[stage].operations);
  }
}

TEST_CASE("a saved plan is refused for another model, a later version or a damaged split") {
  const auto refused = [](std::string_view cause, const std::string& text) {
    return fails_with(cause, [&] { replay(saved_from(text), four_layers(), {}); });
  };
  CHECK(refused("made for another model", edited(R"("fingerprint": "made")", R"("fingerprint": "other")")));
  CHECK(refused("version 2", edited("\"version\": 1", "\"version\": 2")));
  CHECK(refused("gap or an overlap", edited(R"("layer_from": "1")", R"("layer_from": "2")")));
  CHECK(refused("ends before", edited(R"("layer_to": "3")", R"("layer_to": "2")")));
  CHECK(refused("that the model lacks", edited(R"("layer_to": "3")", R"("layer_to": "9")")));
  CHECK(refused("not a whole plan", edited("\"model\"", "\"other\"")));
  CHECK(refused("not whole JSON", std::string(kFirstVersion.substr(0, 50))));
  CHECK(refused("nested deeper", std::string(100'000, '[')));
}

}  // namespace pipefit::testing
