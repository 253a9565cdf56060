// The vLLM server.

#include "backend/backends.h"
#include "backend/common/servers.h"

namespace pipefit::backend {
namespace {

/// An equal share, and a spare block each from the second-last stage backwards.
std::vector<std::size_t> vllm_default(std::size_t blocks, std::size_t stages) {
  std::vector<std::size_t> counts(stages, blocks / stages);
  for (std::size_t spare = 0; spare < blocks % stages; ++spare) ++counts[stages - 2 - spare];
  return counts;
}

void constrain_vllm(Problem& problem, const PlanOptions& options) {
  constrain_server(problem, options, vllm_default);
  if (has_model_type(problem, "gemma2 gemma3 gemma3_text gpt2 gpt_neox mixtral qwen3_moe")) {
    note_spare_tables(problem, options, "vllm_spare_tables", find_vocabulary_tables(problem));
  }
}

}  // namespace

Backend vllm() { return {.name = "vllm", .emitter = "vllm", .constrain = constrain_vllm}; }

}  // namespace pipefit::backend
