#pragma once

#include <cstdlib>
#include <string_view>

#include "pipefit/core/error.h"
#include "profile/heap/layout.h"
#include "read/xla/build_profile.h"
#include "read/xla/hlo_text.h"
#include "read/xla/malformed.h"

namespace pipefit::fuzz {

inline void require(bool holds) {
  if (!holds) std::abort();
}

/// What the rest of pipefit takes for granted of any profile.
inline void check_profile(const Profile& profile) {
  const DataFlow flow(profile);
  for (const OperationId id : profile.operations.ids()) {
    for (const VariableId input : profile.operations[id].inputs) {
      require(!flow.producer(input).valid() || flow.producer(input) < id);
    }
  }
  for (const Variable& variable : profile.variables) {
    require(variable.bytes >= 0 && variable.space < profile.spaces.size());
    for (const StepRange range : variable.live) require(range.begin <= range.end);
  }
  std::vector<OperationId> later_half;
  for (std::size_t index = profile.operations.size() / 2; index < profile.operations.size(); ++index) {
    later_half.emplace_back(index);
  }
  require(heap::lay_out(profile, flow, later_half, false, 0).total() >= 0);
}

/// Any other exception is a fault.
template <typename Read>
void expect_only_refusals(const Read& read) {
  try {
    read();
  } catch (const xla::Malformed& fault) {
    require(*fault.what() != '\0');
  } catch (const Error& error) {
    require(*error.what() != '\0');
  }
}

/// Any text gives a sound profile or is refused. An empty `assignment` is none.
inline void read_xla(std::string_view module, std::string_view assignment) {
  expect_only_refusals([&] {
    xla::Compiled compiled{.module = xla::parse_hlo_text(module)};
    if (!assignment.empty()) {
      compiled.assignment = xla::parse_assignment_text(assignment);
      xla::check_is_whole(*compiled.assignment, assignment, compiled.module);
    }
    check_profile(xla::build_profile(compiled).profile);
  });
}

inline void read_xla_proto(std::string_view bytes) {
  expect_only_refusals([&] { check_profile(xla::build_profile(xla::parse_hlo_proto(bytes)).profile); });
}

}  // namespace pipefit::fuzz
