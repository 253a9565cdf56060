#pragma once

#include <fmt/format.h>

#include "backend/backend.h"

namespace pipefit::backend {

/// Reads a compiled program, whose sizes no dimension can change. `kind` is for that message: "an XLA program".
inline SizedModel read_compiled(const ParsedModel& model, const Request& request, std::string_view kind,
                                const std::string& module = {}) {
  if (const Dimensions& dimensions = request.deployment.dimensions; !dimensions.empty()) {
    throw FixedSizeError(fmt::format("{} has no dimension {}: {} has the sizes that it was compiled with", model.name,
                                     dimensions.begin()->first, kind),
                         "leave the dimension out, or compile again at that size");
  }
  return std::get<ModuleReader>(model.content)(module);
}

}  // namespace pipefit::backend
