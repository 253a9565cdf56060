#include <doctest/doctest.h>

#include <string>

#include "pipefit/profile/data_flow.h"
#include "support/workload.h"

namespace pipefit::testing {
namespace {

Workload three_nodes() {
  return {.accelerators = 3,
          .hosts = 1,
          .capacity = 500,
          .nodes = {{.time = 2, .host_time = 20, .size = 7, .colour = 5, .backward = true},
                    {.time = 1.5, .host_time = 9, .cost = 0.25, .supported = false},
                    {.time = 1, .host_time = 10, .cost = 0.5, .size = 100, .colour = 5}},
          .edges = {{2, 1}, {1, 0}, {2, 0}}};
}

bool refuses_edit(const std::string& from, const std::string& to, std::string_view message) {
  std::string text = three_nodes().json();
  text.replace(text.find(from), from.size(), to);
  return fails_with(message, [&] { read_workload_text(text); });
}

TEST_CASE("a workload's nodes are read in data-flow order with their times, sizes and rules") {
  const Profile profile = read_workload_text(three_nodes().json());
  CHECK(profile.target.devices == 3);
  CHECK(profile.target.host_devices == 1);
  CHECK(profile.target.bytes_per_tile == 500);
  REQUIRE(profile.operations.size() == 3);
  const Operation& first = profile.operations[OperationId(0)];
  const Operation& last = profile.operations[OperationId(2)];
  CHECK(first.node_id == 2);
  CHECK(first.work == Work{.time = 1, .host_time = 10});
  CHECK(profile.variables[first.inputs.at(0)].bytes == 100);
  CHECK(profile.variables[first.outputs.at(0)].transfer_time == 0.5);
  CHECK(DataFlow(profile).consumers(first.outputs.at(0)).size() == 2);
  CHECK(profile.operations[OperationId(1)].host_only);
  CHECK(last.phase == Phase::backward);
  CHECK(last.colocation == first.colocation);
  CHECK(last.forward == OperationId(0));
}

TEST_CASE("a byte order mark and Windows line ends change nothing") {
  const std::string text = three_nodes().json();
  CHECK(read_workload_text("\xEF\xBB\xBF\r\n" + text + "\r\n") == read_workload_text(text));
}

TEST_CASE("a damaged workload is refused with its place and cause") {
  CHECK(refuses_edit("]}", "", "is not valid JSON"));
  CHECK(refuses_edit(R"("fpgaLatency": 1.5)", R"("fpgaLatency": -1)", R"(nodes[1] has a "fpgaLatency")"));
  CHECK(refuses_edit(R"("cpuLatency": 9)", R"("latency": 9)", R"(nodes[1] has no "cpuLatency")"));
  CHECK(refuses_edit(R"("id": 1)", R"("id": 0)", "two nodes with id 0"));
  CHECK(refuses_edit(R"("id": 1)", R"("id": "one")", "not a whole number"));
  CHECK(refuses_edit(R"("destId": 1)", R"("destId": 8)", "edges[0] has destId 8"));
  CHECK(refuses_edit(R"("destId": 1)", R"("destId": 2)", "cycle through node 2"));
  CHECK(refuses_edit(R"("cost": 0.5)", R"("cost": 3)", "another edge from node 2"));
  CHECK(refuses_edit(R"("sourceId": 2)", R"("sourceId": 0)", "backward node to a forward node"));
  CHECK(refuses_edit(R"("maxFPGAs": 3)", R"("maxFPGAs": 1e9)", "from 0 to 4096"));
  CHECK(refuses_edit(R"("size": 7)", R"("size": 1e300)", R"(nodes[0] has a "size")"));
  CHECK(fails_with("has no nodes", [] { read_workload_text(Workload{}.json()); }));
}

}  // namespace
}  // namespace pipefit::testing
