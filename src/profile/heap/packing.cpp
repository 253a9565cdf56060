#include "profile/heap/packing.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>
#include <vector>

#include "profile/events.h"

namespace pipefit::heap {
namespace {

/// Both searches compare buffers in pairs. This bound on the comparisons keeps the time linear for a huge program.
/// The largest buffers come first, so what is left when it runs out is small.
std::int64_t comparison_budget(std::size_t buffers) { return 4'000'000 + (100 * static_cast<std::int64_t>(buffers)); }

/// When one allocation is in use.
class Timeline {
 public:
  [[nodiscard]] bool has_room(std::span<const Buffer> buffers, std::uint32_t id) const {
    const Buffer& buffer = buffers[id];
    if (buffer.first < idle_from_ || buffer.last > idle_until_) return false;
    auto other = std::ranges::lower_bound(uses_, buffer.first, {}, &Use::last);
    for (; other != uses_.end() && other->first <= buffer.last; ++other) {
      if (buffer.reuses != other->buffer && buffers[other->buffer].reuses != id) return false;
    }
    return true;
  }

  void add(const Buffer& buffer, std::uint32_t id, std::uint32_t end) {
    const Use use{buffer.first, buffer.last, id};
    uses_.insert(std::ranges::upper_bound(uses_, use), use);
    if (buffer.first == 0) idle_from_ = buffer.last;
    if (buffer.last == end) idle_until_ = buffer.first;
  }

 private:
  struct Use {
    std::uint32_t first;
    std::uint32_t last;
    std::uint32_t buffer;
    auto operator<=>(const Use&) const = default;
  };
  std::uint32_t idle_from_ = 0;
  std::uint32_t idle_until_ = kNoBuffer;
  std::vector<Use> uses_;
};

/// Buffers that follow each other in one place.
struct Chain {
  Bytes bytes = 0;
  std::uint32_t first = 0;
  std::uint32_t last = 0;
};

/// The chains placed so far, indexed by the periods of the schedule that they touch.
class Placed {
 public:
  explicit Placed(std::uint32_t last_step) : periods_((last_step / kPeriod) + 1) {}

  /// Puts a chain in the tightest gap that is free for its whole life, and returns its end.
  Bytes place(const Chain& chain, Bytes alignment, std::int64_t& budget) {
    const std::uint32_t first_period = chain.first / kPeriod;
    taken_.clear();
    for (std::uint32_t period = first_period; period <= chain.last / kPeriod; ++period) {
      const auto collect = [&](const std::vector<Entry>& entries) {
        for (const Entry& entry : entries) {
          if (entry.first <= chain.last && entry.last >= chain.first) taken_.emplace_back(entry.begin, entry.end);
        }
        budget -= 1 + std::ssize(entries);
      };
      collect(periods_[period].starting);
      if (period == first_period) collect(periods_[period].continuing);
    }
    budget -= 4 * std::ssize(taken_);
    const Bytes offset = tightest_gap(chain.bytes);
    const Entry entry{offset, round_up(offset + chain.bytes, alignment), chain.first, chain.last};
    periods_[first_period].starting.push_back(entry);
    for (std::uint32_t period = first_period + 1; period <= chain.last / kPeriod; ++period) {
      periods_[period].continuing.push_back(entry);
      budget -= 8;
    }
    return offset + chain.bytes;
  }

 private:
  static constexpr std::uint32_t kPeriod = 128;
  struct Entry {
    Bytes begin;
    Bytes end;
    std::uint32_t first;
    std::uint32_t last;
  };
  struct Period {
    std::vector<Entry> starting;
    std::vector<Entry> continuing;
  };

  Bytes tightest_gap(Bytes bytes) {
    std::ranges::sort(taken_);
    Bytes top = 0;
    std::pair<Bytes, Bytes> best{kMaxBytes, -1};
    for (const auto& [begin, end] : taken_) {
      if (begin - top >= bytes) best = std::min(best, {begin - top, top});
      top = std::max(top, end);
    }
    return best.second >= 0 ? best.second : top;
  }

