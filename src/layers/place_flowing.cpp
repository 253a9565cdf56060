#include <algorithm>
#include <limits>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "layers/narrow_points.h"
#include "layers/order.h"
#include "layers/placement.h"

namespace pipefit::layering {
namespace {

// Each block has three slots: for what runs just before it, for itself, and for what runs just after it.
using Slot = int;
constexpr Slot kNoSlot = -1;
constexpr Slot kNever = std::numeric_limits<Slot>::max();
Slot block_slot(std::size_t rank) { return (3 * static_cast<Slot>(rank)) + 1; }
bool is_block_slot(Slot slot) { return slot % 3 == 1; }

/// A run outside the blocks is cut further if it has more matrices than this, and than two blocks.
constexpr int kMatricesWorthCutting = 8;

class FlowPlacer {
 public:
  FlowPlacer(const ForwardGraph& graph, const Labels& labels)
      : graph_(graph), labels_(labels), order_(order_blocks(graph, labels)), slot_(labels.block_of.size(), kNoSlot) {
    placement_.reason = labels.reason;
    placement_.layer_of.resize(slot_.size());
  }

  Placement place() && {
    if (order_.empty()) {
      add_cut_groups(graph_.flowing());
      return std::move(placement_);
    }
    follow_names();
    release_early_helpers();
    correct_strays();
    place_unnamed();
    const auto slots = contents();
    for (const auto& [slot, gap] : slots) {
      if (is_block_slot(slot) || gap.empty()) continue;
      const bool follows_block = slot % 3 == 2 && !slots[slot - 1].second.empty();
      trim_gap(slot, gap,
               follows_block ? std::ranges::lower_bound(gap, slots[slot - 1].second.back()) - gap.begin() : 0);
    }
    push_after_producers();
    make_groups();
    return std::move(placement_);
  }

 private:
  void put(OperationId id, Slot slot, Reason reason) {
    slot_[id] = slot;
    placement_.reason[id] = reason;
  }

  [[nodiscard]] Slot last_block_slot() const { return block_slot(order_.size() - 1); }

  void follow_names() {
    IdVector<BlockId, Slot> slot_of_block(labels_.blocks.size(), kNoSlot);
    for (std::size_t rank = 0; rank < order_.size(); ++rank) slot_of_block[order_[rank].id] = block_slot(rank);
    for (const OperationId id : graph_.flowing()) {
      if (labels_.block_of[id].valid()) slot_[id] = slot_of_block[labels_.block_of[id]];
    }
    encloses_block_.assign(labels_.tree.scopes().size(), false);
    encloses_block_[ScopeTree::kRoot] = true;
    for (const Block& block : labels_.blocks) {
      for (ScopeId id = block.scope; id.valid(); id = labels_.tree[id].parent) encloses_block_[id] = true;
    }
  }

  /// Whether it belongs to a module of its own outside the blocks, such as an embedding.
  [[nodiscard]] bool has_module(OperationId id) const {
    return !labels_.block_of[id].valid() && !encloses_block_[labels_.scope_of[id]];
  }

  /// A compiler that merges equal operations may leave a block's name on one that the embedding reads too.
  void release_early_helpers() {
    IdVector<OperationId, bool> feeds_embedding(slot_.size());
    for (const OperationId id : graph_.flowing() | std::views::reverse) {
      if (id >= order_.front().middle) continue;
      const WeightUse& use = graph_.weights(id);
      if (slot_[id] != kNoSlot && use.bytes > 0) continue;
      feeds_embedding[id] =
          (has_module(id) && use.matrices > 0) ||
          std::ranges::any_of(graph_.consumers(id), [&](OperationId next) -> bool { return feeds_embedding[next]; });
      if (feeds_embedding[id]) slot_[id] = kNoSlot;
    }
  }

  /// For each operation, the latest slot among its ancestors that pass `counts`, or kNoSlot.
  template <typename Test>
  [[nodiscard]] IdVector<OperationId, Slot> latest_before(Test counts) const {
    IdVector<OperationId, Slot> latest(slot_.size(), kNoSlot);
    for (const OperationId id : graph_.flowing()) {
      for (const OperationId source : graph_.producers(id)) {
        latest[id] = std::max({latest[id], latest[source], counts(source) ? slot_[source] : kNoSlot});
      }
    }
    return latest;
  }

