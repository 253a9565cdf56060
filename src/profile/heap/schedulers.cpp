#include "profile/heap/schedulers.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <queue>
#include <ranges>
#include <tuple>
#include <utility>

namespace pipefit::heap {
namespace {

using Order = std::vector<std::uint32_t>;
using Instruction = Computation::Instruction;

/// The bytes that an instruction allocates as it runs.
Bytes bytes_made(const Computation& computation, std::uint32_t id) {
  const Instruction& instruction = computation.instructions[id];
  Bytes bytes = 0;
  if (instruction.kind != Instruction::Kind::work) return bytes;
  for (const std::uint32_t array : instruction.arrays) {
    if (computation.arrays[array].maker == id) bytes += computation.arrays[array].bytes;
  }
  return bytes;
}

/// Each instruction straight after its operands, which are visited in the order that `arrange` leaves them in.
Order post_order(const Computation& computation, const auto& arrange) {
  Order order;
  std::vector<bool> is_entered(computation.instructions.size());
  std::vector<std::pair<std::uint32_t, bool>> stack{{static_cast<std::uint32_t>(is_entered.size() - 1), false}};
  while (!stack.empty()) {
    const auto [id, is_leaving] = stack.back();
    stack.pop_back();
    if (is_leaving) order.push_back(id);
    if (is_entered[id]) continue;
    is_entered[id] = true;
    stack.emplace_back(id, true);
    Indices operands = computation.instructions[id].operands;
    arrange(operands);
    for (const std::uint32_t operand : std::views::reverse(operands)) stack.emplace_back(operand, false);
  }
  return order;
}

/// Visits first the operand with the most fan-out behind it, then the one with the most bytes. Both sums count an
/// instruction once for each path to it, so XLA caps them.
Order depth_first_order(const Computation& computation, const Order& plain) {
  using Sums = std::pair<std::int64_t, Bytes>;
  std::vector<Sums> behind(plain.size());
  Bytes bytes_so_far = 0;
  for (const std::uint32_t id : plain) {
    const Instruction& instruction = computation.instructions[id];
    if (instruction.kind == Instruction::Kind::argument) continue;
    auto& [fan_out, bytes] = behind[id];
    fan_out = std::max<std::int64_t>(std::ssize(instruction.users) - 1, 0);
    bytes = bytes_made(computation, id);
    bytes_so_far += bytes;
    for (const std::uint32_t operand : instruction.operands) {
      fan_out = std::min<std::int64_t>(fan_out + behind[operand].first, std::ssize(plain));
      bytes = std::min(bytes + behind[operand].second, bytes_so_far);
    }
  }
  const auto comes_first = [&](std::uint32_t a, std::uint32_t b) {
    return std::tie(behind[b], computation.instructions[a].name, a) <
           std::tie(behind[a], computation.instructions[b].name, b);
  };
  return post_order(computation, [&](Indices& operands) { std::ranges::sort(operands, comes_first); });
}

/// Always runs the ready instruction that frees the most bytes, less those that it makes. Ties go to the one with more
/// users, then to the one that was rated last. As in XLA, a ready instruction is rated again only when another user of
/// one of its operands runs: it does not notice that it has become the last to read an array through a different view.
class GreedyScheduler {
 public:
  explicit GreedyScheduler(const Computation& computation)
      : computation_(computation), states_(computation.instructions.size()), unrun_readers_(computation.arrays.size()) {
    std::vector<std::uint32_t> last_reader(computation.arrays.size(), kNoBuffer);
    for (std::uint32_t id = 0; id < states_.size(); ++id) {
      states_[id].waiting = computation.instructions[id].operands.size();
      for (const std::uint32_t operand : computation.instructions[id].operands) {
        for (const std::uint32_t array : computation.instructions[operand].arrays) {
          if (std::exchange(last_reader[array], id) == id) continue;
          states_[id].reads.push_back(array);
          ++unrun_readers_[array];
        }
      }
    }
  }

