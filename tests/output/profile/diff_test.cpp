#include "pipefit/output/diff.h"

#include <doctest/doctest.h>

#include "output/json.h"
#include "support/files.h"
#include "support/small_profiles.h"

namespace pipefit {
namespace {

Footprint footprint_with_layers(const Profile& profile) { return footprint_of(profile, find_layers(profile)); }

/// The small chain before and after its second weight changes size. The peak before is 3800.
Diff weight_change(Bytes growth) {
  Profile after = testing::small_chain();
  after.variables[VariableId(2)].bytes += growth;
  return {footprint_with_layers(testing::small_chain()), footprint_with_layers(after)};
}

TEST_CASE("a diff names the layer and the role that changed") {
  const Json diff = Json::parse(render_diff(weight_change(380), {.format = Format::json}));
  CHECK(diff["peak"] == Json::parse(R"({"before": 3800, "after": 4180, "change": 380})"));
  CHECK(diff["roles"]["weights"]["change"] == 380);
  CHECK(diff["layers"][0]["status"] == "same");
  CHECK(diff["layers"][1]["status"] == "changed");
  CHECK(diff["layers"][1]["roles"]["weights"]["change"] == 380);
  CHECK(diff["layers"][1]["roles"]["activations"]["change"] == 0);
}

TEST_CASE("layers that only one side has are added or removed") {
  Diff diff = weight_change(0);
  diff.after.layer_names[1] = "new";
  const Json layers = Json::parse(render_diff(diff, {.format = Format::json}))["layers"];
  REQUIRE(layers.size() == 3);
  CHECK(layers[1]["status"] == "added");
  CHECK(layers[2]["status"] == "removed");
  CHECK(layers[2]["change"] == -2750);
}

TEST_CASE("the gate fails only above its limit") {
  const auto exceeds = [](Bytes growth, const char* limit) {
    Diff diff = weight_change(growth);
    diff.limit = parse_growth_limit(limit);
    return diff.exceeds_limit();
  };
  CHECK_FALSE(exceeds(380, "380"));
  CHECK(exceeds(381, "380"));
  CHECK_FALSE(exceeds(380, "10%"));
  CHECK(exceeds(381, " 10 %"));
  CHECK_FALSE(exceeds(133, "3.5%"));
  CHECK_FALSE(exceeds(-500, "0"));
  CHECK(testing::fails_with("not a percentage", [] { parse_growth_limit("-1%"); }));
  CHECK(testing::fails_with("not a size", [] { parse_growth_limit("lots"); }));
}

TEST_CASE("a diff warns when its sides were not counted alike") {
  const Diff diff{footprint_with_layers(testing::small_chain()), footprint_with_layers(testing::two_tile_program())};
  CHECK(Json::parse(render_diff(diff, {.format = Format::json}))["notes"].size() == 2);
}

}  // namespace
}  // namespace pipefit
