#include <doctest/doctest.h>

#include <optional>
#include <string>
#include <vector>

#include "pipefit/popliner/analysis.h"
#include "pipefit/popliner/command.h"
#include "support/poplar_profile.h"

namespace pipefit::popliner {
namespace {

using testing::TwoLayers;

TEST_CASE("the breakdowns leave out what PopLiner leaves out") {
  const Profile profile = TwoLayers().read();
  Analysis analysis(profile);
  CHECK(analysis.operation_breakdown(',') ==
        "Layer,Note,Full name,Vertex state,Vertex code,Exchange code,Control code,Variables,\n"
        "\n0,,Layer0/MatMul,48,200,0,8,1600\n"
        "0,deduced_from_input_names,Call(2),8,50,0,16,7\n"
        "\nNone,0_input_layers,Norm,8,50,0,16,0\n"
        "\n1,,Layer1/MatMul,16,100,50,12,2440\n"
        "1,deduced_from_input_names,Call(3),8,50,0,16,7\n"
        "\nNone,0_input_layers,Norm,8,50,0,16,0\n");
  CHECK(analysis.layer_breakdown(',') ==
        "Name,Vertex state,Vertex code,Exchange code,Control code,Variables,Total (MB),\n"
        "None,8,50,0,16,0,0\n0,56,250,0,24,1607,0\n1,24,150,50,28,2440,0\n\n");
  const StageBytes second = analysis.memory(2, 2);
  CHECK(second.by_tile[static_cast<std::size_t>(Category::variables)] == std::vector<Bytes>{380, 2060});
  CHECK(second.by_tile[static_cast<std::size_t>(Category::exchange_code)] == std::vector<Bytes>{20, 30});
}

TEST_CASE("the search fits at the fullest tile's bytes and not one below") {
  const Profile profile = TwoLayers().read();
  Analysis analysis(profile);
  const Solution solution = analysis.solve(2, 2102);
  CHECK(solution.proportion == 1.0);
  REQUIRE(solution.splits.size() == 2);
  CHECK(solution.splits[0].last_layer == 1);
  CHECK(solution.splits[0].memory.fullest_tile == 24 + 150 + 12 + 1000 + 47);
  CHECK(solution.splits[1].memory.fullest_tile == 30 + 12 + 2000 + 60);
  CHECK_FALSE(analysis.solve(2, 2101).proportion);
  CHECK_FALSE(analysis.solve(1, 2102).proportion);
  CHECK(analysis.solve(16, 638'976).splits.size() == 1);
}

TEST_CASE("the two matrices hold shared bytes, and bytes that pass from row to column") {
  const Profile profile = TwoLayers().read();
  const Analysis analysis(profile);
  CHECK(analysis.memory_affinity() ==
        "Layer:  None \t0 \t0 \t0 \t\nLayer:  0 \t0 \t1607 \t107 \t\nLayer:  1 \t0 \t107 \t2492 \t\n");
  CHECK(analysis.interlayer_communication() ==
        "Layer:  None \t0 \t0 \t0 \t\nLayer:  0 \t0 \t0 \t100 \t\nLayer:  1 \t0 \t0 \t0 \t\n");
}

TEST_CASE("layers come in the order of their steps, or of their numbers") {
  nlohmann::json debug = testing::two_layers_debug();
  debug["stringTable"][0] = "Layer10/MatMul";
  debug["stringTable"][3] = "Layer9/MatMul";
  const Profile profile = TwoLayers("", debug).read();
  CHECK(deduce_layers(profile).layers == std::vector<LayerName>{std::nullopt, "10", "0", "9", "1"});
  CHECK(deduce_layers(profile, {.order = LayerOrder::natural}).layers ==
        std::vector<LayerName>{std::nullopt, "0", "1", "9", "10"});
}

TEST_CASE("a saved file gives the same output, and a pickle is refused") {
  const TwoLayers files;
  const std::string saved = files.folder.path() / "saved";
  Arguments arguments{.profile = files.profile(),
                      .debug = files.debug(),
                      .save_to_file = saved,
                      .operation_breakdown = true,
                      .memory_totals = true,
                      .solve = true};
  const std::string direct = run(arguments);
  CHECK(direct.find("Always live\t1750\t2898\nNot-always live\t80\t60\n") != std::string::npos);

  arguments.save_to_file = files.profile();
  CHECK(testing::fails_with("would overwrite", [&] { run(arguments); }));
  arguments.profile = saved;
  arguments.debug = arguments.save_to_file = "";
  arguments.load_from_file = true;
  CHECK(run(arguments) == direct);

  files.folder.write("saved", "\x80\x04\x95");
  CHECK(testing::fails_with("is a Python pickle", [&] { run(arguments); }));
}

}  // namespace
}  // namespace pipefit::popliner
