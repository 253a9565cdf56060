#include <doctest/doctest.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "pipefit/core/file.h"
#include "pipefit/profile/saved.h"
#include "pipefit/solve/planner.h"
#include "pipefit/stage/layer_pairs.h"
#include "support/poplar_profile.h"

namespace pipefit::testing {
namespace {

using ByTile = std::vector<Bytes>;

bool has_note(const Profile& profile, std::string_view text) {
  return std::ranges::any_of(profile.notes, [&](const std::string& note) { return note.find(text) != note.npos; });
}

TEST_CASE("operations follow the steps, through calls and loops") {
  const Profile profile = TwoLayers().read();
  std::vector<std::string> names;
  std::vector<StepRange> steps;
  std::vector<std::size_t> programs;
  for (const Operation& operation : profile.operations) {
    names.push_back(operation.name);
    steps.push_back(operation.steps);
    programs.push_back(operation.programs.size());
  }
  CHECK(names == std::vector<std::string>{"Layer0/MatMul", "Call(2)", "Norm", "Layer1/MatMul", "Call(3)", "Norm"});
  CHECK(steps == std::vector<StepRange>{{1, 2}, {2, 4}, {3, 4}, {4, 7}, {7, 9}, {8, 9}});
  CHECK(programs == std::vector<std::size_t>{1, 2, 1, 3, 2, 1});
}

TEST_CASE("the whole program as one stage is what the compiler counted on each tile") {
  const Profile profile = TwoLayers().read();
  CHECK(has_note(profile, "equal the profile's own on all 2 tiles"));
  CHECK(profile.reported_peak == 2958);
  const MemoryUse use = StageModel(profile).memory(all_operations(profile));
  CHECK(use.by_tile == ByTile{1830, 2958});
  CHECK(use.categories.values == std::array<Bytes, kCategoryCount>{3800 + 400 + 140, 250, 72, 50, 76});
  CHECK(use.roles[Role::weights] == 3800);
}

TEST_CASE("each stage pays for the stack, the runtime's code and the function that both call") {
  const Plan plan = make_plan(make_problem(TwoLayers().read()), {.devices = 2});
  REQUIRE(plan.stages.size() == 2);
  // control code + the runtime's + vertex code + state + exchange code + stack + weights + peak of the rest
  CHECK(plan.stages[0].memory.by_tile ==
        ByTile{14 + 10 + 150 + 24 + 200 + 1000 + 47, 14 + 10 + 100 + 32 + 200 + 500 + 60});
  CHECK(plan.stages[1].memory.by_tile ==
        ByTile{24 + 10 + 150 + 24 + 20 + 200 + 300 + 80, 20 + 10 + 30 + 200 + 2000 + 60});
  CHECK(plan.devices[0].device.memory == 4096);
}

TEST_CASE("layers share the function's temporary, but pass on only what one makes") {
  const Problem problem = make_problem(TwoLayers().read());
  std::vector<std::vector<OperationId>> layers;
  for (const Layer& layer : problem.layering.layers) layers.push_back(layer.operations);
  CHECK(memory_affinity(problem.profile, layers).at(1).bytes == 100 + 7);
  const std::vector<LayerPair> sent = layer_communication(problem.profile, layers);
  REQUIRE(sent.size() == 1);
  CHECK(sent[0].bytes == 100);
}

TEST_CASE("a loop multiplies the compiler's cycles") {
  const Profile profile = TwoLayers(R"(
    CREATE TABLE compilation_cycles_by_tile AS SELECT 0 id, x'85 8a 94' cycles_by_tile_rle;
    ALTER TABLE compute_sets ADD cycles_by_tile_ids DEFAULT x'80')")
                              .read();
  std::vector<double> cycles;
  for (const Operation& operation : profile.operations) cycles.push_back(operation.work.cycles);
  CHECK(cycles == std::vector<double>{20, 20, 0, 60, 20, 0});
}

TEST_CASE("neither times nor other sizes are invented") {
  const TwoLayers files;
  const Profile profile = files.read();
  CHECK(StageModel(profile).time_origin() == Origin::unavailable);
  CHECK(fails_with("no dimension batch", [&] { read_profile(files.profile(), {.dimensions = {{"batch", 2}}}); }));
}

TEST_CASE("either file, their folder and a saved copy give the same profile") {
  const TwoLayers files;
  const Profile profile = files.read();
  CHECK(read_profile(files.profile()) == profile);
  CHECK(read_profile(files.debug()) == profile);
  CHECK(decode_profile(encode_profile(profile), "saved").profile == profile);
}

TEST_CASE("the name that PopTorch gives in an ancestor names the operation") {
  nlohmann::json debug = two_layers_debug();
  debug["contexts"][0]["parentId"] = 9;
  debug["contexts"].push_back(
      {{"id", 9}, {"layer", "poptorch"}, {"name", 1}, {"op_name", "bert/layer/0/dense/MatMul"}});
  CHECK(TwoLayers("", debug).read().operations.front().scope == "bert/layer/0/dense");
}

TEST_CASE("what does not agree with the profile's own figures is reported") {
  CHECK(has_note(TwoLayers("UPDATE vars_info SET size_bytes = 501 WHERE var_id = 1").read(),
                 "always-live bytes of the variables differ from the profile's own on 1 of 2 tiles (tile 1: 2899"));
  CHECK(has_note(TwoLayers("UPDATE eq_class_step SET step_id_to = 7 WHERE eq_class_id = 2").read(),
                 "peak bytes of the variables differ from the profile's own on 2 of 2 tiles (tile 0: 120 against 80"));
  CHECK(has_note(TwoLayers("UPDATE version_info SET minor = 9").read(), "unknown schema version 3.9.0"));
  CHECK(has_note(TwoLayers("UPDATE memory_by_tile SET total_including_gaps = 5000 WHERE tile = 0").read(),
                 "gaps alone overflow 1 of 2 tiles"));
}

TEST_CASE("an unsupported or damaged profile is refused by name") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"UPDATE version_info SET major = 4", "unknown schema version 4.8.0"},
      {"DROP TABLE version_info", "not a Poplar profile"},
      {"DELETE FROM vars_info", R"("autoReport.outputLoweredVars":"true")"},
      {"DROP TABLE vars_info", "no lowered variables"},
      {"UPDATE target_info SET num_replicas = 2", "replicated profile (2 replicas)"},
      {"UPDATE target_info SET num_ipus = 2, num_tiles = 4", "multi-IPU"},
      {"UPDATE vertex_instances SET instances_by_tile = x'7f7f7ffe81'", "vertex_instances: a blob holds more than"},
      {"UPDATE vertex_instances SET instances_by_tile = x'8381'", "figures for 1 tiles, not 2"},
      {"UPDATE compute_sets SET var_ids_diff_rle = x'83ff'", "variable 127 is out of range"},
      {"UPDATE exchange_regions SET var_id = 21", "variable 21 is out of range"},
      {"UPDATE programs SET children = x'89' WHERE id = 2", "program 9 is out of range"},
      {"UPDATE programs SET debug_id = 77", "context 77 is out of range"},
      {"UPDATE vars_info SET tile = 2", "vars_info: the value 2 is out of range"},
      {"UPDATE vars_info SET size_bytes = -1", "the value -1 is out of range"},
      {"UPDATE vars_info SET equivalence_class = 8", "liveness class 8 is out of range"},
      {"UPDATE vars_info SET var_id = 1e15 WHERE var_id = 20", "is out of range"},
      {"UPDATE eq_class_step SET step_id_to = 10", "the value 10 is out of range"},
      {"UPDATE depth_first_steps SET parent_step_id = 3 WHERE id = 2", "step 2 does not follow its parent"},
      {"DELETE FROM memory_by_tile WHERE tile = 1", "no row for tile 1"},
  };
  for (const auto& [change, message] : cases) {
    const TwoLayers files(change);
    CHECK(fails_with(message, [&] { static_cast<void>(files.read()); }));
    CHECK(fails_with(files.folder.path().string(), [&] { static_cast<void>(files.read()); }));
  }
}

