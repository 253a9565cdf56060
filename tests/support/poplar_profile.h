#pragma once

#include <doctest/doctest.h>
#include <sqlite3.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "pipefit/read/read.h"
#include "support/files.h"

namespace pipefit::testing {

/// A Poplar profile of two tiles, small enough to add up by hand. Blobs are "85 a b" for the two values a and b.
///
///     step  program                 operation        variables live, as (tile 0, tile 1)
///     0     Sequence                none
///     1       OnTileExecute         Layer0/MatMul    x (40, 60) from here to step 5
///     2       Call                  Call
///     3         OnTileExecute       Norm             temporary (7, 0)
///     4       Repeat, 3 times       Layer1/MatMul
///     5         DoExchange                           message (10, 0) from here to step 6
///     6         OnTileExecute                        y (70, 5)
///     7       Call                  Call
///     8         OnTileExecute       Norm             temporary
///
/// Always live: Layer0/W (1000, 500), Layer1/W (300, 2000), the stack (200, 200), and code.
inline constexpr std::string_view kTwoLayers = R"sql(
CREATE TABLE version_info AS SELECT 3 major, 8 minor, 0 point;
CREATE TABLE target_info AS SELECT 'ipu2' architecture, 4096 bytes_per_tile, 2 num_tiles, 2 tiles_per_ipu, 1 num_ipus,
  1 num_replicas;
CREATE TABLE memory_by_tile (tile, always_live_bytes, not_always_live_max_bytes, total, total_including_gaps);
INSERT INTO memory_by_tile VALUES (0, 1750, 80, 1870, 2000), (1, 2898, 60, 2958, 3000);
CREATE TABLE vertex_types (id, name, size);
INSERT INTO vertex_types VALUES (0, 'MatMul', 16), (1, 'Norm', 8);
CREATE TABLE memory_by_vertex_type (vertex_type, code_bytes);
INSERT INTO memory_by_vertex_type VALUES (0, x'e4e4'), (1, x'b280');
CREATE TABLE compute_sets (compute_set, name, var_ids_diff_rle);
INSERT INTO compute_sets VALUES (0, 'first', x'89 80 81 83 81'), (1, 'norm', x'83 89'), (2, 'second', x'87 82 81 83 84 81');
CREATE TABLE vertex_instances (compute_set, vertex_type, instances_by_tile);
INSERT INTO vertex_instances VALUES (0, 0, x'85 81 82'), (1, 1, x'85 81 80'), (2, 0, x'85 81 80');
CREATE TABLE program_types (id, name);
INSERT INTO program_types VALUES (1, 'Sequence'), (2, 'OnTileExecute'), (3, 'Repeat'), (10, 'Call'), (11, 'DoExchange');
CREATE TABLE programs (id, variant, variant_index, children, debug_id, control_code_bytes_by_tile);
INSERT INTO programs VALUES
  (0, 2, 0, NULL, 2, x'84 84'), (1, 2, 1, NULL, 4, x'84 88'), (2, 10, 0, x'81', 3, x'84 82'),
  (3, 11, 0, NULL, 5, x'85 84 80'), (4, 2, 2, NULL, 5, x'84 84'), (5, 3, 0, x'83 84', 5, x'85 8e 8a'),
  (6, 10, 1, x'81', 6, x'84 82'), (7, 1, NULL, x'80 82 85 86', 0, x'85 97 93');
CREATE TABLE program_type_on_tile_execute (id, compute_set);
INSERT INTO program_type_on_tile_execute VALUES (0, 0), (1, 1), (2, 2);
CREATE TABLE program_type_repeat AS SELECT 0 id, 3 repeat_count;
CREATE TABLE program_type_do_exchange AS SELECT 0 id, x'85 94 9e' code_bytes_by_tile_rle, 0 source_regions_id,
  1 destination_regions_id;
CREATE TABLE exchange_regions (id, var_id);
INSERT INTO exchange_regions VALUES (0, 4), (0, 5), (1, 6);
CREATE TABLE depth_first_steps (id, program_id, parent_step_id);
INSERT INTO depth_first_steps VALUES
  (0, 7, NULL), (1, 0, 0), (2, 2, 0), (3, 1, 2), (4, 5, 0), (5, 3, 4), (6, 4, 4), (7, 6, 0), (8, 1, 7);
CREATE TABLE eq_classes (id, is_always_live);
INSERT INTO eq_classes VALUES (1, 1), (2, 0), (3, 0), (4, 0), (5, 0);
CREATE TABLE eq_class_step (eq_class_id, step_id_from, step_id_to);
INSERT INTO eq_class_step VALUES (1, 0, 9), (2, 1, 6), (3, 5, 7), (4, 6, 7), (5, 3, 4), (5, 8, 9);
CREATE TABLE var_categories (id, name);
INSERT INTO var_categories VALUES (0, 'variable'), (3, 'message'), (11, 'stack'), (12, 'vertexInstanceState'),
  (17, 'controlCode'), (18, 'vertexCode'), (19, 'internalExchangeCode');
CREATE TABLE vars_string_table (id, string);
INSERT INTO vars_string_table VALUES
  (0, 'Layer0/W#'), (1, 'Layer1/W#'), (2, 'x#'), (3, 'message'), (4, 'y#'), (5, 'temporary#'), (6, '__stack'), (7, '');
CREATE TABLE vars_info (var_id INTEGER PRIMARY KEY, tile, name_base_id, size_bytes, category, equivalence_class, bitset);
INSERT INTO vars_info VALUES
  (0, 0, 0, 1000, 0, 1, 1), (1, 1, 0, 500, 0, 1, 1), (2, 0, 1, 300, 0, 1, 1), (3, 1, 1, 2000, 0, 1, 1),
  (4, 0, 2, 40, 0, 2, 1), (5, 1, 2, 60, 0, 2, 1), (6, 0, 3, 10, 3, 3, 1), (7, 0, 4, 70, 0, 4, 1),
  (8, 1, 4, 5, 0, 4, 1), (9, 0, 5, 7, 0, 5, 1), (10, 0, 6, 200, 11, 1, 1), (11, 1, 6, 200, 11, 1, 1),
  (12, 0, 7, 40, 17, 1, 1), (13, 1, 7, 36, 17, 1, 1), (14, 0, 7, 150, 18, 1, 1), (15, 1, 7, 100, 18, 1, 1),
  (16, 0, 7, 20, 19, 1, 1), (17, 1, 7, 30, 19, 1, 1), (18, 0, 7, 40, 12, 1, 1), (19, 1, 7, 32, 12, 1, 1),
  (20, 0, 7, 999, 0, 0, 0);
)sql";

