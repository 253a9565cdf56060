#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <string_view>

#include "pipefit/core/file.h"
#include "pipefit/read/read.h"
#include "support/files.h"

namespace pipefit::testing {

/// The fuzzer's seeds are small modules written by hand, so their sizes can be worked out by hand.
inline std::string seed(const std::string& name, const std::string& target = "hlo_text") {
  return std::string(MappedFile(source_path("tests/fuzz/seeds/" + target + "/" + name + ".txt")).bytes());
}

inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  REQUIRE(text.find(from) != std::string::npos);
  for (std::size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

inline std::string entry(const std::string& instructions, const std::string& before = "") {
  return "HloModule m, is_scheduled=true\n" + before + "ENTRY main {\n" + instructions + "\n}\n";
}

inline Profile read_hlo(std::string_view text) { return read_profile(TemporaryFolder().write("module.txt", text)); }

inline Bytes figure(const Profile& profile, std::string_view name) {
  const auto found = std::ranges::find(profile.figures, name, &Figure::name);
  REQUIRE(found != profile.figures.end());
  return found->bytes;
}

inline const Variable& variable_named(const Profile& profile, std::string_view name) {
  const auto found = std::ranges::find(profile.variables, name, &Variable::name);
  REQUIRE_MESSAGE(found != profile.variables.end(), name);
  return *found;
}

inline OperationId operation_named(const Profile& profile, std::string_view name) {
  const auto found = std::ranges::find(profile.operations, name, &Operation::name);
  REQUIRE_MESSAGE(found != profile.operations.end(), name);
  return OperationId(found - profile.operations.begin());
}

inline bool has_note(const Profile& profile, std::string_view words) {
  return std::ranges::any_of(profile.notes, [&](const std::string& note) { return note.find(words) != note.npos; });
}

}  // namespace pipefit::testing