TEST_CASE("a cycle of contexts and a string out of range are clear errors") {
  nlohmann::json debug = two_layers_debug();
  debug["contexts"][0]["parentId"] = 2;
  CHECK(fails_with("form a cycle", [&] { static_cast<void>(TwoLayers("", debug).read()); }));
  debug = two_layers_debug();
  debug["contexts"][0]["name"] = 7;
  CHECK(fails_with("debug.cbor: string 7 is out of range", [&] { static_cast<void>(TwoLayers("", debug).read()); }));
}

TEST_CASE("without a whole debug.cbor there are totals, but no layers") {
  const TwoLayers files;
  const std::string whole(MappedFile(files.debug()).bytes());
  for (const std::size_t kept : {std::size_t{0}, whole.size() / 2, whole.size() - 1}) {
    files.folder.write("debug.cbor", whole.substr(0, kept));
    CHECK(fails_with("debug.cbor is cut off", [&] { make_problem(files.read()); }));
  }
  std::filesystem::remove(files.debug());
  const Profile profile = files.read();
  CHECK(StageModel(profile).memory(all_operations(profile)).by_tile == ByTile{1830, 2958});
  CHECK(fails_with("debug.cbor is missing", [&] { make_problem(profile); }));
}

}  // namespace
}  // namespace pipefit::testing