/// Its debug information. Strings are inline in some contexts, and indices in others.
inline nlohmann::json two_layers_debug() {
  return nlohmann::json::parse(R"({"contexts": [
    {"id": 1, "layer": "popart", "name": 0, "category": "op", "instanceId": "1", "inputs": ["Layer0/W"]},
    {"id": 2, "layer": "poplar", "name": 1, "parentId": 1},
    {"id": 3, "layer": "popart", "name": 2, "category": "op", "instanceId": "2", "inputs": ["Layer0/Gamma"]},
    {"id": 4, "layer": "popart", "name": "Norm", "category": "op"},
    {"id": 5, "layer": 4, "name": 3, "category": "op"},
    {"id": 6, "layer": "popart", "name": 2, "category": "op", "instanceId": 5, "inputs": [6]}],
    "stringTable": ["Layer0/MatMul", "", "Call", "Layer1/MatMul", "popart", "3", "Layer1.Gamma"]})");
}

/// Both files in a temporary folder.
class TwoLayers {
 public:
  /// `changes` is SQL to run on the finished profile.
  explicit TwoLayers(const std::string& changes = "", const nlohmann::json& debug = two_layers_debug()) {
    std::string script;
    bool in_blob = false;  // SQL allows no spaces there.
    for (const char letter : "BEGIN;" + std::string(kTwoLayers) + changes + ";COMMIT") {
      if (letter == '\'') in_blob = script.ends_with(" x");
      if (!in_blob || letter != ' ') script += letter;
    }
    sqlite3* database = nullptr;
    sqlite3_open(profile().c_str(), &database);
    sqlite3_exec(database, "PRAGMA synchronous = OFF", nullptr, nullptr, nullptr);
    sqlite3_exec(database, script.c_str(), nullptr, nullptr, nullptr);
    const std::string outcome = sqlite3_errmsg(database);
    sqlite3_close(database);
    REQUIRE(outcome == "not an error");
    std::string bytes;
    nlohmann::json::to_cbor(debug, bytes);
    folder.write("debug.cbor", bytes);
  }

  [[nodiscard]] std::filesystem::path profile() const { return folder.path() / "profile.pop"; }
  [[nodiscard]] std::filesystem::path debug() const { return folder.path() / "debug.cbor"; }
  [[nodiscard]] Profile read() const { return read_profile(folder.path()); }

  TemporaryFolder folder;
};

}  // namespace pipefit::testing
