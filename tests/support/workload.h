#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "pipefit/read/read.h"
#include "support/files.h"

namespace pipefit::testing {

struct WorkloadNode {
  double time = 0;
  double host_time = 0;
  double cost = 0;
  int size = 0;
  int colour = -1;
  bool supported = true;
  bool backward = false;
};

/// A placement workload, written and read back as a user's file would be. A node's id is its index.
struct Workload {
  int accelerators = 2;
  int hosts = 0;
  int capacity = 1000;
  std::vector<WorkloadNode> nodes;
  std::vector<std::pair<int, int>> edges;

  [[nodiscard]] std::string json() const {
    std::string text = fmt::format(R"({{"maxSizePerFPGA": {}, "maxFPGAs": {}, "maxCPUs": {}, "nodes": [)", capacity,
                                   accelerators, hosts);
    for (std::size_t id = 0; id < nodes.size(); ++id) {
      const WorkloadNode& node = nodes[id];
      text += fmt::format(R"({}{{"id": {}, "supportedOnFpga": {}, "cpuLatency": {}, "fpgaLatency": {}, )"
                          R"("isBackwardNode": {}, "size": {}{}}})",
                          id > 0 ? ", " : "", id, node.supported, node.host_time, node.time, node.backward ? 1 : 0,
                          node.size, node.colour < 0 ? "" : fmt::format(R"(, "colorClass": {})", node.colour));
    }
    text += R"(], "edges": [)";
    for (const auto& [from, to] : edges) {
      text += fmt::format(R"({}{{"sourceId": {}, "destId": {}, "cost": {}}})", text.back() == '[' ? "" : ", ", from, to,
                          nodes[from].cost);
    }
    return text + "]}";
  }
};

inline Profile read_workload_text(const std::string& text) {
  const TemporaryFolder folder;
  return read_profile(folder.write("workload.json", text));
}

/// Visits every way to give each node one of `stages` stages such that no pair of `order` goes backwards.
inline void for_each_assignment(std::size_t nodes, int stages, const std::vector<std::pair<int, int>>& order,
                                const std::function<void(const std::vector<int>&)>& visit,
                                std::vector<int> chosen = {}) {
  const auto known = static_cast<int>(chosen.size());
  for (const auto& [from, to] : order) {
    if (from < known && to < known && chosen[from] > chosen[to]) return;
  }
  if (chosen.size() == nodes) {
    visit(chosen);
    return;
  }
  for (chosen.push_back(0); chosen.back() < stages; ++chosen.back()) {
    for_each_assignment(nodes, stages, order, visit, chosen);
  }
}

}  // namespace pipefit::testing
