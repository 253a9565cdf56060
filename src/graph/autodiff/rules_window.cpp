// Gradients of convolutions and pools.

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "graph/autodiff/algebra.h"
#include "graph/autodiff/rules.h"

namespace pipefit::graph::autodiff {
namespace {

/// Up to this many kernel elements, one matrix product for each beats a single convolution.
constexpr std::int64_t kMostTapsByProduct = 25;

/// A kernel that slides over a `wide` tensor to give a `narrow` one. Both are [batch, channel, ...].
struct Window {
  Dims wide;
  Dims narrow;
  Dims kernel;
  Dims strides;
  Dims dilations;
  Dims pads;  ///< All beginnings, then all ends.
  std::int64_t groups = 1;

  [[nodiscard]] std::size_t axes() const { return kernel.size(); }
  /// The extent that the kernel covers on one axis over all its positions, padding included.
  [[nodiscard]] std::int64_t covered(std::size_t axis) const {
    return (narrow[axis + 2] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1;
  }
};

Dims joined(Dims front, std::span<const std::int64_t> back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::span<const std::int64_t> spatial(const Dims& dims) {
  return std::span(dims).subspan(std::min<std::size_t>(dims.size(), 2));
}

Window read_window(const Site& s, const Dims& wide, const Dims& narrow, Dims kernel) {
  const onnx::NodeProto& node = s.node();
  const std::size_t axes = kernel.size();
  const auto setting = [&](std::string_view name, std::size_t count, std::int64_t fallback) {
    Dims values = get_ints(node, name);
    values.resize(count, fallback);
    return values;
  };
  Window window{wide,
                narrow,
                std::move(kernel),
                setting("strides", axes, 1),
                setting("dilations", axes, 1),
                setting("pads", 2 * axes, 0),
                get_int(node, "group", 1)};
  const std::string automatic = get_string(node, "auto_pad", "NOTSET");
  if (automatic.starts_with("SAME") || find_attribute(node, "output_shape") != nullptr) {
    const Dims extra = setting("output_padding", axes, 0);
    for (std::size_t axis = 0; axis < axes; ++axis) {
      const auto total = std::max<std::int64_t>(window.covered(axis) + extra[axis] - wide[axis + 2], 0);
      window.pads[axis] = automatic == "SAME_UPPER" ? total / 2 : total - total / 2;
      window.pads[axes + axis] = total - window.pads[axis];
    }
  }
  return window;
}

Attributes sliding(const Dims& strides, const Dims& dilations, const Dims& pads, std::int64_t groups) {
  return {ints_attribute("strides", strides), ints_attribute("dilations", dilations), ints_attribute("pads", pads),
          int_attribute("group", groups)};
}

/// Sends each narrow element back through the kernel to the wide elements that it came from.
Value widen(const Window& window, const Value& narrow, const Value& weights) {
  Dims pads = window.pads;
  Dims unreached(window.axes());
  for (std::size_t axis = 0; axis < window.axes(); ++axis) {
    const std::int64_t slack = window.wide[axis + 2] + pads[axis] - window.covered(axis);
    unreached[axis] = std::max<std::int64_t>(slack, 0);
    pads[window.axes() + axis] = unreached[axis] - slack;
  }
  Attributes attributes = sliding(window.strides, window.dilations, pads, window.groups);
  attributes.push_back(ints_attribute("output_padding", unreached));
  return narrow.editor->op("ConvTranspose", {narrow, weights}, std::move(attributes));
}

Value swap_batch_and_channel(const Value& value, std::size_t rank) {
  return transpose(value, joined({1, 0}, axis_range(2, static_cast<std::int64_t>(rank))));
}

/// The kernel's gradient as a convolution over the batch, with `narrow` as its filter.
Value kernel_by_convolution(const Window& w, const Value& wide, const Value& narrow) {
  const std::size_t rank = w.wide.size();
  const std::int64_t channels = w.wide[1] / w.groups;
  const Value grouped = reshape(wide, {w.wide[0], w.groups, channels, element_count(spatial(w.wide))});
  const Value images =
      reshape(transpose(grouped, {2, 1, 0, 3}), joined({channels, w.groups * w.wide[0]}, spatial(w.wide)));
  const Value full = wide.editor->op("Conv", {images, swap_batch_and_channel(narrow, rank)},
                                     sliding(w.dilations, w.strides, w.pads, w.groups));
  const Dims axes = axis_range(2, static_cast<std::int64_t>(rank));
  return swap_batch_and_channel(slice(full, Dims(w.axes(), 0), w.kernel, axes), rank);
}

/// The kernel's gradient, one element of the kernel at a time.
Value kernel_by_products(const Window& w, const Value& wide, const Value& narrow) {
  Editor& editor = *wide.editor;
  const std::size_t rank = w.wide.size();
  const std::int64_t positions = w.narrow[0] * element_count(spatial(w.narrow));
  const std::int64_t channels = w.wide[1] / w.groups;
  const Value rows = reshape(swap_batch_and_channel(narrow, rank), {w.groups, w.narrow[1] / w.groups, positions});
  Value padded = swap_batch_and_channel(wide, rank);
  const bool has_padding = w.pads != Dims(w.pads.size(), 0);
  if (has_padding) {
    const Dims before = joined({0, 0}, std::span(w.pads).first(w.axes()));
    const Dims after = joined({0, 0}, std::span(w.pads).last(w.axes()));
    padded = editor.op("Pad", {padded, editor.integers(joined(before, after))});
  }
  const bool sees_all = !has_padding && std::ranges::equal(spatial(w.wide), spatial(w.narrow));
  std::vector<Value> taps;
  for (std::int64_t tap = 0; tap < element_count(w.kernel); ++tap) {
    Dims starts(w.axes());
    Dims ends(w.axes());
    std::int64_t rest = tap;
    for (std::size_t axis = w.axes(); axis-- > 0; rest /= w.kernel[axis]) {
      starts[axis] = rest % w.kernel[axis] * w.dilations[axis];
      ends[axis] = starts[axis] + (w.narrow[axis + 2] - 1) * w.strides[axis] + 1;
    }
    const Value seen = sees_all ? padded : slice(padded, starts, ends, axis_range(2, std::ssize(w.wide)), w.strides);
    const Value product = matmul({rows, 3}, {reshape(seen, {w.groups, channels, positions}), 3, true});
    taps.push_back(reshape(product, {w.narrow[1] * channels, 1}));
  }
  const Value all = taps.size() == 1 ? taps.front() : editor.op("Concat", taps, {int_attribute("axis", 1)});
  return reshape(all, joined({w.narrow[1], channels}, w.kernel));
}

Value kernel_gradient(const Window& window, const Value& wide, const Value& narrow) {
  return element_count(window.kernel) <= kMostTapsByProduct ? kernel_by_products(window, wide, narrow)
                                                            : kernel_by_convolution(window, wide, narrow);
}

void give_bias(Site& s) {
  if (!s.wants(2)) return;
  s.give(2, reduce("ReduceSum", s.dy(), joined({0}, axis_range(2, std::ssize(s.y_dims()))), false));
}

void convolution(Site& s) {
  const Window window = read_window(s, s.x_dims(), s.y_dims(), joined({}, spatial(s.x_dims(1))));
  give_bias(s);
  if (s.wants(1)) s.give(1, kernel_gradient(window, s.x(), s.dy()));
  if (s.wants(0)) s.give(0, widen(window, s.dy(), s.x(1)));
}

void transposed_convolution(Site& s) {
  const Window w = read_window(s, s.y_dims(), s.x_dims(), joined({}, spatial(s.x_dims(1))));
  give_bias(s);
  if (s.wants(1)) s.give(1, kernel_gradient(w, s.dy(), s.x()));
  if (!s.wants(0)) return;
  s.give(0, s.editor().op("Conv", {s.dy(), s.x(1)}, sliding(w.strides, w.dilations, w.pads, w.groups)));
}

void max_pool(Site& s) {
  if (get_int(s.node(), "storage_order", 0) != 0) s.refuse("with column-major indices");
  const Dims flat{element_count(s.y_dims())};
  const Value winners = reshape(s.optional_y(1, onnx::TensorProto::INT64), flat);
  const Value zeros = filled(s.editor(), s.dy().element, {element_count(s.x_dims())}, 0);
  s.give(0, reshape(scatter_add(zeros, winners, reshape(s.dy(), flat), 0), s.x_dims()));
}

/// For each position of the pool on one axis, one over the number of elements that it averages.
std::vector<double> pool_shares(const Window& w, std::size_t axis, bool counts_padding) {
  const std::int64_t first = counts_padding ? -w.pads[axis] : 0;
  const std::int64_t last = w.wide[axis + 2] + (counts_padding ? w.pads[w.axes() + axis] : 0);
  std::vector<double> shares;
  for (std::int64_t position = 0; position < w.narrow[axis + 2]; ++position) {
    int count = 0;
    for (std::int64_t tap = 0; tap < w.kernel[axis]; ++tap) {
      const std::int64_t at = position * w.strides[axis] - w.pads[axis] + tap * w.dilations[axis];
      if (at >= first && at < last) ++count;
    }
    shares.push_back(1.0 / std::max(count, 1));
  }
  return shares;
}

void average_pool(Site& s) {
  Editor& editor = s.editor();
  const Window w = read_window(s, s.x_dims(), s.y_dims(), get_ints(s.node(), "kernel_shape"));
  Value shares = like(s.dy(), 1);
  for (std::size_t axis = 0; axis < w.axes(); ++axis) {
    shares = shares * editor.table(shares.element, along_axis(w.axes(), axis, w.narrow[axis + 2]),
                                   pool_shares(w, axis, get_int(s.node(), "count_include_pad", 0) != 0));
  }
  const Value planes = reshape(s.dy() * shares, joined({w.narrow[0] * w.narrow[1], 1}, spatial(w.narrow)));
  const Value ones = filled(editor, shares.element, joined({1, 1}, w.kernel), 1);
  s.give(0, reshape(widen(w, planes, ones), s.x_dims()));
}

constexpr auto kWindowRules = std::to_array<Rule>({
    {"AveragePool", average_pool},
    {"Conv", convolution},
    {"ConvTranspose", transposed_convolution},
    {"MaxPool", max_pool},
});

}  // namespace

std::span<const Rule> window_rules() { return kWindowRules; }

}  // namespace pipefit::graph::autodiff
