#include "pipefit/graph/builder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <utility>

#include "core/failure.h"
#include "core/task.h"
#include "pipefit/core/bytes.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"

namespace pipefit::graph {
namespace {

constexpr int kBuilderOpset = 21;
constexpr int kBuilderIrVersion = 10;
constexpr Bytes kMaxEmbeddedBytes = Bytes{1} << 30;
constexpr Bytes kWeightChunkBytes = Bytes{1} << 22;

void declare_value(onnx::ValueInfoProto& info, const std::string& name, ElementType type,
                   const std::vector<Dim>& dims) {
  info = make_value_info(name, type, {});
  for (const Dim& size : dims) {
    auto& dim = *info.mutable_type()->mutable_tensor_type()->mutable_shape()->add_dim();
    if (const auto* fixed = std::get_if<std::int64_t>(&size)) {
      dim.set_dim_value(*fixed);
    } else {
      dim.set_dim_param(std::get<std::string>(size));
    }
  }
}

/// The standard fixes the engine's output but not its distributions', so the scaling is done here.
std::string draw_weights(std::mt19937_64& engine, WeightRange range, Bytes bytes) {
  std::string data(static_cast<std::size_t>(bytes), '\0');
  for (std::size_t offset = 0; offset < data.size(); offset += sizeof(float)) {
    const float value = range.low + ((range.high - range.low) * static_cast<float>(engine() >> 40U) * 0x1p-24F);
    std::memcpy(&data[offset], &value, sizeof(float));
  }
  return data;
}

void require_space(const std::filesystem::path& file, Bytes bytes) {
  std::error_code error;
  const auto space = std::filesystem::space(std::filesystem::absolute(file).parent_path(), error);
  if (!error && std::cmp_greater(bytes, space.available)) {
    throw failure("no_space_for_weights", {file.string(), bytes, static_cast<Bytes>(space.available)});
  }
}

}  // namespace

Builder::Builder(std::string name, std::uint64_t seed) : seed_(seed) {
  model_.set_ir_version(kBuilderIrVersion);
  model_.set_producer_name("pipefit");
  model_.add_opset_import()->set_version(kBuilderOpset);
  model_.mutable_graph()->set_name(std::move(name));
}

Value Builder::input(const std::string& name, ElementType type, const std::vector<Dim>& dims) {
  declare_value(*model_.mutable_graph()->add_input(), name, type, dims);
  return name;
}

void Builder::output(const Value& value, const std::string& name, ElementType type, const std::vector<Dim>& dims) {
  // Only a node's result can be renamed, and only once.
  const bool renamable = value.starts_with('/') && !output_names_.contains(value);
  output_names_[renamable ? value : op("Identity", {value})] = name;
  declare_value(*model_.mutable_graph()->add_output(), name, type, dims);
}

Value Builder::weight(std::string_view name, const std::vector<std::int64_t>& dims, WeightRange range) {
  onnx::TensorProto tensor;
  tensor.set_name(qualified(name));
  tensor.set_data_type(onnx::TensorProto::FLOAT);
  tensor.mutable_dims()->Assign(dims.begin(), dims.end());
  if (names_.contains(tensor.name())) {
    throw Error(fmt::format("there is already a weight named {}", tensor.name()), "open a scope for each layer");
  }
  weights_.push_back({model_.graph().initializer_size(), range});
  return initializer(std::move(tensor));
}

Value Builder::initializer(onnx::TensorProto tensor) {
  Value name = tensor.name();
  if (names_.insert(name).second) *model_.mutable_graph()->add_initializer() = std::move(tensor);
  return name;
}

Value Builder::literal(onnx::TensorProto tensor) {
  // Named by content, so equal constants are one tensor.
  tensor.set_name("constant_" +
                  StableHash().add(tensor.data_type()).add(tensor.dims_size()).add(tensor.raw_data()).hex());
  return initializer(std::move(tensor));
}

Value Builder::scalar(ElementType type, double value) { return literal(make_scalar("", type, value)); }

Value Builder::integers(const std::vector<std::int64_t>& values) { return literal(make_int64s("", values)); }

std::string Builder::unique_name(std::string_view label) {
  const std::string stem = fmt::format("/{}{}{}", fmt::join(scopes_, "/"), scopes_.empty() ? "" : "/", label);
  std::string name = stem;
  for (int repeat = 1; !names_.insert(name).second; ++repeat) name = fmt::format("{}_{}", stem, repeat);
  return name;
}

Value Builder::op(const std::string& type, const std::vector<Value>& inputs, Attributes attributes,
                  std::string_view label) {
  Value name = unique_name(label.empty() ? type : label);
  *model_.mutable_graph()->add_node() = make_node(type, inputs, {name}, std::move(attributes), name);
  return name;
}

std::vector<Value> Builder::op_with_outputs(const std::string& type, const std::vector<Value>& inputs, int outputs,
                                            Attributes attributes) {
  const std::string name = unique_name(type);
  std::vector<Value> values(static_cast<std::size_t>(outputs));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = fmt::format("{}_output_{}", name, i);
  *model_.mutable_graph()->add_node() = make_node(type, inputs, values, std::move(attributes), name);
  return values;
}

Value Builder::cast(const Value& value, ElementType type) { return op("Cast", {value}, {int_attribute("to", type)}); }

Value Builder::reshape(const Value& value, const std::vector<std::int64_t>& shape) {
  return op("Reshape", {value, integers(shape)});
}

Value Builder::size_of(const Value& value, std::int64_t axis) {
  return op("Gather", {op("Shape", {value}), scalar(onnx::TensorProto::INT64, static_cast<double>(axis))});
}

Value Builder::iota(const Value& count) {
  return op("Range", {scalar(onnx::TensorProto::INT64, 0), count, scalar(onnx::TensorProto::INT64, 1)});
}

std::string Builder::qualified(std::string_view name) const {
  return fmt::format("{}{}{}", fmt::join(scopes_, "."), scopes_.empty() ? "" : ".", name);
}

onnx::ModelProto Builder::with_outputs_renamed() const {
  onnx::ModelProto model = model_;
  for (auto& node : *model.mutable_graph()->mutable_node()) {
    for (auto* names : {node.mutable_input(), node.mutable_output()}) {
      for (std::string& name : *names) {
        if (const auto found = output_names_.find(name); found != output_names_.end()) name = found->second;
      }
    }
  }
  return model;
}

onnx::ModelProto Builder::finish() const {
  onnx::ModelProto model = with_outputs_renamed();
  std::mt19937_64 engine(seed_);
  for (const PendingWeight& weight : weights_) {
    auto& tensor = *model.mutable_graph()->mutable_initializer(weight.initializer);
    tensor.set_raw_data(draw_weights(engine, weight.range, tensor_bytes(tensor)));
  }
  return model;
}

void Builder::save(const std::filesystem::path& file, bool with_weights) const {
  onnx::ModelProto model = with_outputs_renamed();
  const std::filesystem::path data_file = file.string() + ".data";
  Bytes total = 0;
  for (const PendingWeight& weight : weights_) {
    auto& tensor = *model.mutable_graph()->mutable_initializer(weight.initializer);
    const Bytes bytes = tensor_bytes(tensor);
    set_external_data(tensor, data_file.filename().string(), static_cast<std::uint64_t>(total),
                      static_cast<std::uint64_t>(bytes));
    total = checked_add(total, bytes);
  }
  if (with_weights && total <= kMaxEmbeddedBytes) {
    model = finish();
  } else if (with_weights) {
    require_space(data_file, total);
    AtomicFile data(data_file);
    const Task progress("writing weights", total);
    std::mt19937_64 engine(seed_);
    for (const PendingWeight& weight : weights_) {
      for (Bytes left = tensor_bytes(model.graph().initializer(weight.initializer)); left > 0;
           left -= kWeightChunkBytes) {
        data.write(draw_weights(engine, weight.range, std::min(left, kWeightChunkBytes)));
        progress.advance(std::min(left, kWeightChunkBytes));
      }
    }
    data.commit();
  }
  write_file(file, model.SerializeAsString());
}

}  // namespace pipefit::graph