  /// For each operation, the earliest slot among its descendants that pass `counts`, or kNever.
  template <typename Test>
  [[nodiscard]] IdVector<OperationId, Slot> earliest_after(Test counts) const {
    IdVector<OperationId, Slot> earliest(slot_.size(), kNever);
    for (const OperationId id : graph_.flowing() | std::views::reverse) {
      for (const OperationId next : graph_.consumers(id)) {
        earliest[id] = std::min({earliest[id], earliest[next], counts(next) ? slot_[next] : kNever});
      }
    }
    return earliest;
  }

  /// One wrong name must not drag the model after it into its block. Operations that run between their block's
  /// neighbours are trusted, and the others give way to them.
  void correct_strays() {
    const auto is_trusted = [&](OperationId id) {
      if (slot_[id] == kNoSlot) return false;
      const auto rank = static_cast<std::size_t>(slot_[id] / 3);
      return (rank == 0 || id > order_[rank - 1].middle) && (rank + 1 == order_.size() || id < order_[rank + 1].middle);
    };
    const auto latest = latest_before(is_trusted);
    const auto earliest = earliest_after(is_trusted);
    for (const OperationId id : graph_.flowing()) {
      // An operation with no weights also gives way to trusted readers: a fusion is named after only one of its parts.
      const bool gives_way = slot_[id] != kNoSlot && (!is_trusted(id) || graph_.weights(id).matrices == 0);
      if (gives_way && slot_[id] > earliest[id] && (!is_trusted(id) || latest[id] <= earliest[id])) {
        put(id, earliest[id], Reason::moved_earlier);
      }
    }
    const auto settled = latest_before([](OperationId) { return true; });
    for (const OperationId id : graph_.flowing()) {
      if (slot_[id] != kNoSlot && slot_[id] < settled[id]) put(id, settled[id], Reason::moved_later);
      const Reason reason = placement_.reason[id];
      if ((reason == Reason::moved_later || reason == Reason::moved_earlier) && graph_.weights(id).matrices > 0) {
        ++placement_.moved;
      }
    }
  }

  /// What depends on a block goes as early as it can; what depends on none, as late as it can.
  void place_unnamed() {
    const auto is_placed = [&](OperationId id) { return slot_[id] != kNoSlot; };
    const auto latest = latest_before(is_placed);
    needed_by_ = earliest_after(is_placed);
    for (const OperationId id : graph_.flowing()) {
      if (is_placed(id) || latest[id] == kNoSlot) continue;
      if (latest[id] == needed_by_[id]) {
        put(id, latest[id], Reason::inside_block);
      } else {
        put(id, latest[id] + 1, latest[id] == last_block_slot() ? Reason::after_blocks : Reason::between_blocks);
      }
    }
    const auto first_reader = earliest_after(is_placed);
    Slot previous = 0;
    for (const OperationId id : graph_.flowing()) {
      if (is_placed(id)) {
        previous = slot_[id];
      } else if (const Slot reader = first_reader[id]; reader != kNever) {
        put(id, is_block_slot(reader) ? reader - 1 : reader,
            reader == 1 ? Reason::before_blocks : Reason::with_consumer);
      } else if (const Slot source = latest_producer(id); source != kNoSlot) {
        put(id, source, Reason::with_producer);
      } else {
        put(id, previous == last_block_slot() && has_module(id) ? previous + 1 : previous, Reason::schedule);
      }
    }
  }

  [[nodiscard]] Slot latest_producer(OperationId id) const {
    Slot latest = kNoSlot;
    for (const OperationId source : graph_.producers(id)) latest = std::max(latest, slot_[source]);
    return latest;
  }

  [[nodiscard]] std::vector<std::pair<Slot, std::vector<OperationId>>> contents() const {
    std::vector<std::pair<Slot, std::vector<OperationId>>> slots(3 * order_.size());
    for (Slot slot = 0; slot < std::ssize(slots); ++slot) slots[slot].first = slot;
    for (const OperationId id : graph_.flowing()) slots[slot_[id]].second.push_back(id);
    return slots;
  }

