#include "read/poplar/lowered.h"

#include <fmt/format.h>
#include <tbb/parallel_for.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <limits>
#include <string>
#include <utility>

#include "core/task.h"
#include "pipefit/core/error.h"

namespace pipefit::poplar {
namespace {

/// Calls read(connection, part) for each part. Of several failures the first in the table is reported, on every run.
void read_parts(const Database& database, const std::string& task, std::size_t parts,
                const std::function<void(const Database&, std::size_t)>& read) {
  const Task progress(task, static_cast<std::int64_t>(parts));
  std::vector<std::exception_ptr> failures(parts);
  tbb::parallel_for(std::size_t{0}, parts, [&](std::size_t part) {
    try {
      read(Database(database.path()), part);
    } catch (const Error&) {
      failures[part] = std::current_exception();
    }
    progress.advance();
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

std::vector<LoweredVariable> read_lowered_variables(const Database& database, std::uint32_t tiles) {
  const std::int64_t last_id = database.evaluate("vars_info", "max(var_id)");
  if (last_id < 0 || last_id >= database.most_rows() / 2) {
    throw Error(fmt::format("table vars_info: variable {} is out of range", last_id));
  }
  std::vector<LoweredVariable> variables(static_cast<std::size_t>(last_id) + 1);
  const auto add_row = [&](const Row& row) {
    if (row.number(1) % 2 == 0) return;
    variables[static_cast<std::size_t>(row.number(0, last_id))] = {
        .name = row.number32(2),
        .liveness = row.number32(3),
        .bytes = row.number32(4),
        .tile = static_cast<std::uint16_t>(row.number(5, tiles - 1)),
        .category = static_cast<std::uint8_t>(row.number(6, std::numeric_limits<std::uint8_t>::max())),
        .allocated = true};
  };
  const std::vector<std::string> parts = database.partition("vars_info");
  read_parts(database, "reading variables", parts.size(), [&](const Database& connection, std::size_t part) {
    connection.scan("vars_info", "var_id, bitset, name_base_id, equivalence_class, size_bytes, tile, category", add_row,
                    parts[part]);
  });
  return variables;
}

Regions read_regions(const Database& database) {
  const std::vector<std::string> parts = database.partition("exchange_regions");
  std::vector<Regions> found(parts.size());
  read_parts(database, "reading exchanges", parts.size(), [&](const Database& connection, std::size_t part) {
    std::int64_t region = -1;
    std::vector<std::uint32_t>* ids = nullptr;
    const auto add_row = [&](const Row& row) {
      if (const std::int64_t id = row.number(0); std::exchange(region, id) != id) ids = &found[part][id];
      ids->push_back(row.number32(1));
    };
    connection.scan("exchange_regions", "id, var_id", add_row, parts[part]);
  });
  Regions regions;
  for (Regions& part : found) {
    regions.merge(part);
    for (const auto& [id, rest] : part) regions[id].insert(regions[id].end(), rest.begin(), rest.end());
  }
  return regions;
}

}  // namespace pipefit::poplar
