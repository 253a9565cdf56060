#include "runtime/session/node_times.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "pipefit/core/file.h"
#include "runtime/session/pinned_graph.h"

namespace pipefit {

std::vector<double> read_node_times(const std::filesystem::path& profile, int nodes) {
  // The profile counts whole microseconds and rounds down.
  constexpr double kRounding = 0.5;
  std::vector<std::vector<double>> samples(nodes);
  std::vector<double> this_run(nodes);
  double unnamed = 0;
  for (const nlohmann::json& event : nlohmann::json::parse(MappedFile(profile).bytes())) {
    const std::string name = event.value("name", "");
    if (name == "model_run") {
      for (int node = 0; node < nodes; ++node) samples[node].push_back(std::exchange(this_run[node], 0));
      unnamed = 0;
    }
    if (!name.ends_with("_kernel_time")) continue;
    const double microseconds = event.value("dur", 0.0) + kRounding;
    const std::optional<NodePosition> position = position_of(name);
    if (!position || position->index < 0 || position->index >= nodes) {
      unnamed += microseconds;
    } else if (position->is_anchor) {
      this_run[position->index] += std::exchange(unnamed, 0);
    } else {
      // The time of If or Loop already includes the nodes of its body, which come before it.
      this_run[position->index] += std::max(microseconds, std::exchange(unnamed, 0));
    }
  }
  std::vector<double> seconds;
  for (std::vector<double>& runs : samples) {
    std::ranges::sort(runs);
    seconds.push_back(runs.empty() ? 0 : runs[(runs.size() - 1) / 2] * 1e-6);
  }
  return seconds;
}

}  // namespace pipefit
