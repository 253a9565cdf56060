#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "backend/onnxruntime/cache.h"
#include "backend/onnxruntime/profiles.h"
#include "backend/onnxruntime/runtime_memory.h"
#include "backend/onnxruntime/subgraphs.h"
#include "backend/onnxruntime/work.h"
#include "core/failure.h"
#include "graph/model/scopes.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/nodes.h"
#include "profile/live_ranges.h"

namespace pipefit {
namespace {

using TensorSource = graph::Tensor::Source;

VariableId variable_of(graph::TensorId id) { return VariableId(id.index()); }

bool is_constant_node(const onnx::NodeProto& node) { return node.op_type() == "Constant" && graph::is_standard(node); }

/// A string's length is known only where the model stores it.
bool has_known_size(const graph::Tensor& tensor, const graph::TensorType& type) {
  if (type.element == onnx::TensorProto::STRING && tensor.initializer != nullptr) return true;
  return type.resolved() && graph::element_bits(type.element) > 0;
}

Variable sized_variable(std::string_view name, const graph::TensorType& type) {
  Variable variable;
  variable.name = name;
  variable.shape = graph::to_string(type);
  variable.bytes = least_bytes(type);
  variable.elements = type.elements();
  if (graph::is_floating(type.element))
    variable.float_bits = static_cast<std::uint8_t>(graph::element_bits(type.element));
  return variable;
}

/// A sparse initialiser counts as dense, which is how ONNX Runtime holds it.
Variable weight_variable(const graph::Tensor& tensor) {
  const onnx::TensorProto& stored =
      tensor.initializer != nullptr ? *tensor.initializer : tensor.sparse_initializer->values();
  const auto& dims = tensor.initializer != nullptr ? stored.dims() : tensor.sparse_initializer->dims();
  Variable variable =
      sized_variable(tensor.name, graph::TensorType::of(stored.data_type(), {dims.begin(), dims.end()}));
  if (stored.data_type() == onnx::TensorProto::STRING) variable.bytes = graph::tensor_bytes(stored);
  variable.role = Role::weights;
  variable.scope = weight_scope(tensor.name);
  variable.trainable = variable.float_bits > 0 && !dims.empty();
  return variable;
}

class OnnxProfiler {
 public:
  OnnxProfiler(const graph::Model& model, const graph::Shapes& shapes) : model_(model), shapes_(shapes) {}

  Profile build() && {
    profile_.name = std::filesystem::path(model_.name()).filename().string();
    profile_.format = "onnx";
    profile_.fingerprint = graph_fingerprint(model_);
    add_tensors();
    profile_.operations.reserve(static_cast<std::size_t>(model_.node_count()));
    for (int index = 0; index < model_.node_count(); ++index) add_operation({model_, shapes_, index});
    check_total_size();
    find_unresolved(model_, shapes_);
    note_unused_weights();
    if (auto note = uncounted_scratch_note(model_)) profile_.coded_notes.push_back(std::move(*note));
    mark_cache();
    set_live_ranges(profile_);
    return std::move(profile_);
  }

 private:
  void add_tensors() {
    profile_.variables.reserve(model_.tensors().size());
    for (const graph::Tensor& tensor : model_.tensors()) {
      const graph::TensorType& type = shapes_[graph::TensorId(profile_.variables.size())];
      Variable variable =
          tensor.source == TensorSource::initializer ? weight_variable(tensor) : sized_variable(tensor.name, type);
      variable.is_result = tensor.is_output;
      if (tensor.source == TensorSource::input) variable.role = Role::input;
      if (tensor.source == TensorSource::node && tensor.is_output) variable.role = Role::output;
      profile_.variables.add(std::move(variable));
    }
  }

  void mark_cache() {
    const CacheTensors cache = cache_tensors(model_, shapes_);
    for (const graph::TensorId id : cache.past) profile_.variables[variable_of(id)].role = Role::cache;
    if (!cache.present.empty() &&
        std::ranges::any_of(cache.past, [&](graph::TensorId id) { return shapes_[id].bytes() > 0; })) {
      profile_.coded_notes.push_back({"past_and_present_apart"});
    }
  }

  void add_operation(const SizedNode& node) {
    const onnx::NodeProto& proto = node.proto();
    Operation operation;
    operation.name = proto.name().empty() ? fmt::format("{}_{}", proto.op_type(), node.index) : proto.name();
    operation.scope = node_scope(proto);
    operation.type = proto.op_type();
    operation.source = node_source(proto);
    operation.work = node_work(node);
    for (const auto inputs : {model_.inputs(node.index), model_.implicit_inputs(node.index)}) {
      for (const graph::TensorId id : inputs) {
        if (id.valid()) operation.inputs.push_back(variable_of(id));
      }
    }
    for (const graph::TensorId id : model_.outputs(node.index)) {
      if (!id.valid()) continue;
      if (is_constant_node(proto) && !model_.tensor(id).is_output) {
        make_resident(profile_.variables[variable_of(id)]);
      } else {
        operation.outputs.push_back(variable_of(id));
      }
    }
    if (makes_view(node))
      profile_.variables[operation.outputs.front()].storage = variable_of(model_.inputs(node.index)[0]);
    add_subgraph_weights(model_.subgraphs(node.index), operation);
    if (const Bytes bytes = transient_bytes(node); bytes > 0) {
      operation.touched.push_back(
          profile_.variables.add({.name = operation.name + " (scratch)", .role = Role::scratch, .bytes = bytes}));
    }
    profile_.operations.add(std::move(operation));
  }

