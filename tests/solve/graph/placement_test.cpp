#include <doctest/doctest.h>

#include <algorithm>
#include <limits>
#include <random>

#include "pipefit/solve/graph_split.h"
#include "support/workload.h"

namespace pipefit::testing {
namespace {

constexpr double kNoSplit = std::numeric_limits<double>::infinity();

/// The largest load, straight from the paper's definition.
double largest_load(const Workload& workload, const std::vector<int>& stage_of, const std::vector<bool>& on_host) {
  std::vector<double> loads(on_host.size());
  std::vector<int> sizes(on_host.size());
  for (std::size_t id = 0; id < workload.nodes.size(); ++id) {
    const WorkloadNode& node = workload.nodes[id];
    const int stage = stage_of[id];
    loads[stage] += on_host[stage] ? node.host_time : node.time;
    sizes[stage] += node.size;
    if (!on_host[stage] && (!node.supported || sizes[stage] > workload.capacity)) return kNoSplit;
    unsigned payers = 0;
    for (const auto& [from, to] : workload.edges) {
      if (from == static_cast<int>(id) && stage_of[to] != stage) payers |= (1U << stage) | (1U << stage_of[to]);
    }
    for (std::size_t payer = 0; payer < loads.size(); ++payer) {
      if ((payers >> payer) % 2 == 1 && !on_host[payer]) loads[payer] += node.cost;
    }
  }
  return std::ranges::max(loads);
}

std::vector<std::pair<int, int>> required_order(const Workload& workload) {
  const auto& nodes = workload.nodes;
  const auto alone = [&](int id) {
    return nodes[id].colour < 0 ||
           std::ranges::none_of(
               nodes, [&](const WorkloadNode& other) { return !other.backward && other.colour == nodes[id].colour; });
  };
  std::vector<std::pair<int, int>> order;
  for (const auto& [from, to] : workload.edges) {
    if (!nodes[to].backward) order.emplace_back(from, to);
    if (nodes[from].backward && (alone(from) || alone(to))) order.emplace_back(to, from);
  }
  for (std::size_t one = 0; one < nodes.size(); ++one) {
    for (std::size_t other = 0; other < nodes.size(); ++other) {
      if (nodes[one].colour >= 0 && nodes[one].colour == nodes[other].colour) order.emplace_back(one, other);
    }
  }
  return order;
}

double least_load_by_brute_force(const Workload& workload) {
  std::vector<bool> on_host(workload.accelerators, false);
  on_host.resize(workload.accelerators + workload.hosts, true);
  std::vector<std::vector<bool>> arrangements;
  do {
    arrangements.push_back(on_host);
  } while (std::next_permutation(on_host.begin(), on_host.end()));
  double least = kNoSplit;
  for_each_assignment(workload.nodes.size(), workload.accelerators + workload.hosts, required_order(workload),
                      [&](const std::vector<int>& stage_of) {
                        for (const auto& hosts : arrangements)
                          least = std::min(least, largest_load(workload, stage_of, hosts));
                      });
  return least;
}

struct Solved {
  GraphSplit split;
  double load = 0;
};

/// Solves it, and checks that the split is a legal one.
Solved solve_placement(const Workload& workload, double time_limit = 0) {
  const Profile profile = read_workload_text(workload.json());
  const GraphSplitRequest request{.devices = std::vector(workload.accelerators, Device{.memory = workload.capacity}),
                                  .host_devices = workload.hosts,
                                  .use_every_device = false,
                                  .time_limit = time_limit};
  const GraphSplit split = split_graph(StageModel(profile), Layering{}, request);
  std::vector<int> stage_of(workload.nodes.size(), -1);
  std::vector<bool> on_host;
  std::size_t placed = 0;
  for (const GraphStage& stage : split.stages) {
    for (const OperationId id : stage.operations)
      stage_of[profile.operations[id].node_id] = static_cast<int>(on_host.size());
    on_host.push_back(stage.host);
    placed += stage.operations.size();
  }
  REQUIRE(placed == workload.nodes.size());
  REQUIRE(std::ranges::min(stage_of) == 0);
  CHECK(std::count(on_host.begin(), on_host.end(), true) <= workload.hosts);
  CHECK(std::count(on_host.begin(), on_host.end(), false) <= workload.accelerators);
  CHECK(std::ranges::all_of(required_order(workload),
                            [&](auto pair) { return stage_of[pair.first] <= stage_of[pair.second]; }));
  return {split, largest_load(workload, stage_of, on_host)};
}

Workload random_workload(std::mt19937& random) {
  const auto below = [&](unsigned bound) { return static_cast<int>(random() % bound); };
  Workload workload{.accelerators = 1 + below(3), .capacity = below(2) == 0 ? 1000 : 6 + below(14)};
  workload.hosts = below(5 - workload.accelerators) % 3;
  const int size = 2 + below(5);
  const int first_backward = below(2) == 0 ? size : 1 + below(size);
  for (int id = 0; id < size; ++id) {
    const bool idle = below(3) == 0;
    workload.nodes.push_back({.time = idle ? 0 : below(40) / 4.0,
                              .host_time = idle ? 0 : below(80) / 4.0,
                              .cost = below(12) / 4.0,
                              .size = below(8),
                              .colour = below(3) == 0 ? below(2) : -1,
                              .supported = workload.hosts == 0 || below(10) != 0,
                              .backward = id >= first_backward});
    for (int from = 0; from < id; ++from) {
      if (below(5) < 2) workload.edges.emplace_back(from, id);
    }
  }
  return workload;
}

TEST_CASE("the least load of small random workloads equals that of brute force") {
  std::mt19937 random(7);
  int without_a_fit = 0;
  for (int trial = 0; trial < 300; ++trial) {
    const Workload workload = random_workload(random);
    INFO(workload.json());
    const Solved solved = solve_placement(workload);
    REQUIRE(solved.load == least_load_by_brute_force(workload));
    CHECK(solved.split.optimal == (solved.load < kNoSplit));
    without_a_fit += solved.load == kNoSplit ? 1 : 0;
  }
  CHECK(without_a_fit > 0);
}

TEST_CASE("parallel branches are split better than any cut of the file's order") {
  // In order the cuts give 3 | 7, 6 | 4 or 8 | 2.
  const Workload workload{.nodes = {{.time = 3}, {.time = 3}, {.time = 2}, {.time = 2}}, .edges = {{0, 1}, {2, 3}}};
  CHECK(solve_placement(workload).load == 5);
}

TEST_CASE("an idle leaf leaves its neighbour when they do not fit together") {
  const Workload workload{.capacity = 10, .nodes = {{.time = 4, .cost = 1, .size = 8}, {.size = 8}}, .edges = {{0, 1}}};
  CHECK(solve_placement(workload).load == 5);
}

TEST_CASE("a stopped search gives a legal split and a bound below the optimum") {
  // Independent nodes of 2, 4, ... 60 and one of 1 share 931 at best as 465 and 466, and have 2^31 ideals.
  Workload workload{.nodes = {{.time = 1}}};
  for (int half = 1; half <= 30; ++half) workload.nodes.push_back({.time = 2.0 * half});
  const Solved solved = solve_placement(workload, 0.01);
  CHECK_FALSE(solved.split.optimal);
  CHECK(solved.load >= 466);
  CHECK(solved.load < 500);
  CHECK(solved.split.lower_bound.value() == doctest::Approx(465.5));
}

TEST_CASE("a node that only a CPU can run needs a CPU") {
  CHECK(fails_with("there is no CPU", [] { solve_placement({.nodes = {{.supported = false}}}); }));
}

}  // namespace
}  // namespace pipefit::testing
