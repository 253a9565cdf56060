#include "pipefit/output/saved_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/command_files.h"
#include "core/text_file.h"
#include "pipefit/core/error.h"
#include "pipefit/core/text.h"
#include "pipefit/solve/validate.h"
#include "plan/compare.h"
#include "plan/planner.h"

namespace pipefit {
namespace {

constexpr int kPlanVersion = 1;
constexpr Bytes kLargestPlan = Bytes{256} << 20;

[[noreturn]] void refuse_plan(const std::string& path, std::string_view cause) {
  throw Error(fmt::format("{} {}", path, cause), in_words({"make_plan_again"}));
}

nlohmann::json parse_plan(const std::filesystem::path& file, const std::string& path) {
  nlohmann::json document = read_json(
      read_file_or_pipe(file, kLargestPlan),
      {path, "a plan", kLargestPlan, in_words({"make_plan_again"}), "is not whole JSON, so it is not a saved plan"});
  if (!document.contains("version") || !document.contains("stages")) refuse_plan(path, "is not a saved plan");
  if (document["version"] != kPlanVersion) {
    throw Error(fmt::format("{} is a plan of version {}, and this pipefit reads version {}", path,
                            document["version"].dump(), kPlanVersion),
                "use a newer pipefit, or make the plan again");
  }
  return document;
}

/// The layers in each stage.
std::vector<int> layer_counts(const SavedPlan& saved, const Layering& layering) {
  const auto index_of = [&](const std::string& name) {
    const auto found = std::ranges::find(layering.layers, name, &Layer::name);
    if (found == layering.layers.end())
      refuse_plan(saved.path, fmt::format("names a layer '{}' that the model lacks", name));
    return static_cast<int>(found - layering.layers.begin());
  };
  std::vector<int> counts;
  int next = 0;
  for (const SavedPlan::Stage& stage : saved.stages) {
    const int end = index_of(stage.layer_to) + 1;
    if (index_of(stage.layer_from) != next || end <= next) {
      refuse_plan(saved.path, fmt::format("has a gap or an overlap at stage {}", counts.size()));
    }
    counts.push_back(end - std::exchange(next, end));
  }
  if (next != std::ssize(layering.layers)) refuse_plan(saved.path, "ends before the model's last layer");
  return counts;
}

Plan cost_operation_ranges(const SavedPlan& saved, const Problem& problem, const PlanOptions& options) {
  const Profile& profile = problem.profile;
  std::vector<Stage> stages;
  std::vector<Device> devices;
  std::size_t listed = 0;
  for (const SavedPlan::Stage& stage : saved.stages) {
    stages.push_back({.device = static_cast<int>(stages.size())});
    for (const auto& [begin, end] : stage.operation_ranges) {
      listed += end - begin;
      if (begin >= end || end > profile.operations.size() || listed > profile.operations.size()) {
        refuse_plan(saved.path,
                    "lists operations that the model lacks; a plan cut by operation keeps its training options");
      }
      for (std::size_t index = begin; index < end; ++index) stages.back().operations.emplace_back(index);
    }
    if (!is_workload(problem)) continue;
    const auto memory = options.memory.empty() ? profile.target.bytes_per_tile : options.memory.front();
    devices.push_back(stage.host ? Device{.name = "cpu", .host = true} : Device{.memory = memory});
  }
  if (const auto fault = find_assignment_fault(profile, stages))
    refuse_plan(saved.path, "does not suit the model: " + *fault);
  Plan plan = Planner(problem).cost(options, std::move(stages), devices);
  plan.granularity = Granularity::operation;
  return plan;
}

}  // namespace

SavedPlan read_saved_plan(const std::filesystem::path& path) {
  SavedPlan saved{.path = path == "-" ? "stdin" : path.string()};
  const nlohmann::json document = parse_plan(path, saved.path);
  const auto read = [&](const std::string& field, auto& value) {
    try {
      document.at(nlohmann::json::json_pointer(field)).get_to(value);
    } catch (const nlohmann::json::exception& error) {
      refuse_plan(saved.path, fmt::format("is not a whole plan: at {}, {}", field, json_fault(error)));
    }
  };
  read("/model/name", saved.model_name);
  read("/model/fingerprint", saved.fingerprint);
  read("/dimensions", saved.dimensions);
  read("/options", saved.settings);
  for (const nlohmann::json& entry : document.at("stages")) {
    const std::string field = fmt::format("/stages/{}/", saved.stages.size());
    SavedPlan::Stage& stage = saved.stages.emplace_back();
    std::string device;
    if (entry.contains("device")) read(field + "device", device);
    stage.host = device == "cpu";
    read(field + "layer_from", stage.layer_from);
    read(field + "layer_to", stage.layer_to);
    if (entry.contains("operation_ranges")) read(field + "operation_ranges", stage.operation_ranges);
  }
  if (saved.stages.empty()) refuse_plan(saved.path, "has no stages");
  return saved;
}

void check_same_model(const SavedPlan& saved, const Profile& profile) {
  if (saved.fingerprint == profile.fingerprint) return;
  throw Error(fmt::format("{} was made for another model, {} (fingerprint {}), and this is {} (fingerprint {})",
                          saved.path, saved.model_name, saved.fingerprint, profile.name, profile.fingerprint),
              in_words({"make_plan_again"}));
}

PlanResult plan_as_saved(const SavedPlan& saved, Problem problem, PlanOptions options, bool compare) {
  check_same_model(saved, problem.profile);
  if (saved.stages.front().operation_ranges.empty()) {
    options.split = layer_counts(saved, problem.layering);
    return plan_with_advice(std::move(problem), options, compare);
  }
  Plan plan = cost_operation_ranges(saved, problem, options);
  PlanResult result{.problem = std::move(problem), .options = std::move(options), .plan = std::move(plan)};
  if (!result.plan.fits) result.coded_advice.push_back({"saved_split_does_not_fit"});
  return result;
}

}  // namespace pipefit