  /// The part of a gap that deserves a layer, as first and last index; first > last if none does.
  [[nodiscard]] std::pair<std::size_t, std::size_t> find_core(Slot slot, std::span<const OperationId> gap,
                                                              std::size_t interleaved) const {
    std::pair<std::size_t, std::size_t> core{gap.size(), 0};
    const auto span_of = [&](auto test) {
      for (std::size_t index = 0; index < gap.size(); ++index) {
        if (test(gap[index])) core = {std::min(core.first, index), index};
      }
      return core.first < gap.size();
    };
    const auto is_module = [&](OperationId id) { return has_module(id); };
    const auto has_matrix = [&](OperationId id) { return graph_.weights(id).matrices > 0; };
    if (slot != 0 && slot != last_block_slot() + 1) {
      if (std::ranges::any_of(gap, [&](OperationId id) { return is_module(id) && has_matrix(id); })) span_of(is_module);
      return core;
    }
    if (span_of(is_module)) return core;
    if (!span_of(has_matrix)) return {interleaved, gap.size() - 1};
    return slot == 0 ? std::pair(core.first, core.first) : std::pair(core.second, core.second);
  }

  /// Gives the nameless operations at the edges of a gap to the neighbouring blocks, up to the narrowest point.
  /// The first `interleaved` of them run before the preceding block has ended.
  void trim_gap(Slot slot, std::span<const OperationId> gap, std::size_t interleaved) {
    const bool follows_block = slot % 3 == 2;
    const Slot next_block = follows_block ? slot + 2 : slot + 1;
    const auto [first, last] = find_core(slot, gap, interleaved);
    const std::size_t begin = follows_block ? narrowest_cut(graph_, gap, std::min(first, interleaved), first) : 0;
    std::size_t end = begin;
    if (first < gap.size()) {
      end = next_block > last_block_slot() ? gap.size() : narrowest_cut(graph_, gap, last + 1, gap.size());
    }
    for (const OperationId id : gap.first(begin)) put(id, slot - 1, Reason::with_producer);
    for (const OperationId id : gap.subspan(end)) {
      if (needed_by_[id] != kNever) {
        put(id, next_block, Reason::with_consumer);
      } else if (first == gap.size()) {
        put(id, follows_block ? slot - 1 : next_block, Reason::with_producer);
      }
    }
  }

  /// Moves operations later until each follows its producers and is with those that it is colocated with.
  void push_after_producers() {
    std::unordered_map<std::int64_t, Slot> class_slots;
    for (bool settled = false; !settled;) {
      settled = true;
      for (const OperationId id : graph_.flowing()) {
        const Slot source = latest_producer(id);
        if (source > slot_[id]) put(id, source, Reason::with_producer);
        const std::int64_t colocation = graph_.profile().operations[id].colocation;
        if (colocation < 0 || labels_.stated) continue;
        Slot& shared = class_slots.try_emplace(colocation, slot_[id]).first->second;
        settled = settled && source <= shared;
        shared = std::max(shared, source);
        if (shared != slot_[id]) put(id, shared, Reason::colocated);
      }
    }
  }

  void add_group(std::span<const OperationId> operations, const Group& group) {
    const LayerId layer = placement_.groups.add(group);
    for (const OperationId id : operations) placement_.layer_of[id] = layer;
  }

  void add_cut_groups(std::span<const OperationId> operations) {
    for (const Segment& segment : cut_at_narrow_points(graph_, operations)) {
      add_group(operations.subspan(segment.begin, segment.end - segment.begin),
                {.repeats = segment.repeats && order_.empty()});
    }
    for (const OperationId id : operations) placement_.reason[id] = Reason::narrow_point;
  }

  void make_groups() {
    const auto slots = contents();
    const auto count_matrices = [&](const std::vector<OperationId>& operations) {
      return std::ranges::count_if(operations, [&](OperationId id) { return graph_.weights(id).matrices > 0; });
    };
    std::ptrdiff_t worth_cutting = kMatricesWorthCutting;
    for (const auto& [slot, operations] : slots) {
      if (is_block_slot(slot)) worth_cutting = std::max(worth_cutting, 2 * count_matrices(operations));
    }
    for (const auto& [slot, operations] : slots) {
      if (operations.empty()) continue;
      if (is_block_slot(slot)) {
        add_group(operations, {.block = order_[slot / 3].id});
      } else if (count_matrices(operations) > worth_cutting) {
        add_cut_groups(operations);
      } else {
        add_group(operations, {});
      }
    }
  }

  const ForwardGraph& graph_;
  const Labels& labels_;
  std::vector<OrderedBlock> order_;
  IdVector<OperationId, Slot> slot_;
  IdVector<OperationId, Slot> needed_by_;  ///< The first block downstream.
  IdVector<ScopeId, bool> encloses_block_;
  Placement placement_;
};

}  // namespace

Placement place_flowing(const ForwardGraph& graph, const Labels& labels) { return FlowPlacer(graph, labels).place(); }

}  // namespace pipefit::layering
