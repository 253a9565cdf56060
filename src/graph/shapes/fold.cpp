#include "graph/shapes/fold.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

constexpr std::int64_t kMaxFoldedIntegers = 256;
constexpr std::int64_t kMaxFoldedReals = 16;

using Sizes = std::vector<std::int64_t>;

Sizes strides_of(const Sizes& dims) {
  Sizes strides(dims.size(), 1);
  std::exclusive_scan(dims.rbegin(), dims.rend(), strides.rbegin(), std::int64_t{1}, std::multiplies());
  return strides;
}

/// The flat offset of each element of a view that has shape `dims` and steps by `strides`.
std::vector<std::size_t> view_offsets(const Sizes& dims, const Sizes& strides, std::int64_t start) {
  std::vector<std::size_t> offsets(static_cast<std::size_t>(element_count(dims)));
  for (std::size_t flat = 0; flat < offsets.size(); ++flat) {
    auto rest = static_cast<std::int64_t>(flat);
    std::int64_t offset = start;
    for (std::size_t axis = dims.size(); axis-- > 0; rest /= dims[axis]) offset += (rest % dims[axis]) * strides[axis];
    offsets[flat] = static_cast<std::size_t>(offset);
  }
  return offsets;
}

/// Evaluates one output of a node whose inputs are all known, in 64-bit integers or in doubles.
template <typename Number>
class ConstantFolder {
 public:
  using Numbers = std::vector<Number>;
  using Result = std::optional<Numbers>;

  ConstantFolder(const NodeView& node, std::size_t output)
      : node_(node), output_(output), dims_(node.outputs[output].dims) {}

  [[nodiscard]] Result run() const {
    const std::string_view type = node_.proto->op_type();
    if (const auto rule = rearrangements().find(type); rule != rearrangements().end()) return (this->*rule->second)();
    if (const auto rule = unary_operations().find(type); rule != unary_operations().end()) {
      Numbers values = input(0);
      std::ranges::transform(values, values.begin(), rule->second);
      return values;
    }
    if (const auto rule = binary_operations().find(type); rule != binary_operations().end())
      return combine(rule->second);
    return std::nullopt;
  }

 private:
  using Unary = Number (*)(Number);
  using Binary = std::optional<Number> (*)(Number, Number);
  using Maybe = std::optional<Number>;
  static constexpr bool kIntegers = std::is_integral_v<Number>;

  static const std::unordered_map<std::string_view, Result (ConstantFolder::*)() const>& rearrangements() {
    static const std::unordered_map<std::string_view, Result (ConstantFolder::*)() const> kRules{
        {"Cast", &ConstantFolder::same},
        {"CastLike", &ConstantFolder::same},
        {"Flatten", &ConstantFolder::same},
        {"Identity", &ConstantFolder::same},
        {"Reshape", &ConstantFolder::same},
        {"Squeeze", &ConstantFolder::same},
        {"Unsqueeze", &ConstantFolder::same},
        {"Clip", &ConstantFolder::clip},
        {"Concat", &ConstantFolder::concat},
        {"ConstantOfShape", &ConstantFolder::fill},
        {"Expand", &ConstantFolder::expand},
        {"CumSum", &ConstantFolder::running_sum},
        {"NonZero", &ConstantFolder::non_zero},
        {"Gather", &ConstantFolder::gather},
        {"Mod", &ConstantFolder::modulo},
        {"Range", &ConstantFolder::range},
        {"ReduceMax", &ConstantFolder::reduce},
        {"ReduceMin", &ConstantFolder::reduce},
        {"ReduceProd", &ConstantFolder::reduce},
        {"ReduceSum", &ConstantFolder::reduce},
        {"ScatterElements", &ConstantFolder::scatter},
        {"ScatterND", &ConstantFolder::scatter},
        {"Slice", &ConstantFolder::slice},
        {"Split", &ConstantFolder::split},
        {"Tile", &ConstantFolder::tile},
        {"Transpose", &ConstantFolder::transpose},
        {"Where", &ConstantFolder::where},
    };
    return kRules;
  }

