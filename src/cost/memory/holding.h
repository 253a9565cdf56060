#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "pipefit/stage/stage_model.h"
#include "profile/events.h"

namespace pipefit {

// The holding rule: when a stage holds a variable. Here the stage runs b, c and d.
//
//     operation   a | b   c   d | e
//     w             | #===#===# |      a weight that c reads: resident, so held throughout
//     x             | #===#===# |      made by a, read by b: received, so held for the whole pass
//     y             | #===#     |      made by b, read by c: held from its producer to its last reader
//     z             |     #===# |      made by c, read by e: held until the pass ends and it is sent
//     v             |           |      made by a, read by e: it goes straight there, and is not held
//
// In training the backward pass follows on the same timeline. What it reads of the forward pass is the stash, which
// each micro-batch in flight keeps. StageModel applies the rule to a set of operations, GrowingStage a layer at a time.

inline constexpr std::size_t kPassCount = 3;
inline constexpr std::uint32_t kNoPosition = std::numeric_limits<std::uint32_t>::max();

/// Operations laid out pass after pass, each pass in schedule order. A position is an index into that order.
struct Timeline {
  Timeline(const StageModel& model, std::span<const OperationId> operations);

  std::vector<std::uint32_t> position;  ///< Of each given operation.
  std::vector<OperationId> at;          ///< The operation at each position.
  std::array<StepRange, kPassCount> passes;
};

/// How a set of operations uses one variable.
struct Uses {
  std::uint32_t produced = kNoPosition;
  std::array<StepRange, kPassCount> needed;         ///< From first to last use in each pass; empty if none.
  std::array<std::uint32_t, kPassCount> readers{};  ///< Consumers in each pass.
  bool read_backward = false;

  void merge(const Uses& other);
  [[nodiscard]] bool read() const { return reader_count() > 0; }
  [[nodiscard]] std::uint32_t reader_count() const { return readers[0] + readers[1] + readers[2]; }

  /// What these uses of a view ask of the storage that it shares.
  [[nodiscard]] Uses through_view() const { return {.needed = needed, .read_backward = read_backward}; }
};

struct UsedVariable {
  VariableId id;
  Uses uses;
  std::uint32_t storage = kNoPosition;  ///< The entry whose storage it may share; always an earlier one.
};

/// Each variable that the operations use, once. `positions` are theirs on a timeline.
std::vector<UsedVariable> collect_uses(const StageModel& model, std::span<const OperationId> operations,
                                       std::span<const std::uint32_t> positions);

struct Holding {
  Bytes bytes = 0;
  bool resident = false;
  bool shares = false;  ///< It takes no bytes, and keeps its storage alive.
  bool stash = false;
  std::array<StepRange, kPassCount> held;
  bool received = false;
  bool sent = false;
};

/// What a stage is certain to hold. If its allocator may reorder it, that leaves out its temporaries.
Holding holding_of(const StageModel& model, const Timeline& timeline, VariableId id, const Uses& uses);

/// How a set of operations holds each variable that it uses, if they run in the whole program's order.
struct HeldVariables {
  HeldVariables(const StageModel& model, std::span<const OperationId> operations);

  /// Of the variables that are not resident. A step is a position on the timeline, and a buffer is an entry.
  [[nodiscard]] EventStream events() const;

  Timeline timeline;
  std::vector<UsedVariable> variables;  ///< The uses of each view are passed on to its storage.
  std::vector<Holding> holdings;        ///< By entry of `variables`.
};

}  // namespace pipefit
