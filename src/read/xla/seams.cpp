#include "read/xla/seams.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <boost/unordered/unordered_flat_map.hpp>
#include <map>
#include <string_view>
#include <utility>

#include "read/xla/names.h"

namespace pipefit::xla {
namespace {

/// A larger fusion is left whole, which keeps the search shallow.
constexpr std::uint32_t kLargestSearchedFusion = 1024;

/// Numbers the layers that scopes lie in. Layer 0 is all that is outside them.
class ScopeLayers {
 public:
  explicit ScopeLayers(const std::vector<std::string>& scopes) {
    for (const std::string& scope : scopes) {
      find_numbered(scope, [this](std::string_view family, std::string_view member) {
        const auto [known, is_new] = families_.try_emplace(family, Family{.first_member = member});
        known->second.has_others |= known->second.first_member != member;
        return false;
      });
    }
  }

  std::uint32_t of(std::string_view scope) {
    std::uint32_t layer = 0;
    find_numbered(scope, [&](std::string_view family, std::string_view member) {
      const auto known = families_.find(family);
      if (known == families_.end() || !known->second.has_others) return false;
      layer = layers_.try_emplace(std::string(member), layers_.size() + 1).first->second;
      return true;
    });
    return layer;
  }

 private:
  struct Family {
    std::string_view first_member;
    bool has_others = false;
  };

  /// Gives `accept` each path that ends in a number, without and with the number, until it returns true.
  static void find_numbered(std::string_view scope, const auto& accept) {
    for (std::size_t end = 0; end < scope.size();) {
      end = std::min(scope.find('/', end + 1), scope.size());
      const std::size_t digits = scope.find_last_not_of("0123456789", end - 1) + 1;
      if (digits < end && accept(scope.substr(0, digits), scope.substr(0, end))) return;
    }
  }

  boost::unordered_flat_map<std::string_view, Family> families_;
  boost::unordered_flat_map<std::string, std::uint32_t> layers_;
};

class SeamFinder {
 public:
  SeamFinder(const Module& module, const Flow& flow, const PhasesAndRoles& meaning)
      : module_(module), flow_(flow), meaning_(meaning), layers_(meaning.scopes) {
    for (const std::string& scope : meaning.scopes) layer_of_node_.push_back(layers_.of(scope));
  }

  Seams run() && {
    if (std::ranges::all_of(layer_of_node_, [](std::uint32_t layer) { return layer == 0; })) return {};
    std::vector<bool> is_handed_on(flow_.values.size());
    std::vector<bool> is_stashed(flow_.values.size());
    for (NodeId id = 0; id < flow_.nodes.size(); ++id) {
      if (spans_layers(id)) split(id);
      const auto reads = found_.reads.find(id);
      for (const ValueId input : reads == found_.reads.end() ? flow_.nodes[id].inputs : reads->second.values) {
        const ValueId stored = flow_.origin(input);
        const NodeId producer = flow_.values[stored].producer;
        if (producer != kNone && layer_of_node_[producer] != layer_of_node_[id]) is_handed_on[stored] = true;
        if (meaning_.phases[id] == Phase::backward) is_stashed[stored] = true;
      }
    }
    for (NodeId id = 0; id < flow_.nodes.size() && !found_.seams.empty(); ++id) {
      if (fusion_of(id) != nullptr && flow_.nodes[id].outputs.size() == 1 && is_handed_on[flow_.nodes[id].outputs[0]]) {
        offer_as_twin(id);
      }
    }
    for (Seam& seam : found_.seams) {
      const auto is_enough = [&](ValueId value) {
        return is_stashed[flow_.origin(value)] && meaning_.weights[value] == kNone &&
               count_of(value) >= module_.shape_of(seam.instruction).count;
      };
      seam.needs_stash &= std::ranges::none_of(seam.reads.values, is_enough);
    }
    return std::move(found_);
  }

 private:
  /// What an instruction's name says.
  struct Label {
    OperationName name;
    std::uint32_t layer = kNone;  ///< kNone if it says nothing.
  };

  /// One instruction of the fusion at hand.
  struct Inner {
    std::size_t identity = 0;  ///< Equal for copies of one expression in different fusions.
    std::int64_t largest_input = 0;
    bool has_data = false;   ///< It depends on more than weights and scalars.
    ValueId stored = kNone;  ///< The foreign result that it is.
  };

  [[nodiscard]] std::int64_t count_of(ValueId id) const { return module_.shapes[flow_.values[id].shape].count; }