  std::vector<Period> periods_;
  std::vector<std::pair<Bytes, Bytes>> taken_;
};

std::vector<Chain> chains_of(std::span<const Buffer> buffers) {
  std::vector<Chain> chains;
  std::vector<std::uint32_t> chain_of(buffers.size(), kNoBuffer);
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    const Buffer& buffer = buffers[id];
    if (buffer.allocation != kNoBuffer || buffer.bytes == 0) continue;
    if (buffer.reuses != kNoBuffer && chain_of[buffer.reuses] != kNoBuffer) {
      chain_of[id] = chain_of[buffer.reuses];
      chains[chain_of[id]].last = buffer.last;
    } else {
      chain_of[id] = static_cast<std::uint32_t>(chains.size());
      chains.push_back({buffer.bytes, buffer.first, buffer.last});
    }
  }
  return chains;
}

struct Packed {
  Bytes bytes = 0;
  bool is_complete = true;
};

template <typename Key>
Packed pack_in_order(std::vector<Chain> chains, std::uint32_t last_step, Bytes alignment, Key key) {
  std::ranges::stable_sort(chains, std::greater(), key);
  Placed placed(last_step);
  Packed packed;
  std::int64_t budget = comparison_budget(chains.size());
  for (const Chain& chain : chains) {
    if (budget < 0) return {.bytes = packed.bytes, .is_complete = false};
    packed.bytes = std::max(packed.bytes, placed.place(chain, alignment, budget));
  }
  return packed;
}

BytesByRole fullest_moment(std::span<const Buffer> buffers) {
  std::vector<std::uint32_t> ends(buffers.size());
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    const Buffer& buffer = buffers[id];
    ends[id] = buffer.last + 1;
    if (buffer.allocation == kNoBuffer && buffer.reuses != kNoBuffer &&
        buffers[buffer.reuses].allocation == kNoBuffer) {
      ends[buffer.reuses] = buffer.first;
    }
  }
  EventStream events;
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    if (buffers[id].allocation == kNoBuffer) events.hold({buffers[id].first, ends[id]}, buffers[id].bytes);
  }
  const std::uint32_t step = events.peak().step;
  BytesByRole roles;
  for (std::size_t id = 0; id < buffers.size(); ++id) {
    const Buffer& buffer = buffers[id];
    if (buffer.allocation == kNoBuffer && buffer.first <= step && step < ends[id]) roles[buffer.role] += buffer.bytes;
  }
  return roles;
}

std::uint32_t last_step_of(std::span<const Buffer> buffers) {
  return buffers.empty() ? 0 : std::ranges::max_element(buffers, {}, &Buffer::last)->last;
}

}  // namespace

void lend_allocations(std::span<Buffer> buffers, std::span<const Bytes> allocation_bytes) {
  // Largest first, so that the allocations which are large enough for a buffer are a prefix.
  std::vector<std::uint32_t> lenders(allocation_bytes.size());
  std::iota(lenders.begin(), lenders.end(), 0);
  std::ranges::stable_sort(lenders, std::greater(), [&](std::uint32_t id) { return allocation_bytes[id]; });
  std::vector<Timeline> timelines(lenders.size());
  std::vector<std::pair<Bytes, std::uint32_t>> borrowers;  // Sizes are negated, so that the largest sorts first.
  const std::uint32_t end = last_step_of(buffers);
  for (std::uint32_t id = 0; id < buffers.size(); ++id) {
    if (buffers[id].allocation != kNoBuffer) {
      timelines[buffers[id].allocation].add(buffers[id], id, end);
    } else if (buffers[id].bytes > 0) {
      borrowers.emplace_back(-buffers[id].bytes, id);
    }
  }
  std::ranges::sort(borrowers);

  std::int64_t budget = comparison_budget(buffers.size());
  std::size_t large_enough = 0;
  for (const std::uint32_t id : std::views::values(borrowers)) {
    Buffer& buffer = buffers[id];
    while (large_enough < lenders.size() && allocation_bytes[lenders[large_enough]] >= buffer.bytes) ++large_enough;
    const std::uint32_t forbidden = buffer.copies == kNoBuffer ? kNoBuffer : buffers[buffer.copies].allocation;
    const auto borrow = [&](std::uint32_t allocation) {
      --budget;
      if (allocation == kNoBuffer || allocation == forbidden || allocation_bytes[allocation] < buffer.bytes ||
          !timelines[allocation].has_room(buffers, id)) {
        return false;
      }
      buffer.allocation = allocation;
      timelines[allocation].add(buffer, id, end);
      return true;
    };
    bool is_placed = std::ranges::any_of(buffer.operands,
                                         [&](std::uint32_t operand) { return borrow(buffers[operand].allocation); });
    for (std::size_t rank = large_enough; !is_placed && rank > 0 && budget > 0; --rank) {
      is_placed = borrow(lenders[rank - 1]);
    }
  }
}

Heap pack_heap(std::span<const Buffer> buffers, Bytes alignment) {
  const std::uint32_t last_step = last_step_of(buffers);
  const std::vector<Chain> chains = chains_of(buffers);
  Heap heap{.fullest = fullest_moment(buffers)};
  const Bytes live = std::accumulate(heap.fullest.values.begin(), heap.fullest.values.end(), Bytes{0});
  const Packed by_size = pack_in_order(chains, last_step, alignment, [](const Chain& chain) {
    return std::pair(chain.bytes, chain.last - chain.first);
  });
  heap.bytes = std::max(by_size.bytes, live);
  if (by_size.is_complete && heap.bytes > live) {
    const Packed by_life = pack_in_order(chains, last_step, alignment, [](const Chain& chain) {
      return std::pair(chain.last - chain.first, chain.bytes);
    });
    if (by_life.is_complete) heap.bytes = std::min(heap.bytes, by_life.bytes);
  }
  return heap;
}

}  // namespace pipefit::heap
