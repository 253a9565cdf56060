#pragma once

#include <string>
#include <string_view>

#include "backend/common/cuts.h"

/// vLLM and SGLang take a split in the same way.
namespace pipefit::backend {

void constrain_server(Problem& problem, const PlanOptions& options, BlockCounts counts);

/// The bytes of the largest weight before the blocks, and of the largest after them.
struct VocabularyTables {
  Bytes embedding = 0;
  Bytes head = 0;
  bool tied = false;
};
VocabularyTables find_vocabulary_tables(const Problem& problem);

/// Warns that the model's class builds `tables` on stages that never use them, with the --reserve that covers that.
/// It depends on the server's release, so the plan does not assume it. `code` is the note's.
void note_spare_tables(Problem& problem, const PlanOptions& options, const char* code, VocabularyTables tables);

}  // namespace pipefit::backend