  [[nodiscard]] const Computation* fusion_of(NodeId id) const {
    const Instruction& instruction = module_.instructions[flow_.nodes[id].instruction];
    if (instruction.opcode != Opcode::kFusion || instruction.callees.count != 1 ||
        instruction.operands.count != flow_.nodes[id].inputs.size() || meaning_.phases[id] == Phase::update) {
      return nullptr;
    }
    const Computation& fused = module_.computations[module_.callees_of(instruction).front()];
    return fused.end - fused.first <= kLargestSearchedFusion && work_ < 4 * kMaxExpansion ? &fused : nullptr;
  }

  /// A copy, a view or a parameter has the name of what it was made from.
  const Label& label_of(InstructionId id) {
    const Instruction& instruction = module_.instructions[id];
    const bool is_own = instruction.operands.count > 0 && !moves_elements(instruction.opcode);
    const std::string_view op_name = instruction.op_name.substr(0, is_own ? instruction.op_name.rfind('/') + 1 : 0);
    const auto [known, is_new] = labels_.try_emplace(op_name);
    if (is_new && !op_name.empty()) {
      Label& label = known->second = {.name = parse_op_name(instruction.op_name)};
      if (label.name.phase || !meaning_.has_backward) label.layer = layers_.of(label.name.scope);
    }
    return known->second;
  }

  bool spans_layers(NodeId id) {
    const Computation* fused = fusion_of(id);
    if (fused == nullptr) return false;
    work_ += fused->end - fused->first;
    for (InstructionId at = fused->first; at < fused->root; ++at) {
      if (const std::uint32_t layer = label_of(at).layer; layer != kNone && layer != layer_of_node_[id]) return true;
    }
    return false;
  }

  /// The value that a parameter of the fusion at hand stands for; kNone for any other instruction.
  [[nodiscard]] ValueId input_at(const Instruction& instruction) const {
    const bool is_input =
        instruction.opcode == Opcode::kParameter && static_cast<std::size_t>(instruction.number) < node_->inputs.size();
    return is_input ? node_->inputs[instruction.number] : kNone;
  }

  void look_inside(NodeId id, const Computation& fused) {
    node_ = &flow_.nodes[id];
    first_ = fused.first;
    inner_.assign(fused.end - fused.first, {});
    for (InstructionId at = fused.first; at < fused.end; ++at) {
      const Instruction& instruction = module_.instructions[at];
      Inner& inner = inner_[at - first_];
      work_ += 1 + instruction.operands.count;
      if (const ValueId input = input_at(instruction); input != kNone) {
        inner = {input, count_of(input), meaning_.weights[input] == kNone && count_of(input) > 1};
        continue;
      }
      inner.identity = boost::hash_value(std::tuple(instruction.type, instruction.op_name, module_.shape_of(at).count));
      for (const InstructionId operand_id : module_.operands_of(instruction)) {
        const Inner& operand = inner_[operand_id - first_];
        boost::hash_combine(inner.identity, operand.identity);
        if (instruction.opcode == Opcode::kBitcast) inner.identity = operand.identity;
        inner.largest_input = std::max(inner.largest_input, operand.largest_input);
        inner.has_data |= operand.has_data;
      }
    }
  }

  /// A forward tensor that is larger than what it is made from is a table, such as a mask, that layers share by chance.
  bool is_seam(InstructionId id, std::uint32_t reader_layer) {
    const Label& label = label_of(id);
    const Inner& inner = inner_[id - first_];
    const Shape& shape = module_.shape_of(id);
    const bool is_gradient = label.name.phase == Phase::backward && !label.name.is_recomputed;
    return label.layer != kNone && label.layer != reader_layer && inner.has_data && !shape.is_tuple() &&
           (is_gradient || shape.count <= inner.largest_input);
  }

  [[nodiscard]] InstructionId past_views(InstructionId id) const {
    while (module_.instructions[id].opcode == Opcode::kBitcast && module_.instructions[id].operands.count == 1) {
      id = module_.operands_of(module_.instructions[id]).front();
    }
    return id;
  }

