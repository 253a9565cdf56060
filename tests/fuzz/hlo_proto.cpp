#include <cstddef>
#include <cstdint>
#include <string_view>

#include "proto_mutator.h"
#include "xla_module.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  pipefit::fuzz::read_xla_proto({reinterpret_cast<const char*>(data), size});
  return 0;
}
