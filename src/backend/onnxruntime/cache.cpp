#include "backend/onnxruntime/cache.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>

#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"

namespace pipefit {
namespace {

constexpr int kLeastCacheRank = 3;  // Masks, positions and rotary tables have less.

bool name_has(std::string_view name, std::initializer_list<std::string_view> words) {
  const std::string lower = to_lower(name);
  return std::ranges::any_of(words, [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

/// Which inputs of an attention operator are past keys and values.
std::vector<std::size_t> past_positions(const onnx::NodeProto& node) {
  const std::string_view type = node.op_type();
  if (type == "GroupQueryAttention" || type == "SparseAttention" || type == "PagedAttention") return {3, 4};
  if (type == "MultiHeadAttention") return {6, 7};
  if (type == "QAttention") return {8};
  if (type == "Attention" && graph::is_standard(node)) return {4, 5};
  if (type == "Attention" || type == "DecoderMaskedSelfAttention") return {4};
  return {};
}

bool is_attention_past(const graph::Model& model, graph::TensorId id) {
  return std::ranges::any_of(model.tensor(id).consumers, [&](int node) {
    const auto inputs = model.inputs(node);
    return std::ranges::any_of(past_positions(model.node(node)),
                               [&](std::size_t i) { return i < inputs.size() && inputs[i] == id; });
  });
}

bool is_attention_present(const graph::Model& model, graph::TensorId id) {
  const int node = model.tensor(id).producer;
  if (node < 0) return false;
  const auto position = std::ranges::find(model.outputs(node), id) - model.outputs(node).begin();
  return position >= 1 && position <= std::ssize(past_positions(model.node(node)));
}

}  // namespace

CacheTensors cache_tensors(const graph::Model& model, const graph::Shapes& shapes) {
  const auto could_be_cache = [&](graph::TensorId id) {
    return (!shapes[id].ranked || shapes[id].rank() >= kLeastCacheRank) &&
           !name_has(model.tensor(id).name, {"mask", "indirection"});
  };
  CacheTensors cache;
  for (const graph::TensorId id : model.outputs()) {
    const std::string_view name = model.tensor(id).name;
    const bool named =
        name_has(name, {"past_key", "cache"}) || (name_has(name, {"present"}) && !name_has(name, {"represent"}));
    if (could_be_cache(id) && (named || is_attention_present(model, id))) cache.present.push_back(id);
  }
  // A forecaster has "past_values" too, but returns no present.
  const bool returns_cache = !cache.present.empty();
  for (const graph::TensorId id : model.inputs()) {
    const std::string_view name = model.tensor(id).name;
    const bool named = name_has(name, {"past_key", "cache"}) || (returns_cache && name_has(name, {"past"}));
    if (could_be_cache(id) && (named || is_attention_past(model, id))) cache.past.push_back(id);
  }
  return cache;
}

}  // namespace pipefit