  static const std::unordered_map<std::string_view, Unary>& unary_operations() {
    static const std::unordered_map<std::string_view, Unary> kRules{
        {"Abs", [](Number x) { return x < 0 ? subtract(0, x).value_or(x) : x; }},
        {"Ceil", [](Number x) { return kIntegers ? x : static_cast<Number>(std::ceil(x)); }},
        {"Floor", [](Number x) { return kIntegers ? x : static_cast<Number>(std::floor(x)); }},
        {"Neg", [](Number x) { return subtract(0, x).value_or(x); }},
        {"Not", [](Number x) { return static_cast<Number>(x == 0); }},
        {"Reciprocal", [](Number x) { return divide(1, x).value_or(x); }},
        {"Relu", [](Number x) { return std::max<Number>(x, 0); }},
        {"Round", [](Number x) { return kIntegers ? x : static_cast<Number>(std::nearbyint(x)); }},
        {"Sqrt", [](Number x) { return kIntegers ? x : static_cast<Number>(std::sqrt(x)); }},
    };
    return kRules;
  }

  static const std::unordered_map<std::string_view, Binary>& binary_operations() {
    static const std::unordered_map<std::string_view, Binary> kRules{
        {"Add", add},
        {"Sum", add},
        {"Sub", subtract},
        {"Mul", multiply},
        {"Prod", multiply},
        {"Div", divide},
        {"Pow", power},
        {"Max", [](Number a, Number b) { return Maybe(std::max(a, b)); }},
        {"Min", [](Number a, Number b) { return Maybe(std::min(a, b)); }},
        {"Equal", test<std::equal_to<>>},
        {"Less", test<std::less<>>},
        {"Greater", test<std::greater<>>},
        {"LessOrEqual", test<std::less_equal<>>},
        {"GreaterOrEqual", test<std::greater_equal<>>},
        {"And", test<std::logical_and<>>},
        {"Or", test<std::logical_or<>>},
        {"Xor", test<std::not_equal_to<>>},
    };
    return kRules;
  }

  template <typename Predicate>
  static Maybe test(Number a, Number b) {
    return static_cast<Number>(Predicate()(a, b));
  }

  // Integer results that overflow stay unknown.
  static Maybe add(Number a, Number b) {
    if constexpr (kIntegers) return __builtin_add_overflow(a, b, &a) ? Maybe() : a;
    return a + b;
  }
  static Maybe subtract(Number a, Number b) {
    if constexpr (kIntegers) return __builtin_sub_overflow(a, b, &a) ? Maybe() : a;
    return a - b;
  }
  static Maybe multiply(Number a, Number b) {
    if constexpr (kIntegers) return __builtin_mul_overflow(a, b, &a) ? Maybe() : a;
    return a * b;
  }
  static Maybe divide(Number a, Number b) {
    if (kIntegers && b == 0) return std::nullopt;
    return b == -1 ? subtract(0, a) : a / b;
  }
  static Maybe power(Number a, Number b) {
    const double result = std::pow(static_cast<double>(a), static_cast<double>(b));
    return !kIntegers || std::abs(result) < 0x1p53 ? Maybe(static_cast<Number>(result)) : std::nullopt;
  }

  [[nodiscard]] static Numbers read(const onnx::TensorProto& tensor) {
    if constexpr (kIntegers) {
      return read_integers(tensor);
    } else {
      return read_reals(tensor);
    }
  }

  [[nodiscard]] const onnx::TensorProto& known(std::size_t i) const {
    if (node_.value(i) == nullptr) throw ShapeMismatch("an input is missing");
    return *node_.value(i);
  }
  [[nodiscard]] Numbers input(std::size_t i) const { return read(known(i)); }
  [[nodiscard]] std::size_t count() const { return static_cast<std::size_t>(element_count(dims_)); }
  [[nodiscard]] std::size_t axis(const Sizes& dims) const {
    return checked_axis(get_int(*node_.proto, "axis", 0), std::ssize(dims));
  }

