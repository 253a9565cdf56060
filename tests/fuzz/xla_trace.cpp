#include <cstddef>
#include <cstdint>
#include <string_view>

#include "proto_mutator.h"
#include "xla_module.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace pipefit;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  if (xla::sniff_proto(bytes) != xla::ProtoKind::kTrace) return -1;
  fuzz::expect_only_refusals([&] {
    for (const xla::TracedModule& module : xla::modules_of_trace(bytes)) fuzz::read_xla_proto(module.hlo_proto);
  });
  return 0;
}
