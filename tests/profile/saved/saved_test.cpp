#include "pipefit/profile/saved.h"

#include <doctest/doctest.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "pipefit/core/error.h"
#include "profile/saved/body.h"
#include "profile/saved/columns.h"
#include "support/files.h"
#include "support/small_profiles.h"

namespace pipefit {
namespace {

using testing::fails_with;

/// Every field of format version 1, away from its default. tests/profile/saved/version1.pfit holds this: do not change
/// it.
Profile version_1_profile() {
  Profile profile = testing::two_tile_program();
  profile.fingerprint = "f00d";
  profile.target = {"ipu2", 2, 1000, 4, 1, 1.33e9, "ms"};
  profile.dimensions = {{"batch", 8}, {"sequence", 0}};
  profile.spaces = {"device", "host"};
  profile.time_origin = Origin::measured;
  profile.figures = {{"xla", "temporaries", 64, Origin::estimated}};
  profile.unresolved = {"mystery"};
  profile.notes = {"one", "two"};
  profile.attributes = {{"architecture", "llama"}};
  profile.programs[ProgramId(0)].type = "OnTileExecute";
  profile.programs[ProgramId(0)].has_children = true;
  const VariableId odd = profile.variables.add({.name = "not UTF-8: \xff",
                                                .scope = "a/b",
                                                .shape = "f16[3]",
                                                .role = Role::cache,
                                                .category = Category::vertex_code,
                                                .bytes = Bytes{1} << 40,
                                                .padding = 2,
                                                .elements = 3,
                                                .float_bits = 16,
                                                .live = {{0, 1}, {5, 9}},
                                                .storage = VariableId(0),
                                                .space = 1,
                                                .offset = 128,
                                                .is_result = true,
                                                .every_stage = true,
                                                .trainable = true,
                                                .saved_for_backward = true,
                                                .expert = true,
                                                .transfer_time = 0.1});
  profile.operations.add({.name = "back",
                          .type = "Grad",
                          .source = "net.py:3",
                          .inputs = {VariableId(0)},
                          .outputs = {odd},
                          .steps = {2, 9},
                          .phase = Phase::backward,
                          .forward = OperationId(0),
                          .work = {1, 2, 3, 0.4, 0.5},
                          .node_id = 77,
                          .colocation = 5,
                          .host_only = true,
                          .input_names = {"in"}});
  return profile;
}

Profile decoded(const std::string& bytes) { return decode_profile(bytes, "x.pfit").profile; }

struct AnyField {
  template <typename Field>
  operator Field() const {
    return {};
  }
};

template <typename Aggregate, typename... Fields>
constexpr std::size_t field_count() {
  if constexpr (std::is_constructible_v<Aggregate, Fields..., AnyField, AnyField>) {
    return field_count<Aggregate, Fields..., AnyField>();
  } else {
    return sizeof...(Fields) + 1;  // One argument alone could be taken for a copy, so the count starts at two.
  }
}

template <typename Row>
std::size_t column_count() {
  std::size_t count = 0;
  list_columns(std::type_identity<Row>{}, [&](auto... /*column*/) { ++count; });
  return count;
}

TEST_CASE("a saved profile loads equal, field for field") {
  for (const Profile& profile : {version_1_profile(), testing::small_chain(), Profile{}}) {
    CHECK(decoded(encode_profile(profile)) == profile);
  }
}

TEST_CASE("every field of the data model has a column") {
  CHECK(column_count<Variable>() == field_count<Variable>());
  CHECK(column_count<Program>() == field_count<Program>());
  CHECK(column_count<VertexType>() == field_count<VertexType>());
  CHECK(column_count<Figure>() == field_count<Figure>());
  CHECK(column_count<Operation>() == field_count<Operation>() - 1 + field_count<Work>());
  // Five fields are tables, one is the tile pool, two are spread over columns, and coded notes join the others.
  CHECK(column_count<Profile>() == field_count<Profile>() - 9 + field_count<Target>() + field_count<TileTotals>());
}

TEST_CASE("a file written by the first release still opens") {
  CHECK(load_profile(testing::source_path("tests/profile/saved/version1.pfit")) == version_1_profile());
}

TEST_CASE("per-tile columns longer than one compressed piece load equal") {
  Profile profile = testing::two_tile_program();
  std::minstd_rand random(1);
  while (profile.tile_pool.amounts.size() < 1'200'000) profile.tile_pool.amounts.push_back(random() % 64);
  CHECK(decoded(encode_profile(profile)).tile_pool == profile.tile_pool);
}

TEST_CASE("a file from a later version is refused as such") {
  std::string bytes = encode_profile(testing::small_chain());
  bytes[18] = 2;  // After the magic and the version's tag.
  CHECK(fails_with("format version 2", [&] { decoded(bytes); }));
}

TEST_CASE("a file cut off anywhere is refused") {
  const Profile profile = version_1_profile();
  const std::string bytes = encode_profile(profile, {}, profile);
  for (std::size_t size = 0; size < bytes.size(); ++size) CHECK_THROWS_AS(decoded(bytes.substr(0, size)), Error);
}

TEST_CASE("a changed byte is an error or harmless, never another profile") {
  const Profile profile = version_1_profile();
  const std::string bytes = encode_profile(profile);
  for (std::size_t place = 0; place < bytes.size(); ++place) {
    std::string damaged = bytes;
    damaged[place] = static_cast<char>(damaged[place] ^ (1 << (place % 8)));
    Profile loaded;
    const std::string error = testing::error_of([&] { loaded = decoded(damaged); });
    CHECK((error.empty() ? loaded == profile : error.find("x.pfit") != std::string::npos));
  }
}

TEST_CASE("tables that are malformed behind a good checksum are an error, never a crash") {
  const std::string body = encode_body(version_1_profile(), {});
  std::minstd_rand random(2);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string damaged = body;
    damaged[random() % damaged.size()] = static_cast<char>(random());
    refused += testing::error_of([&] { find_fault(decode_body(damaged).profile); }).empty() ? 0 : 1;
  }
  CHECK(refused > 300);
}

TEST_CASE("ids, tiles and sizes out of range are refused on loading") {
  const std::vector<std::function<void(Profile&)>> faults = {
      [](Profile& profile) { profile.operations.front().inputs.emplace_back(99); },
      [](Profile& profile) { profile.operations.front().programs.emplace_back(); },
      [](Profile& profile) { profile.operations.front().work.flops = -1; },
      [](Profile& profile) { profile.variables.front().bytes = -1; },
      [](Profile& profile) { profile.variables.front().role = static_cast<Role>(kRoleCount); },
      [](Profile& profile) { profile.variables.front().tiles.first_amount = 1000; },
      [](Profile& profile) { profile.variables.front().live = {{2, 1}}; },
      [](Profile& profile) { profile.programs.front().vertices.front().type = VertexTypeId(1); },
      [](Profile& profile) { profile.tile_pool.tiles.front() = 2; },
      [](Profile& profile) { profile.tile_totals.live.pop_back(); },
      [](Profile& profile) { profile.target.tiles = 0; }};
  for (const auto& add_fault : faults) {
    Profile profile = testing::two_tile_program();
    add_fault(profile);
    CHECK(fails_with("x.pfit is a damaged pipefit profile", [&] { decoded(encode_profile(profile)); }));
  }
}

}  // namespace
}  // namespace pipefit
