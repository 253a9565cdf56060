#include "pipefit/output/profile_views.h"

#include <doctest/doctest.h>

#include <string>

#include "output/json.h"
#include "support/small_profiles.h"

namespace pipefit {
namespace {

using doctest::Contains;
using testing::small_chain;
using testing::two_tile_program;

Json summary_of(const Profile& profile) { return Json::parse(render_summary(profile, {.format = Format::json})); }

TEST_CASE("a summary gives the peak, its roles and what is live there") {
  const Json summary = summary_of(small_chain());
  CHECK(summary["peak"] == 3800);
  CHECK(summary["origin"] == "estimated");
  CHECK(summary["roles"]["weights"] == 3000);
  CHECK(summary["roles"]["activations"] == 700);
  CHECK(summary["mem"]["vertex_code"] == 0);
  const Json& peak = summary["at_peak"];
  CHECK(peak["operation"] == "second");
  CHECK(peak["live_bytes"] == 3800);
  CHECK(peak["padding"] == 40);
  CHECK(peak["live_tensors"] == 5);
  CHECK(peak["tensors"][2] == Json::parse(R"({"bytes": 400, "role": "activations", "name": "a", "shape": "",
                                              "scope": "layers/0", "source": "net.py:7"})"));
  CHECK(summary["largest"][0]["name"] == "w1");
}

TEST_CASE("a many-tile summary gives categories, the fullest tiles, the imbalance and the gaps") {
  const Json summary = summary_of(two_tile_program());
  CHECK(summary["peak"] == 840);
  CHECK(summary["mem"] == Json::parse(R"({"total_mem": 1160, "max_tile_mem": 840, "variables": 1100,
      "vertex_code": 30, "vertex_state": 16, "exchange_code": 11, "control_code": 3})"));
  const Json& balance = summary["tile_balance"];
  CHECK(balance["fullest"][0] == Json::parse(R"({"tile": 1, "bytes": 840, "addressed": 850, "with_gaps": 1010})"));
  CHECK(balance["imbalance"].get<double>() == doctest::Approx(840.0 / 580));
  CHECK(balance["gaps"] == 80 + 160);
  CHECK(balance["over_by_gaps_alone"] == 1);
  CHECK(summary["at_peak"]["operation"] == "two");
  CHECK(summary["at_peak"]["tensors"][0]["bytes"] == 500);
  CHECK(render_summary(two_tile_program(), {}).c_str() == Contains("1 of them through gaps alone"));
}

TEST_CASE("categories that a source does not report are left out of tables and are 0 in CSV") {
  CHECK(render_summary(small_chain(), {}).find("vertex") == std::string::npos);
  CHECK(render_summary(small_chain(), {.format = Format::csv}).c_str() ==
        Contains("category,vertex_code,0,unavailable"));
}

TEST_CASE("an unresolved tensor is named, and marks every view a lower bound") {
  Profile profile = small_chain();
  profile.unresolved = {"mystery"};
  const Layering layering = find_layers(profile);
  CHECK(summary_of(profile)["memory_is_lower_bound"] == true);
  CHECK(render_summary(profile, {}).c_str() == Contains("at least 3.71 KiB"));
  for (const Style style : {Style{}, Style{.format = Format::json}}) {
    CHECK(render_layers(profile, layering, style).c_str() == Contains("mystery"));
    CHECK(render_operations(profile, layering, style).c_str() == Contains("mystery"));
  }
}

TEST_CASE("layers and operations are each costed alone") {
  const Profile profile = small_chain();
  const Layering layering = find_layers(profile);
  const Json layers = Json::parse(render_layers(profile, layering, {.format = Format::json}))["layers"];
  REQUIRE(layers.size() == 2);
  CHECK(layers[0]["mem"]["total_mem"] == 100 + 1000 + 400);
  CHECK(layers[1]["mem"]["total_mem"] == 400 + 2000 + 300 + 50);
  CHECK(layers[1]["operations"] == 2);
  const Json operations = Json::parse(render_operations(profile, layering, {.format = Format::json}))["operations"];
  REQUIRE(operations.size() == 3);
  CHECK(operations[2]["mem"]["total_mem"] == 300 + 50);
  CHECK(operations[2]["layer"] == layers[1]["name"]);
}

}  // namespace
}  // namespace pipefit