  /// A list that is an input in recent opsets and an attribute in old ones.
  [[nodiscard]] Sizes list(std::size_t i, std::string_view attribute) const {
    return node_.has_input(i) ? read_integers(known(i)) : get_ints(*node_.proto, attribute);
  }

  [[nodiscard]] Numbers view(std::size_t i, const Sizes& dims, const Sizes& strides, std::int64_t start = 0) const {
    const Numbers source = input(i);
    Numbers values;
    for (const std::size_t offset : view_offsets(dims, strides, start)) values.push_back(source.at(offset));
    return values;
  }

  [[nodiscard]] Numbers broadcast(std::size_t i) const {
    const Sizes& dims = node_.input(i).dims;
    const Sizes own = strides_of(dims);
    Sizes strides(dims_.size(), 0);
    for (std::size_t back = 1; back <= std::min(dims.size(), dims_.size()); ++back) {
      if (dims[dims.size() - back] != 1) strides[strides.size() - back] = own[own.size() - back];
    }
    return view(i, dims_, strides);
  }

  template <typename Operation>
  [[nodiscard]] Result combine(const Operation& operation) const {
    Numbers values = broadcast(0);
    for (std::size_t i = 1; i < node_.inputs.size(); ++i) {
      const Numbers other = broadcast(i);
      for (std::size_t k = 0; k < values.size(); ++k) {
        const Maybe result = operation(values[k], other[k]);
        if (!result) return std::nullopt;
        values[k] = *result;
      }
    }
    return values;
  }

  [[nodiscard]] Result same() const { return input(0); }
  [[nodiscard]] Result expand() const { return broadcast(0); }

  [[nodiscard]] Result fill() const {
    const auto* value = find_attribute(*node_.proto, "value");
    return Numbers(count(), value != nullptr ? read(value->t()).at(0) : 0);
  }

  [[nodiscard]] Result range() const {
    const Number step = input(2).at(0);
    Numbers values(count(), input(0).at(0));
    for (std::size_t k = 1; k < values.size(); ++k) values[k] = add(values[k - 1], step).value_or(0);
    return values;
  }

  [[nodiscard]] Result clip() const {
    if (node_.proto->attribute_size() > 0) return std::nullopt;
    Numbers values = input(0);
    const Number low = node_.has_input(1) ? input(1).at(0) : std::numeric_limits<Number>::lowest();
    const Number high = node_.has_input(2) ? input(2).at(0) : std::numeric_limits<Number>::max();
    for (Number& value : values) value = std::min(std::max(value, low), high);
    return values;
  }

  [[nodiscard]] Result modulo() const {
    const bool follows_divisor = get_int(*node_.proto, "fmod", 0) == 0;
    return combine([&](Number a, Number b) -> Maybe {
      if (b == 0) return std::nullopt;
      Number rest = 0;
      if constexpr (kIntegers) {
        rest = b == -1 ? 0 : a % b;
      } else {
        rest = std::fmod(a, b);
      }
      return follows_divisor && rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
    });
  }

  [[nodiscard]] Result where() const {
    const Numbers condition = broadcast(0);
    const Numbers otherwise = broadcast(2);
    Numbers values = broadcast(1);
    for (std::size_t k = 0; k < values.size(); ++k) {
      if (condition[k] == 0) values[k] = otherwise[k];
    }
    return values;
  }

  /// Only to a single element, which is all that shape arithmetic needs.
  [[nodiscard]] Result reduce() const {
    const Numbers values = input(0);
    if (count() != 1 || values.empty()) return std::nullopt;
    const Binary operation =
        binary_operations().at(std::string_view(node_.proto->op_type()).substr(std::string_view("Reduce").size()));
    Maybe total = values.front();
    for (std::size_t k = 1; total && k < values.size(); ++k) total = operation(*total, values[k]);
    return total ? Result(Numbers{*total}) : std::nullopt;
  }

