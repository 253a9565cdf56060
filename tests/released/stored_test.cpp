#include <doctest/doctest.h>
#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "pipefit/core/file.h"
#include "support/files.h"

namespace pipefit::testing {
namespace {

nlohmann::json read_json(const std::filesystem::path& path) { return nlohmann::json::parse(MappedFile(path).bytes()); }

/// Later releases may add fields to an object, and comparisons after the released ones.
void check_released_fields(const nlohmann::json& released, const nlohmann::json& now, const std::string& place) {
  INFO(place);
  if (released.is_object()) {
    for (const auto& [key, value] : released.items()) {
      REQUIRE_MESSAGE(now.contains(key), key);
      check_released_fields(value, now[key], fmt::format("{}.{}", place, key));
    }
  } else if (released.is_array()) {
    REQUIRE((place.ends_with(".alternatives") ? now.size() >= released.size() : now.size() == released.size()));
    for (std::size_t index = 0; index < released.size(); ++index) {
      check_released_fields(released[index], now[index], fmt::format("{}[{}]", place, index));
    }
  } else if (released.is_number_float()) {
    CHECK(now.get<double>() == doctest::Approx(released.get<double>()).epsilon(1e-5).scale(1e-12));
  } else {
    CHECK(now == released);
  }
}

TEST_CASE("files saved by the first release open with the same results") {
  const TemporaryFolder folder;
  std::filesystem::copy(source_path("tests/released/stored"), folder.path());
  const nlohmann::json results = read_json(folder.path() / "results.json");
  REQUIRE(!results.empty());
  for (const auto& [arguments, released] : results.items()) {
    if (arguments.starts_with("train") && !std::filesystem::exists(program_path("pipefit-runtime"))) continue;
    const std::string command = fmt::format("cd '{}' && '{}' -q {} --format json -o now.json", folder.path().string(),
                                            program_path("pipefit").string(), arguments);
    REQUIRE_MESSAGE(std::system(command.c_str()) == 0, command);  // NOLINT(cert-env33-c,bugprone-command-processor)
    check_released_fields(released, read_json(folder.path() / "now.json"), arguments);
  }
}

}  // namespace
}  // namespace pipefit::testing
