#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "core/command_files.h"
#include "pipefit/core/error.h"
#include "pipefit/core/text.h"
#include "pipefit/read/poplar.h"
#include "read/poplar/cbor.h"
#include "read/poplar/database.h"
#include "read/poplar/debug_info.h"
#include "read/poplar/operations.h"
#include "read/poplar/programs.h"
#include "read/poplar/totals.h"
#include "read/poplar/variables.h"
#include "read/readers.h"

namespace pipefit {
namespace poplar {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSqliteMagic = "SQLite format 3";
constexpr std::int64_t kSchemaMajor = 3;
constexpr std::int64_t kSchemaMinor = 8;

/// A path to read, and what to call it in messages.
struct NamedFile {
  fs::path path;
  std::string name;
};

/// Runs `read`, and adds the file's name to any Error.
template <typename Read>
auto reading(const NamedFile& file, Read read) try {
  return read();
} catch (const CborCutOff&) {
  throw;
} catch (const Error& error) {
  throw Error(fmt::format("cannot read {}: {}", file.name, error.what()),
              error.next_step().empty() ? "the file is damaged or incomplete: copy it again, or compile again"
                                        : error.next_step());
}

std::string compile_with(std::string_view option) {
  return fmt::format(R"(compile again with POPLAR_ENGINE_OPTIONS='{{"autoReport.{}":"true"}}' among the options)",
                     option);
}

void read_schema_version(const Database& database, Profile& profile) {
  if (!database.has("version_info")) {
    throw Error("it is an SQLite database, but not a Poplar profile: it has no table version_info",
                "give the profile.pop that a Poplar compilation wrote");
  }
  std::int64_t major = -1;
  std::int64_t minor = 0;
  std::string version = "(none)";
  database.scan("version_info", "major, minor, point", [&](const Row& row) {
    major = row.number(0);
    minor = row.number(1);
    version = fmt::format("{}.{}.{}", major, minor, row.number(2));
  });
  const std::string unknown =
      fmt::format("unknown schema version {}: pipefit knows {}.{}", version, kSchemaMajor, kSchemaMinor);
  if (major != kSchemaMajor) throw Error(unknown, "profile with a Poplar SDK 3.x; 3.3 writes the known schema");
  if (minor != kSchemaMinor) add_warning(profile, {"poplar_schema_assumed", {unknown}});
  profile.attributes["schema"] = version;
}

Target read_target(const Database& database) {
  Target target{.tiles = 0};
  const std::string columns =
      fmt::format("num_replicas, num_ipus, num_tiles, tiles_per_ipu, bytes_per_tile, architecture, {}",
                  database.has("target_info", "clock_frequency") ? "CAST(clock_frequency AS INTEGER)" : "0");
  database.scan("target_info", columns, [&](const Row& row) {
    if (row.number(0) > 1) {
      throw Error(fmt::format("it is a replicated profile ({} replicas), which is not supported", row.number(0)),
                  "compile with a replication factor of 1; each replica then takes the same split");
    }
    if (row.number(1) > 1 || row.number(2) > row.number(3)) {
      throw Error(fmt::format("it is a multi-IPU profile ({} tiles, {} to an IPU), which is not supported",
                              row.number(2), row.number(3)),
                  R"(compile the whole model for one IPU, with the engine option "debug.allowOutOfMemory":"true")");
    }
    target.tiles = static_cast<std::uint32_t>(row.number(2, std::numeric_limits<std::uint16_t>::max()));
    target.bytes_per_tile = row.number(4, std::numeric_limits<std::uint32_t>::max());
    target.name = row.bytes(5);
    target.clock_hertz = static_cast<double>(row.number(6));
  });
  if (target.tiles == 0) throw Error("table target_info describes no tiles");
  return target;
}

/// With no usable debug.cbor there are no owners, and the profile records why it can have no layers.
Owners find_owners(const NamedFile& debug, const ProgramTree& tree, SizedModel& model) {
  std::vector<std::int64_t> debug_ids;
  for (const ProgramLinks& links : tree.links) debug_ids.push_back(links.debug_id);
  std::string state = "is missing";
  std::error_code ignored;
  try {
    if (fs::exists(debug.path, ignored)) return reading(debug, [&] { return read_owners(debug.path, debug_ids); });
  } catch (const CborCutOff&) {
    state = "is cut off";
  }
  const Note cause{"poplar_without_names", {debug.name, state}};
  model.traits.no_layers.emplace(
      in_words(cause),
      "copy the debug.cbor beside profile.pop once the program has exited, or " + compile_with("outputDebugInfo"));
  add_warning(model.profile, cause);
  return {};
}

std::string fingerprint_of(const Profile& profile) {
  StableHash hash;
  hash.add("poplar").add(profile.target.tiles);
  for (const Operation& operation : profile.operations) hash.add(operation.name);
  return hash.hex();
}

/// All profiles have the same file name, so their folder names them.
std::string model_name(const fs::path& file) {
  const std::string folder = fs::absolute(file).lexically_normal().parent_path().filename().string();
  return folder.empty() ? file.filename().string() : folder;
}

SizedModel read_files(const NamedFile& file, const NamedFile& debug) {
  declare_input(file.path);
  declare_input(debug.path);
  SizedModel model{{.name = model_name(file.name), .format = "poplar", .allocation = Allocation::fixed},
                   {.backend = "poplar", .names = ScopeNames::debug_names, .marks_inputs = false}};
  Profile& profile = model.profile;
  profile.origin = profile.code_origin = Origin::compiler;
  const Database database = reading(file, [&] { return Database(file.path); });
  const ProgramTree tree = reading(file, [&] {
    read_schema_version(database, profile);
    profile.target = read_target(database);
    if (!database.has("vars_info") || database.evaluate("vars_info", "max(var_id)") == -1) {
      throw Error("it has no lowered variables", compile_with("outputLoweredVars"));
    }
    return read_programs(database, profile);
  });
  const Owners owners = find_owners(debug, tree, model);
  reading(file, [&] {
    const MergedVariables variables = read_variables(database, tree, profile);
    read_and_check_totals(database, variables, profile);
    add_operations(tree, variables, owners, profile);
    add_common_costs(variables, profile);
  });
  if (tree.has_cycles) profile.time_origin = Origin::compiler;
  profile.fingerprint = fingerprint_of(profile);
  return model;
}

/// profile.pop if it is there. While Poplar is still writing, the name has a random suffix.
std::vector<std::string> profiles_in(const fs::path& folder) {
  std::error_code error;
  if (fs::exists(folder / "profile.pop", error)) return {"profile.pop"};
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / ".", error)) {
    if (entry.path().extension() == ".pop") names.push_back(entry.path().filename().string());
  }
  std::ranges::sort(names);
  return names;
}