  /// Only forwards, as positions are counted.
  [[nodiscard]] Result running_sum() const {
    if (get_int(*node_.proto, "exclusive", 0) != 0 || get_int(*node_.proto, "reverse", 0) != 0) return std::nullopt;
    const std::size_t along = checked_axis(read_integers(known(1)).at(0), std::ssize(dims_));
    const auto stride = static_cast<std::size_t>(strides_of(dims_)[along]);
    Numbers values = input(0);
    for (std::size_t k = stride; k < values.size(); ++k) {
      if (k / stride % static_cast<std::size_t>(dims_[along]) == 0) continue;
      const Maybe sum = add(values[k], values[k - stride]);
      if (!sum) return std::nullopt;
      values[k] = *sum;
    }
    return values;
  }

  [[nodiscard]] Result non_zero() const {
    const Sizes& dims = node_.input(0).dims;
    const Sizes strides = strides_of(dims);
    const Numbers source = input(0);
    Numbers values;
    for (std::size_t along = 0; along < dims.size(); ++along) {
      for (std::int64_t k = 0; k < std::ssize(source); ++k) {
        const std::int64_t index = k / strides[along] % dims[along];
        if (source[static_cast<std::size_t>(k)] != 0) values.push_back(static_cast<Number>(index));
      }
    }
    return values;
  }

  [[nodiscard]] Result concat() const {
    const auto rows = static_cast<std::size_t>(element_count(std::span(dims_).first(axis(dims_))));
    std::vector<Numbers> parts(node_.inputs.size());
    for (std::size_t i = 0; i < parts.size(); ++i) parts[i] = input(i);
    Numbers values;
    for (std::size_t row = 0; row < rows; ++row) {
      for (const Numbers& part : parts) {
        const auto piece = std::span(part).subspan(row * (part.size() / rows), part.size() / rows);
        values.insert(values.end(), piece.begin(), piece.end());
      }
    }
    return values;
  }

  [[nodiscard]] Result gather() const {
    const Sizes& dims = node_.input(0).dims;
    const std::size_t along = axis(dims);
    const auto inner = static_cast<std::size_t>(strides_of(dims)[along]);
    const Numbers source = input(0);
    const Sizes indices = read_integers(known(1));
    Numbers values;
    for (std::size_t row = 0; row < source.size(); row += inner * static_cast<std::size_t>(dims[along])) {
      for (const std::int64_t index : indices) {
        const auto piece = std::span(source).subspan(row + (checked_axis(index, dims[along]) * inner), inner);
        values.insert(values.end(), piece.begin(), piece.end());
      }
    }
    return values;
  }

  /// Only into a vector, as when one size of a shape is replaced.
  [[nodiscard]] Result scatter() const {
    if (dims_.size() != 1 || get_string(*node_.proto, "reduction", "none") != "none") return std::nullopt;
    Numbers values = input(0);
    const Sizes indices = read_integers(known(1));
    const Numbers updates = input(2);
    for (std::size_t k = 0; k < indices.size(); ++k) values.at(checked_axis(indices[k], dims_[0])) = updates.at(k);
    return values;
  }

  [[nodiscard]] Result slice() const {
    const Sizes& dims = node_.input(0).dims;
    const Sizes starts = list(1, "starts");
    const Sizes axes = list(3, "axes");
    const Sizes steps = list(4, "steps");
    Sizes strides = strides_of(dims);
    std::int64_t first = 0;
    for (std::size_t k = 0; k < starts.size(); ++k) {
      const std::size_t along =
          checked_axis(axes.empty() ? static_cast<std::int64_t>(k) : axes.at(k), std::ssize(dims));
      const std::int64_t size = dims[along];
      first +=
          strides[along] * std::max<std::int64_t>(0, std::min(starts[k] < 0 ? starts[k] + size : starts[k], size - 1));
      strides[along] *= steps.empty() ? 1 : std::clamp(steps.at(k), -size, size);
    }
    return view(0, dims_, strides, first);
  }