  Reads reads_of(InstructionId root, std::uint32_t layer) {
    Reads reads;
    std::vector<bool> is_needed(root + 1 - first_);
    std::vector<bool> is_rearranged(is_needed.size());
    is_needed.back() = true;
    work_ += is_needed.size();
    for (InstructionId at = root + 1; at-- > first_;) {
      if (!is_needed[at - first_]) continue;
      const Instruction& instruction = module_.instructions[at];
      if (const ValueId input = input_at(instruction); input != kNone) {
        reads.values.push_back(input);
        const bool is_alike = flow_.values[input].shape == module_.instructions[root].shape;
        if (is_alike && !is_rearranged[at - first_]) reads.reusable.push_back(input);
      } else if (inner_[at - first_].stored != kNone) {
        reads.values.push_back(inner_[at - first_].stored);
      } else if (at != root && is_seam(at, layer)) {
        reads.seams.push_back(seam_at(at));
      } else {
        const bool rearranges = is_rearranged[at - first_] || !is_elementwise(instruction.opcode);
        for (const InstructionId operand : module_.operands_of(instruction)) {
          if (instruction.opcode == Opcode::kTuple && inner_[past_views(operand) - first_].stored != kNone) continue;
          is_needed[operand - first_] = true;
          if (rearranges) is_rearranged[operand - first_] = true;
        }
      }
    }
    return reads;
  }

  SeamId seam_at(InstructionId id) {
    const std::size_t identity = inner_[id - first_].identity;
    if (const auto known = seam_ids_.find(identity); known != seam_ids_.end()) return known->second;
    const Label label = label_of(id);
    Reads reads = reads_of(id, label.layer);
    const auto is_backward = [&](ValueId value) {
      const NodeId producer = flow_.values[value].producer;
      return producer != kNone && meaning_.phases[producer] != Phase::forward && meaning_.weights[value] == kNone;
    };
    const bool is_forward = label.name.phase != Phase::backward && std::ranges::none_of(reads.values, is_backward);
    found_.seams.push_back({.instruction = id,
                            .scope = label.name.scope,
                            .phase = is_forward ? Phase::forward : Phase::backward,
                            .reads = std::move(reads)});
    return seam_ids_[identity] = static_cast<SeamId>(found_.seams.size() - 1);
  }

  /// GPUs merge fusions that read the same tensor, whichever layers they are in.
  void take_foreign_results(NodeId id, const Instruction& root) {
    if (root.opcode != Opcode::kTuple || root.operands.count != node_->outputs.size()) return;
    std::map<InstructionId, ValueId> results;
    for (std::size_t leaf = 0; leaf < root.operands.count; ++leaf) {
      const InstructionId at = past_views(module_.operands_of(root)[leaf]);
      if (is_seam(at, layer_of_node_[id])) results.emplace(at, node_->outputs[leaf]);
    }
    if (results.size() == node_->outputs.size()) return;
    for (const auto& [at, value] : results) {
      const Label label = label_of(at);
      found_.foreign[id].push_back({value, at, label.name.scope, reads_of(at, label.layer)});
      inner_[at - first_].stored = value;
    }
  }

  void split(NodeId id) {
    const Computation* fused = fusion_of(id);
    if (fused == nullptr) return;
    look_inside(id, *fused);
    take_foreign_results(id, module_.instructions[fused->root]);
    Reads reads = reads_of(fused->root, layer_of_node_[id]);
    if (reads.seams.empty() && !found_.foreign.contains(id)) return;
    for (const SeamId seam : reads.seams) found_.seams[seam].needs_stash |= meaning_.phases[id] == Phase::backward;
    found_.reads[id] = std::move(reads);
  }

  void offer_as_twin(NodeId id) {
    const Computation& fused = *fusion_of(id);
    look_inside(id, fused);
    const auto seam = seam_ids_.find(inner_[fused.root - first_].identity);
    if (seam != seam_ids_.end()) found_.seams[seam->second].twin = node_->outputs.front();
  }

  const Module& module_;
  const Flow& flow_;
  const PhasesAndRoles& meaning_;
  ScopeLayers layers_;
  std::vector<std::uint32_t> layer_of_node_;
  boost::unordered_flat_map<std::string_view, Label> labels_;  ///< By name, without its primitive.
  boost::unordered_flat_map<std::size_t, SeamId> seam_ids_;
  std::size_t work_ = 0;  ///< Calls can repeat a fusion without end, so the search stops at a limit.
  Seams found_;
  // The fusion at hand.
  const Node* node_ = nullptr;
  InstructionId first_ = 0;
  std::vector<Inner> inner_;
};

}  // namespace

Seams find_seams(const Module& module, const Flow& flow, const PhasesAndRoles& meaning) {
  return SeamFinder(module, flow, meaning).run();
}

}  // namespace pipefit::xla
