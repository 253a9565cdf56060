#pragma once

#include <span>
#include <string>
#include <string_view>

#include "pipefit/solve/plan.h"

namespace pipefit {

/// What one stage adds to a plan's text. The first has the header and the last the footer. The report joins the
/// pieces of any split.
using Piece = std::string(const Problem& problem, const Schedule& schedule, int stage, LayerId first, LayerId last);

/// Prints plans in a framework's syntax. The problem must have been lowered by the back end that names it.
struct Emitter {
  std::string_view name;
  Piece* piece;
};

std::span<const Emitter> emitters();
const Emitter& find_emitter(std::string_view name);

/// The plan's pieces, joined. It ends in a newline.
std::string emit_plan(const Emitter& emitter, const Problem& problem, const Plan& plan);

namespace emit {

Piece layers_per_ipu_piece, llama_cpp_piece, megatron_piece, sglang_piece, vllm_piece;  // In block_counts.cpp.
Piece accelerate_piece, poptorch_piece, torch_piece;                                    // In module_names.cpp.
Piece jax_piece;                                                                        // In jax.cpp.

/// Quoted so that JSON and Python both read the same text.
std::string string_literal(std::string_view text);

inline bool is_last(const Schedule& schedule, int stage) { return stage + 1 == schedule.stages(); }

}  // namespace emit
}  // namespace pipefit