  [[nodiscard]] Result split() const {
    const std::size_t along = axis(dims_);
    const Sizes strides = strides_of(node_.input(0).dims);
    std::int64_t first = 0;
    for (std::size_t k = 0; k < output_; ++k) first += node_.outputs[k].dims.at(along) * strides.at(along);
    return view(0, dims_, strides, first);
  }

  /// A view that has, before each axis, a new axis of stride 0 for its repeats.
  [[nodiscard]] Result tile() const {
    const Sizes& own = node_.input(0).dims;
    const Sizes own_strides = strides_of(own);
    Sizes dims;
    Sizes strides;
    for (std::size_t k = 0; k < own.size(); ++k) {
      dims.insert(dims.end(), {dims_.at(k) / std::max<std::int64_t>(own[k], 1), own[k]});
      strides.insert(strides.end(), {0, own_strides[k]});
    }
    return view(0, dims, strides);
  }

  [[nodiscard]] Result transpose() const {
    const Sizes own = strides_of(node_.input(0).dims);
    Sizes strides(own.rbegin(), own.rend());
    const Sizes order = get_ints(*node_.proto, "perm");
    for (std::size_t k = 0; k < order.size(); ++k) strides.at(k) = own[checked_axis(order[k], std::ssize(own))];
    return view(0, dims_, strides);
  }

  const NodeView& node_;
  std::size_t output_;
  const Sizes& dims_;
};

/// The operators whose value follows from their input's type alone.
std::optional<Sizes> fold_from_type(const NodeView& node) {
  const std::string_view type = node.proto->op_type();
  if (type == "Shape" && node.input(0).ranked) {
    const std::int64_t rank = node.input(0).rank();
    const std::int64_t start = get_int(*node.proto, "start", 0);
    const auto first = node.input(0).dims.begin() + std::clamp<std::int64_t>(start < 0 ? start + rank : start, 0, rank);
    Sizes dims(first, first + std::min(node.outputs[0].elements(), node.input(0).dims.end() - first));
    if (std::ranges::find(dims, kUnknownDim) == dims.end()) return dims;
  }
  if (type == "Size" && node.input(0).resolved()) return Sizes{node.input(0).elements()};
  if (type == "SequenceLength" && node.input(0).ranked) return Sizes{std::ssize(node.input(0).items)};
  return std::nullopt;
}

template <typename Number>
std::optional<onnx::TensorProto> encode_folded(const std::optional<std::vector<Number>>& values,
                                               const TensorType& type) {
  if (!values || std::ssize(*values) != type.elements()) return std::nullopt;
  return make_tensor("", type.element, type.dims, *values);
}

}  // namespace

bool is_shape_sized(const TensorType& type) {
  const std::int64_t elements = type.elements();
  return elements <= kMaxFoldedReals || (elements <= kMaxFoldedIntegers && !is_floating(type.element));
}

std::optional<onnx::TensorProto> fold_output(const NodeView& node, std::size_t output) {
  const TensorType& type = node.outputs[output];
  if (type.is_sequence || !type.resolved() || !is_plain_number(type.element) || !is_standard(*node.proto) ||
      !node.has_input(0)) {
    return std::nullopt;
  }
  if (const auto values = fold_from_type(node)) return encode_folded(values, type);

  const std::size_t needed = node.proto->op_type() == "CastLike" ? 1 : node.inputs.size();
  bool reals = is_floating(type.element);
  for (std::size_t i = 0; i < needed; ++i) {
    if (!node.has_input(i)) continue;
    if (node.value(i) == nullptr) return std::nullopt;
    reals = reals || is_floating(node.input(i).element);
  }
  if (type.elements() == 0) return make_tensor("", type.element, type.dims, Sizes());
  return reals ? encode_folded(ConstantFolder<double>(node, output).run(), type)
               : encode_folded(ConstantFolder<std::int64_t>(node, output).run(), type);
}

}  // namespace pipefit::graph
