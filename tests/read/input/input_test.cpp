#include <doctest/doctest.h>
#include <zlib.h>
#include <zstd.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/profile/saved.h"
#include "pipefit/read/snapshot.h"
#include "read/input/unpack.h"
#include "support/files.h"
#include "support/small_profiles.h"

namespace pipefit {
namespace {

using testing::fails_with;
using testing::small_chain;
using testing::TemporaryFolder;

std::string gzipped(const std::string& bytes) {
  const TemporaryFolder folder;
  const auto path = folder.path() / "file.gz";
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return std::string(MappedFile(path).bytes());
}

std::string zstd_compressed(const std::string& bytes) {
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  frame.resize(ZSTD_compress(frame.data(), frame.size(), bytes.data(), bytes.size(), 1));
  return frame;
}

TEST_CASE("gzip and zstd files read as their content, in one stream or several") {
  const TemporaryFolder folder;
  const std::string bytes = encode_profile(small_chain());
  for (const auto compress : {gzipped, zstd_compressed}) {
    CHECK(read_profile(folder.write("any name", compress(bytes))) == small_chain());
    CHECK(read_profile(folder.write("two.gz", compress(bytes.substr(0, 99)) + compress(bytes.substr(99)))) ==
          small_chain());
    CHECK(fails_with("cut off", [&] { read_profile(folder.write("cut.gz", compress(bytes).substr(0, 200))); }));
  }
}

TEST_CASE("content that fills the buffers exactly, or many times over, unpacks whole") {
  const TemporaryFolder folder;
  for (const auto compress : {gzipped, zstd_compressed}) {
    for (const std::size_t size : {std::size_t{1} << 18U, (std::size_t{5} << 18U) + 1}) {
      const std::string bytes(size, 'x');
      CHECK((MappedFile(unpack_file(folder.write("big.gz", compress(bytes))).path).bytes() == bytes));
    }
  }
}

TEST_CASE("an unpacked file keeps its companions, and is removed afterwards") {
  const TemporaryFolder folder;
  folder.write("debug.cbor.zst", zstd_compressed("contexts"));
  folder.write("plain.txt", "plain");
  folder.write("data.csv.gz", gzipped("rows"));
  std::filesystem::path place;
  {
    const Unpacked unpacked = unpack_file(folder.write("profile.pop.gz", gzipped("tables")));
    place = unpacked.path.parent_path();
    CHECK(unpacked.path.filename() == "profile.pop");
    CHECK(MappedFile(place / "debug.cbor").bytes() == "contexts");
    CHECK(MappedFile(place / "plain.txt").bytes() == "plain");
    CHECK_FALSE(std::filesystem::exists(place / "data.csv"));
  }
  CHECK_FALSE(std::filesystem::exists(place));
  CHECK(std::filesystem::exists(folder.path() / "plain.txt"));
  CHECK(MappedFile(unpack_folder(folder.path()).path / "profile.pop").bytes() == "tables");
}

TEST_CASE("a file that is no model is told what it is") {
  const TemporaryFolder folder;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "model.onnx is empty"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"},
      {"\x80\x04\x95 pickled", "pickle"},
      {"PK\x03\x04 archive", "zip archive"},
      {"<!DOCTYPE html><title>404</title>", "web page"},
      {"just some words", "not in a format that pipefit reads"}};
  for (const auto& [content, message] : cases) {
    const auto path = folder.write("model.onnx", content);
    CHECK(fails_with(message, [&] { read_profile(path); }));
  }
  CHECK(fails_with("No such file", [&] { read_profile(folder.path() / "absent"); }));
  CHECK(fails_with("give the path of one model: " + (folder.path() / "model.onnx").string(),
                   [&] { read_profile(folder.path()); }));
}

TEST_CASE("a saved profile accepts the options that it was saved with, and no others") {
  const TemporaryFolder folder;
  const ReadOptions saved_with{.dimensions = {{"unused", 3}}, .tensor_parallel = 2};
  const auto path = folder.write("a.pfit", snapshot_of([](const ReadOptions&) { return small_chain(); }, saved_with));
  CHECK(read_profile(path) == small_chain());
  CHECK(read_profile(path, saved_with) == small_chain());
  CHECK(read_profile(path, {.dimensions = {{"batch", 2}}}) == small_chain());
  CHECK(fails_with("with --dim batch=2", [&] { read_profile(path, {.dimensions = {{"batch", 4}}}); }));
  CHECK(fails_with("with --tensor-parallel=2", [&] { read_profile(path, {.tensor_parallel = 4}); }));
  CHECK(fails_with("without --weight-type", [&] { read_profile(path, {.weight_type = "int4"}); }));
}

TEST_CASE("a saved profile answers for training as its reader did") {
  const ModelSource source = [](const ReadOptions& options) {
    Profile profile = small_chain();
    if (options.training) profile.notes = {"with a backward pass"};
    return profile;
  };
  const TemporaryFolder folder;
  const auto path = folder.write("a.pfit", snapshot_of(source, {}));
  for (const ReadOptions& options : {ReadOptions{}, ReadOptions{.training = TrainingRequest{}}}) {
    CHECK(read_profile(path, options) == source(options));
  }
}

TEST_CASE("a saved profile refuses training if its reader did") {
  const ModelSource source = [](const ReadOptions& options) {
    if (options.training) throw Error("Mystery has no gradient");
    return small_chain();
  };
  const TemporaryFolder folder;
  const auto path = folder.write("a.pfit", snapshot_of(source, {}));
  CHECK(read_profile(path) == small_chain());
  CHECK(fails_with("Mystery has no gradient", [&] { read_profile(path, {.training = TrainingRequest{}}); }));
  CHECK(fails_with("Mystery has no gradient",
                   [&] { snapshot_of(source, {.training = TrainingRequest{.loss = "mse"}}); }));
}

TEST_CASE("a saved profile answers only for the loss that it was saved with") {
  const ModelSource source = [](const ReadOptions& options) {
    Profile profile = small_chain();
    if (options.training) profile.notes = {options.training->loss};
    return profile;
  };
  const ReadOptions with_mse{.training = TrainingRequest{.loss = "mse"}};
  const TemporaryFolder folder;
  const auto path = folder.write("a.pfit", snapshot_of(source, with_mse));
  CHECK(read_profile(path) == small_chain());
  CHECK(read_profile(path, with_mse) == source(with_mse));
  CHECK(fails_with("with --loss=mse", [&] { read_profile(path, {.training = TrainingRequest{.loss = "l1"}}); }));
}

}  // namespace
}  // namespace pipefit
