#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "xla_module.h"

/// The input is a module's text and then its buffer assignment.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const std::size_t boundary = std::min(text.find("BufferAssignment:"), size);
  pipefit::fuzz::read_xla(text.substr(0, boundary), text.substr(boundary));
  return 0;
}
