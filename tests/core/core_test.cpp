#include <doctest/doctest.h>

#include <filesystem>
#include <iterator>
#include <limits>
#include <random>

#include "core/command_files.h"
#include "core/escape.h"
#include "pipefit/core/bytes.h"
#include "pipefit/core/file.h"
#include "pipefit/core/regex.h"
#include "pipefit/core/text.h"
#include "support/files.h"

namespace pipefit::testing {

TEST_CASE("sizes are read as people type them") {
  CHECK(parse_size("638976") == 638'976);
  CHECK(parse_size("624KiB") == 638'976);
  CHECK(parse_size("24GB") == 24'000'000'000);
  CHECK(parse_size(" 23.5 gib ") == 25'232'932'864);
  CHECK(parse_size("8e9") == 8'000'000'000);
}

TEST_CASE("a size that is ambiguous, negative or too large is refused") {
  CHECK(fails_with("24GB", [] { parse_size("24G"); }));
  CHECK(fails_with("above the limit", [] { parse_size("1e30"); }));
  for (const char* text : {"", "GB", "-1", "1.5", "nan", "inf", "12 parsecs", "1 2"}) {
    CHECK(fails_with("is not a size", [&] { parse_size(text); }));
  }
}

TEST_CASE("a size rounded up can be typed back as a limit that holds it") {
  CHECK(format_bytes(1536) == "1.50 KiB");
  CHECK(format_bytes((1 << 20) - 1) == "1.00 MiB");
  std::mt19937_64 random(1);
  for (int round = 0; round < 2000; ++round) {
    const auto bytes = static_cast<Bytes>(random() >> (14 + (round % 50)));
    const Bytes typed = parse_size(format_bytes_up(bytes));
    CHECK((typed >= bytes && typed <= bytes + (bytes / 90) + 1));
  }
}

TEST_CASE("arithmetic on sizes refuses to overflow") {
  CHECK(fails_with("overflows", [] { checked_multiply(Bytes{1} << 32, Bytes{1} << 31); }));
  CHECK(fails_with("overflows", [] { checked_add(std::numeric_limits<Bytes>::max(), 1); }));
}

TEST_CASE("an output file changes only when it is committed") {
  const TemporaryFolder folder;
  const auto path = folder.write("result", "old");
  {
    AtomicFile abandoned(path);
    abandoned.write("new");
  }
  CHECK(MappedFile(path).bytes() == "old");
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
  write_file(path, "new");
  CHECK(MappedFile(path).bytes() == "new");
}

TEST_CASE("writing through a symbolic link keeps the link") {
  const TemporaryFolder folder;
  const auto target = folder.write("target", "old");
  std::filesystem::create_symlink(target, folder.path() / "link");
  write_file(folder.path() / "link", "new");
  CHECK(MappedFile(target).bytes() == "new");
}

TEST_CASE("only a command is kept from replacing what it read, whichever comes first") {
  const TemporaryFolder folder;
  const auto input = folder.write("input", "old");
  const auto output = folder.write("output", "old");
  std::filesystem::create_hard_link(input, folder.path() / "link");
  {
    const CommandFiles command;
    CHECK(MappedFile(input).bytes() == "old");
    CHECK(fails_with("would overwrite", [&] { write_file(folder.path() / "link", "new"); }));
    CHECK(fails_with("would overwrite", [&] { declare_output(folder.path() / "." / "input"); }));
    declare_output(output);
    CHECK(fails_with("two results", [&] { declare_output(folder.path() / "." / "output"); }));
    CHECK(fails_with("would overwrite", [&] { const MappedFile file(output); }));
  }
  write_file(input, "new");
  CHECK(MappedFile(input).bytes() == "new");
}

TEST_CASE("a file that cannot be read or written is named") {
  const TemporaryFolder folder;
  CHECK(fails_with("absent", [&] { const MappedFile file(folder.path() / "absent"); }));
  CHECK(fails_with("nowhere", [&] { write_file(folder.path() / "nowhere" / "file", ""); }));
}

TEST_CASE("patterns have Python's syntax, and neither a bad one nor a runaway one gets through") {
  CHECK(Regex(R"(layer\.(?P<index>\d+))").search("encoder/layer.12/x")->at(1) == "12");
  CHECK_FALSE(Regex("^x").search("ax"));
  CHECK(fails_with("(", [] { const Regex regex("("); }));
  CHECK(fails_with("(a+)+$", [] { static_cast<void>(Regex("(a+)+$").search(std::string(64, 'a') + "b")); }));
}

TEST_CASE("control characters in a name are spelled out") { CHECK(printable("a\x1b[0m") == "a\\x1b[0m"); }

TEST_CASE("what steers a terminal is spelled out in each form, and other text stays") {
  const std::string text = "\a\xc2\x9b\xe2\x80\xae\t\né層\xe2\x80";  // NOLINT(misc-misleading-bidirectional)
  CHECK(printable(text) == R"(\x07\xc2\x9b\xe2\x80\xae\x09\x0aé層\xe2\x80)");
  CHECK(escaped(text, Escape::lines) == "\\x07\\xc2\\x9b\\xe2\\x80\\xae\t\né層\\xe2\\x80");
  CHECK(escaped(text, Escape::json) == "\\u0007\\u009b\\u202e\t\né層\\ufffd\\ufffd");
}

TEST_CASE("nouns are counted") {
  CHECK(count_of(1, "device") == "1 device");
  CHECK(count_of(2, "micro-batch") == "2 micro-batches");
}

}  // namespace pipefit::testing
