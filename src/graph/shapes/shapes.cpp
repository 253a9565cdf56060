#include "pipefit/graph/shapes.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/failure.h"

namespace pipefit::graph {
namespace {

std::vector<std::int64_t> unknown_as_one(std::vector<std::int64_t> dims) {
  std::ranges::replace(dims, kUnknownDim, 1);
  return dims;
}

bool has_unknown(const std::vector<std::int64_t>& dims) { return std::ranges::find(dims, kUnknownDim) != dims.end(); }

template <typename Measure>
std::int64_t sum_over_items(const TensorType& sequence, Measure measure) {
  std::int64_t total = 0;
  for (const TensorType& item : sequence.items) {
    if (__builtin_add_overflow(total, (item.*measure)(), &total)) {
      throw failure("sequence_size_overflow");
    }
  }
  return total;
}

}  // namespace

TensorType TensorType::of(ElementType element, std::vector<std::int64_t> dims) {
  return {.element = element, .dims = std::move(dims), .ranked = true, .is_sequence = false, .items = {}};
}

bool TensorType::resolved() const {
  if (is_sequence) return ranked && std::ranges::all_of(items, &TensorType::resolved);
  return ranked && element != onnx::TensorProto::UNDEFINED && !has_unknown(dims);
}

std::int64_t TensorType::elements() const {
  if (is_sequence) return sum_over_items(*this, &TensorType::elements);
  return has_unknown(dims) ? element_count(unknown_as_one(dims)) : element_count(dims);
}

std::int64_t TensorType::bytes() const {
  if (is_sequence) return sum_over_items(*this, &TensorType::bytes);
  return has_unknown(dims) ? tensor_bytes(element, unknown_as_one(dims)) : tensor_bytes(element, dims);
}

std::string to_string(const TensorType& type) {
  if (type.is_sequence) {
    return fmt::format("sequence of {} {} tensors", type.ranked ? std::to_string(type.items.size()) : "?",
                       element_name(type.element));
  }
  std::string sizes = type.ranked ? "" : "...";
  for (const std::int64_t size : type.dims) {
    if (!sizes.empty()) sizes += ", ";
    sizes += size == kUnknownDim ? "?" : std::to_string(size);
  }
  return fmt::format("{}[{}]", element_name(type.element), sizes);
}

const TensorType& Shapes::at(std::string_view name) const {
  const auto id = graph_->find(name);
  if (!id) throw Error(fmt::format("the graph has no tensor named {}", name));
  return (*this)[*id];
}

std::optional<std::vector<std::int64_t>> Shapes::integers(TensorId id) const {
  if (id == kNoTensor || values_[id.index()] == nullptr) return std::nullopt;
  return read_integers(*values_[id.index()]);
}

std::optional<std::vector<double>> Shapes::reals(TensorId id) const {
  if (id == kNoTensor || values_[id.index()] == nullptr) return std::nullopt;
  return read_reals(*values_[id.index()]);
}

std::span<const SubgraphRun> Shapes::runs(int node) const {
  const auto found = runs_.find(node);
  return found != runs_.end() ? std::span(found->second) : std::span<const SubgraphRun>();
}

}  // namespace pipefit::graph
