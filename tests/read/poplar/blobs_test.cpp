#include "read/poplar/blobs.h"

#include <doctest/doctest.h>

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "read/poplar/cbor.h"
#include "support/files.h"

namespace pipefit::poplar {
namespace {

using Numbers = std::vector<std::uint32_t>;
using testing::fails_with;

std::string varint(std::uint64_t value) {
  std::string bytes(1, static_cast<char>(value % 128 + 128));
  while ((value /= 128) != 0) bytes.insert(0, 1, static_cast<char>(value % 128));
  return bytes;
}

TEST_CASE("blobs of a real profile decode") {
  CHECK(decode_varints("\x80\x07\x98", 2) == Numbers{0, 920});
  Numbers one_tile(1472);
  one_tile[0] = 4;
  CHECK(decode_runs("\x83\x84\x16\xfe\x80", 1472) == one_tile);
  CHECK(decode_differences("\x85\x02\xec\x81", 2) == Numbers{364, 365});
  CHECK(decode_runs("", 0).empty());
}

TEST_CASE("a damaged blob is a clear error") {
  CHECK(fails_with("cut off", [] { decode_varints("\x80\x07", 9); }));
  CHECK(fails_with("cut off", [] { decode_runs("\x85\x81", 9); }));
  CHECK(fails_with("cut off", [] { decode_runs("\x84", 9); }));
  CHECK(fails_with("over 32 bits", [] { decode_varints(varint(1ULL << 32U), 9); }));
  CHECK(fails_with("more than the 1472 numbers", [] { decode_runs(varint(4'000'000'000) + varint(1), 1472); }));
  CHECK(fails_with("more than the 1 numbers", [] { decode_varints("\x80\x80", 1); }));
  CHECK(fails_with("add up", [] { decode_differences(varint(4) + varint(1ULL << 31U), 9); }));
}

TEST_CASE("random runs decode to what was encoded, and no longer list fits their limit") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    Numbers numbers;
    std::string blob;
    for (int run = 0; run < 5; ++run) {
      const std::uint64_t length = 1 + (random() % 6);
      const bool repeats = random() % 2 == 0;
      blob += varint((2 * length) + (repeats ? 0 : 1));
      for (std::uint64_t index = 0; index < length; ++index) {
        const bool is_written = index == 0 || !repeats;
        numbers.push_back(is_written ? static_cast<std::uint32_t>(random() >> (random() % 32)) : numbers.back());
        if (is_written) blob += varint(numbers.back());
      }
    }
    REQUIRE(decode_runs(blob, numbers.size()) == numbers);
    REQUIRE(fails_with("more than", [&] { decode_runs(blob, numbers.size() - 1); }));
    REQUIRE(fails_with("cut off", [&] { decode_runs(blob.substr(0, blob.size() - 1), numbers.size()); }));
  }
}

TEST_CASE("CBOR items of RFC 8949's appendix are skipped whole") {
  using namespace std::string_literals;
  for (const std::string& item : {"\x1b\0\0\0\xe8\xd4\xa5\x10\0"s, "\x38\x63"s, "\xfb\x3f\xf1\x99\x99\x99\x99\x99\x9a"s,
                                  "\xf6"s, "\xc1\x1a\x51\x4b\x67\xb0"s, "\x5f\x42\x01\x02\x43\x03\x04\x05\xff"s,
                                  "\xbf\x61\x61\x01\x61\x62\x9f\x02\x03\xff\xff"s}) {
    const std::string followed = item + "!";
    CborCursor cursor(followed);
    cursor.skip();
    CHECK(cursor.rest() == "!");
    CHECK(fails_with("cut off", [&] { CborCursor(item.substr(0, item.size() - 1)).skip(); }));
  }
  CHECK(CborCursor("\177\145strea\144ming\377").read_text() == "streaming");
  CHECK(fails_with("nests deeper", [] { CborCursor(std::string(100'000, '\x81')).skip(); }));
}

}  // namespace
}  // namespace pipefit::poplar