/// A CBOR map whose first key is one of the two that Poplar writes.
bool is_debug_info(std::string_view head) {
  if (head.empty() || CborCursor(head).next_kind() != CborCursor::Kind::map) return false;
  return head.substr(1).starts_with("\150contexts") || head.substr(1).starts_with("\153stringTable");
}

SizedModel read_input(const Input& input) {
  const NamedFile given{input.path, input.name};
  const fs::path folder = input.is_directory ? input.path : input.path.parent_path();
  const fs::path shown = input.is_directory ? fs::path(input.name) : fs::path(input.name).parent_path();
  const auto beside = [&](const std::string& name) { return NamedFile{folder / name, (shown / name).string()}; };
  if (input.head.starts_with(kSqliteMagic)) return read_files(given, beside("debug.cbor"));

  const std::vector<std::string> names = profiles_in(folder);
  if (names.empty()) {
    throw Error(fmt::format("{} is missing: debug.cbor holds only names", beside("profile.pop").name),
                "put both files in one folder, or " + compile_with("outputGraphProfile"));
  }
  if (names.size() > 1) {
    throw Error(fmt::format("there are several profiles for {}: {}", input.name, list_some(names)), "give one of them");
  }
  return read_files(beside(names.front()), input.is_directory ? beside("debug.cbor") : given);
}

}  // namespace
}  // namespace poplar

SizedModel parse_poplar(const std::filesystem::path& profile, const std::filesystem::path& debug) {
  return poplar::read_files({profile, profile.string()}, {debug, debug.string()});
}

bool is_poplar(const Input& input) {
  if (!input.is_directory) return input.head.starts_with(poplar::kSqliteMagic) || poplar::is_debug_info(input.head);
  std::error_code ignored;
  return !poplar::profiles_in(input.path).empty() || std::filesystem::exists(input.path / "debug.cbor", ignored);
}

ParsedModel open_poplar(const Input& input) {
  const auto model = std::make_shared<const SizedModel>(poplar::read_input(input));
  return {[model](const std::string& /*module*/) { return *model; }, "poplar"};
}

}  // namespace pipefit
