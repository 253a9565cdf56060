#include "solve/graph/ideals.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <iterator>
#include <random>
#include <set>

namespace pipefit::graph_search {
namespace {

using UnitSet = std::vector<Unit>;

/// Deep and narrow, so that its ideals are few but span several words.
UnitGraph narrow_graph(std::size_t size, std::mt19937& random) {
  Precedence precedence(size);
  for (std::size_t unit = 4; unit < size; ++unit) {
    for (std::size_t back = 1; back <= 4; ++back) {
      if (back >= 3 || random() % 2 == 0) precedence.order(OperationId(unit - back), OperationId(unit));
    }
  }
  return contract(precedence);
}

std::set<UnitSet> grow_all_ideals(const UnitGraph& graph) {
  std::set<UnitSet> all{{}};
  for (std::vector<UnitSet> open{{}}; !open.empty();) {
    const UnitSet ideal = open.back();
    open.pop_back();
    std::vector<char> inside(graph.size());
    std::vector<char> blocked(graph.size());
    for (const Unit unit : ideal) inside[unit] = 1;
    for (Unit unit = 0; unit < graph.size(); ++unit) {
      if (inside[unit] != 0) continue;
      for (const Unit successor : graph.successors[unit]) blocked[successor] = 1;
      if (blocked[unit] != 0) continue;
      UnitSet larger = ideal;
      larger.insert(std::ranges::upper_bound(larger, unit), unit);
      if (all.insert(larger).second) open.push_back(larger);
    }
  }
  return all;
}

UnitSet units_of(const Ideals& ideals, std::size_t ideal, std::size_t size) {
  UnitSet units;
  for (Unit unit = 0; unit < size; ++unit) {
    if (ideals.holds(ideal, unit)) units.push_back(unit);
  }
  return units;
}

TEST_CASE("the ideals listed are exactly those in the windows, with their weights and inclusions") {
  std::mt19937 random(1);
  for (const std::size_t size : {64, 140}) {
    const UnitGraph graph = narrow_graph(size, random);
    std::vector<double> weights(size);
    for (double& weight : weights) weight = static_cast<double>(random() % 3);
    const auto weight_of = [&](const UnitSet& units) {
      return std::accumulate(units.begin(), units.end(), 0.0,
                             [&](double sum, Unit unit) { return sum + weights[unit]; });
    };
    const std::vector<Window> windows = {{120, 400}, {0, 3}, {50, 70}, {60, 75}};
    std::set<UnitSet> expected = grow_all_ideals(graph);
    std::erase_if(expected, [&](const UnitSet& units) {
      const double weight = weight_of(units);
      return std::ranges::none_of(windows,
                                  [&](Window window) { return window.low <= weight && weight <= window.high; });
    });

    const Ideals ideals = Ideals::within(graph, weights, windows, Deadline(60)).value();
    std::vector<UnitSet> listed;
    listed.reserve(ideals.size());
    for (std::size_t ideal = 0; ideal < ideals.size(); ++ideal) listed.push_back(units_of(ideals, ideal, size));
    CHECK(listed.size() == expected.size());
    CHECK(std::set(listed.begin(), listed.end()) == expected);
    CHECK(std::ranges::is_sorted(ideals.weights()));
    for (std::size_t outer = 0; outer < ideals.size(); ++outer) {
      REQUIRE(ideals.weights()[outer] == weight_of(listed[outer]));
      for (std::size_t inner = 0; inner < ideals.size(); ++inner) {
        REQUIRE(ideals.is_subset(inner, outer) == std::ranges::includes(listed[outer], listed[inner]));
      }
    }
  }
}

TEST_CASE("a cycle of colocation becomes one unit, and edges lead to higher numbers") {
  Precedence precedence(5);
  for (const auto& [from, to] : {std::pair{4, 1}, {1, 2}, {2, 3}, {3, 0}})
    precedence.order(OperationId(from), OperationId(to));
  precedence.colocate(OperationId(1), OperationId(3));
  CHECK(contract(precedence).unit_of == std::vector<Unit>{2, 1, 1, 1, 0});
}

}  // namespace
}  // namespace pipefit::graph_search
