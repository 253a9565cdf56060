// The SGLang server.

#include "backend/backends.h"
#include "backend/common/servers.h"

namespace pipefit::backend {
namespace {

/// An equal share, and a spare block for each of the last stages.
std::vector<std::size_t> sglang_default(std::size_t blocks, std::size_t stages) {
  std::vector<std::size_t> counts(stages, blocks / stages);
  for (std::size_t spare = 0; spare < blocks % stages; ++spare) ++counts[stages - 1 - spare];
  return counts;
}

void constrain_sglang(Problem& problem, const PlanOptions& options) {
  constrain_server(problem, options, sglang_default);
  if (const VocabularyTables tables = find_vocabulary_tables(problem); !tables.tied) {
    note_spare_tables(problem, options, "sglang_spare_head", {.head = tables.head});
  }
}

}  // namespace

Backend sglang() { return {.name = "sglang", .emitter = "sglang", .constrain = constrain_sglang}; }

}  // namespace pipefit::backend
