#pragma once

#include <filesystem>
#include <memory>

#include "pipefit/core/callbacks.h"
#include "pipefit/core/error.h"
#include "pipefit/deployment.h"
#include "pipefit/solve/planner.h"

// The library in one header:
//
//     const pipefit::Model model("Llama-3.1-70B");
//     const pipefit::PlanResult result = evaluate(model, {.devices = 4, .presets = {pipefit::find_device("h100")}});

namespace pipefit {

struct ParsedModel;

/// A file or folder of any supported format, read once. Copies share it.
class Model {
 public:
  explicit Model(const std::filesystem::path& path, const Callbacks& callbacks = {});
  [[nodiscard]] const ParsedModel& parsed() const { return *parsed_; }

 private:
  std::shared_ptr<const ParsedModel> parsed_;
};

/// The plan for the model as the deployment runs it, as `pipefit plan` gives it. It changes neither.
PlanResult evaluate(const Model& model, const Deployment& deployment, const Callbacks& callbacks = {});

}  // namespace pipefit
