#pragma once

#include <fmt/format.h>
#include <onnx/defs/parser.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>

#include "pipefit/graph/model.h"
#include "pipefit/graph/shapes.h"
#include "pipefit/read/onnx.h"

namespace pipefit::testing {

/// A model from a graph, and any local functions, in ONNX's text syntax.
inline onnx::ModelProto parse_onnx(std::string_view text, int opset = 21) {
  const std::string whole =
      fmt::format(R"(<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1, "local": 1]> {})", opset, text);
  onnx::ModelProto proto;
  const auto status = onnx::OnnxParser::Parse(proto, whole.c_str());
  if (!status.IsOK()) throw std::invalid_argument(status.ErrorMessage());
  return proto;
}

/// The type of the tensor `y`, as in "float32[2, 3]".
inline std::string type_of_y(std::string_view text, const Dimensions& dimensions = {}, int opset = 21) {
  const graph::Model model(parse_onnx(text, opset));
  return graph::to_string(graph::infer_shapes(model, dimensions).at("y"));
}

inline Profile profile_text(std::string_view text, const Dimensions& dimensions = {}) {
  return profile_model(graph::Model(parse_onnx(text)), dimensions);
}

inline const Variable& variable_named(const Profile& profile, std::string_view name) {
  const auto found = std::ranges::find(profile.variables, name, &Variable::name);
  if (found == profile.variables.end()) throw std::invalid_argument(fmt::format("no variable {}", name));
  return *found;
}

inline Bytes bytes_in_role(const Profile& profile, Role role) {
  Bytes total = 0;
  for (const Variable& variable : profile.variables) total += variable.role == role ? variable.bytes : 0;
  return total;
}

inline bool has_note(const Profile& profile, std::string_view text) {
  return std::ranges::any_of(profile.notes,
                             [&](const std::string& note) { return note.find(text) != std::string::npos; });
}

}  // namespace pipefit::testing