  /// Some exporters store weights in Constant nodes; most constants are shapes and scalars.
  static void make_resident(Variable& constant) {
    constant.always_live = true;
    if (constant.float_bits > 0 && std::cmp_greater_equal(constant.bytes, graph::kLargeTensorBytes)) {
      constant.role = Role::weights;
      constant.scope = weight_scope(constant.name);
    }
  }

  /// Those of every branch are loaded, whichever runs.
  void add_subgraph_weights(std::span<const graph::Subgraph> subgraphs, Operation& operation) {
    for (const graph::Subgraph& subgraph : subgraphs) {
      for (const graph::Tensor& tensor : subgraph.graph.tensors()) {
        if (tensor.source == TensorSource::initializer)
          operation.inputs.push_back(profile_.variables.add(weight_variable(tensor)));
      }
      for (int index = 0; index < subgraph.graph.node_count(); ++index)
        add_subgraph_weights(subgraph.graph.subgraphs(index), operation);
    }
  }

  void check_total_size() const {
    Bytes total = 0;
    for (const Variable& variable : profile_.variables) {
      if (variable.bytes > kMaxBytes - total) {
        throw failure("tensors_too_large", {model_.name(), variable.name, variable.shape, kMaxBytes});
      }
      total += variable.bytes;
    }
  }

  void find_unresolved(const graph::Graph& graph, const graph::Shapes& shapes) {
    for (std::size_t i = 0; i < graph.tensors().size(); ++i) {
      const graph::Tensor& tensor = graph.tensors()[i];
      if (tensor.source == TensorSource::outer_scope || has_known_size(tensor, shapes[graph::TensorId(i)])) continue;
      if (!unresolved_.insert(tensor.name).second) continue;
      if (profile_.unresolved.empty()) explain_unresolved(graph, tensor, shapes[graph::TensorId(i)]);
      profile_.unresolved.emplace_back(tensor.name);
    }
    for (int index = 0; index < graph.node_count(); ++index) {
      for (const graph::SubgraphRun& run : shapes.runs(index)) find_unresolved(*run.graph, run.shapes);
    }
  }

  /// The first such tensor is usually the cause of the others.
  void explain_unresolved(const graph::Graph& graph, const graph::Tensor& tensor, const graph::TensorType& type) {
    std::string cause = "the model does not declare its full shape";
    if (type.element == onnx::TensorProto::STRING) {
      cause = "the lengths of its strings depend on data";
    } else if (tensor.producer >= 0) {
      cause = fmt::format("for {} it depends on data, on an absent weight file or on a rule that pipefit lacks",
                          graph::describe(graph.node(tensor.producer)));
    }
    std::optional<Note> remedy;
    for (int axis = 0;
         tensor.declared != nullptr && axis < std::min(type.rank(), tensor.declared->tensor_type().shape().dim_size());
         ++axis) {
      const std::string& symbol = tensor.declared->tensor_type().shape().dim(axis).dim_param();
      if (type.dims[static_cast<std::size_t>(axis)] == graph::kUnknownDim && !symbol.empty())
        append(remedy, {"dimension_to_set", {symbol}});
    }
    Note note{remedy ? "size_unknown_until_set" : "size_unknown", {tensor.name, graph::to_string(type), cause}};
    if (remedy) note.values.emplace_back(*remedy);
    profile_.coded_notes.push_back(std::move(note));
  }

  void note_unused_weights() {
    std::vector<std::string> unused;
    for (std::size_t i = 0; i < model_.tensors().size(); ++i) {
      const graph::Tensor& tensor = model_.tensors()[i];
      const Variable& variable = profile_.variables[VariableId(i)];
      const bool large = std::cmp_greater_equal(variable.bytes, graph::kLargeTensorBytes);
      if (variable.role == Role::weights && large && tensor.consumers.empty() && !tensor.is_output)
        unused.push_back(variable.name);
    }
    if (!unused.empty()) profile_.coded_notes.push_back({"weights_unread", {list_some(unused)}});
  }

  const graph::Model& model_;
  const graph::Shapes& shapes_;
  Profile profile_;
  std::unordered_set<std::string_view> unresolved_;
};

bool declares_symbol(const graph::Model& model, const std::string& name) {
  return std::ranges::any_of(model.tensors(), [&](const graph::Tensor& tensor) {
    return tensor.declared != nullptr && std::ranges::any_of(tensor.declared->tensor_type().shape().dim(),
                                                             [&](const auto& dim) { return dim.dim_param() == name; });
  });
}

}  // namespace

std::string graph_fingerprint(const graph::Model& model) {
  StableHash hash;
  for (const auto& node : model.graph().node()) {
    hash.add(node.op_type());
    for (const auto& input : node.input()) hash.add(input);
  }
  for (const auto& weight : model.graph().initializer()) {
    hash.add(weight.data_type());
    for (const std::int64_t size : weight.dims()) hash.add(size);
  }
  return hash.hex();
}

Profile forward_profile(const graph::Model& model, const graph::Shapes& shapes) {
  return OnnxProfiler(model, shapes).build();
}

void record_dimensions(const graph::Model& model, const Dimensions& dimensions, Profile& profile) {
  const std::vector<std::string> names = graph::dimension_names(model);
  for (const auto& [name, size] : dimensions) {
    if (std::ranges::find(names, name) != names.end() || declares_symbol(model, name)) {
      profile.dimensions.emplace(name, size);
    } else {
      profile.coded_notes.push_back(
          {"dimension_has_no_effect",
           {name, names.empty() ? "the model's shapes are fixed" : "the model's dimensions are " + list_some(names)}});
    }
  }
}

}  // namespace pipefit