  Order run() && {
    Order order;
    for (std::uint32_t id = 0; id < states_.size(); ++id) rate(id);
    while (!ready_.empty()) {
      const std::uint32_t id = std::get<3>(ready_.top());
      ready_.pop();
      if (std::exchange(states_[id].has_run, true)) continue;  // A rating only rises, so this is an older one.
      order.push_back(id);
      bool leaves_one_reader = false;
      for (const std::uint32_t array : states_[id].reads) leaves_one_reader |= --unrun_readers_[array] == 1;
      for (const std::uint32_t user : computation_.instructions[id].users) {
        --states_[user].waiting;
        rate(user);
      }
      if (!leaves_one_reader) continue;
      for (const std::uint32_t operand : computation_.instructions[id].operands) {
        for (const std::uint32_t user : computation_.instructions[operand].users) rate(user);
      }
    }
    return order;
  }

 private:
  struct State {
    Indices reads;            ///< Arrays.
    std::size_t waiting = 0;  ///< For how many operands.
    std::optional<Bytes> rating;
    bool has_run = false;
  };

  void rate(std::uint32_t id) {
    State& state = states_[id];
    if (state.waiting > 0 || state.has_run) return;
    Bytes freed = -bytes_made(computation_, id);
    for (const std::uint32_t read : state.reads) {
      const Computation::Array& array = computation_.arrays[read];
      const bool is_argument = computation_.instructions[array.maker].kind == Instruction::Kind::argument;
      if (unrun_readers_[read] == 1 && !is_argument) freed += array.bytes;
    }
    const Instruction& instruction = computation_.instructions[id];
    if (instruction.is_scalar) freed = std::numeric_limits<Bytes>::max();
    if (std::exchange(state.rating, freed) != freed) ready_.emplace(freed, instruction.users.size(), ++ratings_, id);
  }

  const Computation& computation_;
  std::vector<State> states_;
  std::vector<std::size_t> unrun_readers_;  ///< By array.
  std::priority_queue<std::tuple<Bytes, std::size_t, std::size_t, std::uint32_t>> ready_;
  std::size_t ratings_ = 0;
};

Bytes peak_of(const Computation& computation, const Order& order) {
  std::vector<std::size_t> first(computation.arrays.size());
  std::vector<std::size_t> last(first.size());
  for (std::size_t step = 1; step <= order.size(); ++step) {
    const Instruction& instruction = computation.instructions[order[step - 1]];
    if (instruction.kind != Instruction::Kind::work) continue;
    for (const std::uint32_t array : instruction.arrays) {
      if (computation.arrays[array].maker == order[step - 1]) first[array] = last[array] = step;
    }
    for (const std::uint32_t operand : instruction.operands) {
      for (const std::uint32_t array : computation.instructions[operand].arrays) last[array] = step;
    }
  }
  std::vector<Bytes> change(order.size() + 2);
  for (std::size_t id = 0; id < first.size(); ++id) {
    const Computation::Array& array = computation.arrays[id];
    const bool is_in_place = array.overwrites != kNoBuffer && !computation.arrays[array.overwrites].stays &&
                             last[array.overwrites] == first[id];
    change[first[id] + (is_in_place ? 1 : 0)] += array.bytes;
    if (!array.stays) change[last[id] + 1] -= array.bytes;
  }
  Bytes live = 0;
  Bytes peak = 0;
  for (const Bytes bytes : change) peak = std::max(peak, live += bytes);
  return peak;
}

}  // namespace

std::vector<std::uint32_t> least_memory_order(const Computation& computation) {
  const Order plain = post_order(computation, [](Indices&) {});
  const std::vector<Order> orders{GreedyScheduler(computation).run(), depth_first_order(computation, plain), plain};
  return *std::ranges::min_element(orders, {}, [&](const Order& order) { return peak_of(computation, order); });
}

}  // namespace pipefit::heap
