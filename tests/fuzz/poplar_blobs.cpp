#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "pipefit/core/error.h"
#include "read/poplar/blobs.h"
#include "read/poplar/cbor.h"

namespace {

/// Any failure but an Error is a fault.
template <typename Decode>
void expect_only_errors(Decode decode) {
  try {
    decode();
  } catch (const pipefit::Error& error) {
    if (std::string_view(error.what()).empty()) std::abort();
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace poplar = pipefit::poplar;
  constexpr std::size_t kTiles = 1472;
  const std::string_view blob(reinterpret_cast<const char*>(data), size);
  for (const auto decode : {poplar::decode_varints, poplar::decode_runs, poplar::decode_differences}) {
    expect_only_errors([&] {
      const auto numbers = decode(blob, kTiles);
      if (numbers.size() > kTiles) std::abort();
      if (decode == poplar::decode_differences && !std::ranges::is_sorted(numbers)) std::abort();
    });
  }
  expect_only_errors([&] { poplar::CborCursor(blob).skip(); });
  expect_only_errors([&] { poplar::CborCursor(blob).read_text(); });
  return 0;
}
