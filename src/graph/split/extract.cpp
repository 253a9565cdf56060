#include "pipefit/graph/extract.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "core/failure.h"
#include "pipefit/graph/nodes.h"

namespace pipefit::graph {
namespace {

template <typename Proto>
using ByName = std::unordered_map<std::string_view, const Proto*>;

/// Builds a part's graph, bringing in each tensor that it reads when it is first needed.
class PartBuilder {
 public:
  PartBuilder(const onnx::GraphProto& whole, const ModelPart& part, onnx::GraphProto& result)
      : part_(part), result_(result) {
    for (const auto& initializer : whole.initializer()) initializers_[initializer.name()] = &initializer;
    for (const auto& sparse : whole.sparse_initializer()) sparse_[sparse.values().name()] = &sparse;
    for (const onnx::NodeProto& node : whole.node()) {
      if (is_constant_node(node)) constants_[node.output(0)] = &node;
    }
    for (const auto* values : {&whole.value_info(), &whole.output(), &whole.input()}) {
      for (const onnx::ValueInfoProto& value : *values) {
        if (value.has_type()) declared_[value.name()] = &value;
      }
    }
  }

  void add_node(const onnx::NodeProto& node) {
    if (is_constant_node(node)) return;  // It comes with its first reader.
    for (const std::string& name : tensors_read_by(node)) provide(name);
    *result_.add_node() = node;
    defined_.insert(node.output().begin(), node.output().end());
  }

  void add_output(const std::string& name) {
    provide(name);
    const auto declared = declared_.find(name);
    if (declared != declared_.end()) {
      *result_.add_output() = *declared->second;
    } else {
      result_.add_output()->set_name(name);
    }
  }

 private:
  void provide(const std::string& name) {
    if (!defined_.insert(name).second) return;
    if (const auto constant = constants_.find(name); constant != constants_.end()) {
      *result_.add_node() = *constant->second;
    } else if (const auto sparse = sparse_.find(name); sparse != sparse_.end()) {
      *result_.add_sparse_initializer() = *sparse->second;
    } else if (const auto stored = initializers_.find(name); stored != initializers_.end()) {
      const onnx::TensorProto& initializer = *stored->second;
      if (part_.is_fed && part_.is_fed(name)) {
        const std::vector<std::int64_t> dims(initializer.dims().begin(), initializer.dims().end());
        *result_.add_input() = make_value_info(name, initializer.data_type(), dims);
      } else {
        *result_.add_initializer() = initializer;
      }
    } else if (const auto declared = declared_.find(name); declared != declared_.end()) {
      *result_.add_input() = *declared->second;
    } else {
      throw failure("cut_type_unknown", {name});
    }
  }

  const ModelPart& part_;
  onnx::GraphProto& result_;
  ByName<onnx::TensorProto> initializers_;
  ByName<onnx::SparseTensorProto> sparse_;
  ByName<onnx::NodeProto> constants_;
  ByName<onnx::ValueInfoProto> declared_;
  std::unordered_set<std::string> defined_;
};

}  // namespace

std::vector<std::string> tensors_read_by(const onnx::NodeProto& node) {
  std::vector<std::string> names;
  std::unordered_set<std::string_view> seen = {""};
  for (const std::string& name : node.input()) {
    if (seen.insert(name).second) names.push_back(name);
  }
  for (const std::string_view name : implicit_input_names(node)) {
    if (seen.insert(name).second) names.emplace_back(name);
  }
  return names;
}

bool is_constant_node(const onnx::NodeProto& node) {
  return node.op_type() == "Constant" && is_standard(node) && node.output_size() == 1;
}

void for_each_stored_tensor(onnx::GraphProto& graph, const std::function<void(onnx::TensorProto&)>& visit) {
  for (onnx::TensorProto& initializer : *graph.mutable_initializer()) visit(initializer);
  for (onnx::SparseTensorProto& sparse : *graph.mutable_sparse_initializer()) {
    visit(*sparse.mutable_values());
    visit(*sparse.mutable_indices());
  }
  for (onnx::NodeProto& node : *graph.mutable_node()) for_each_stored_tensor(node, visit);
}

void for_each_stored_tensor(onnx::NodeProto& node, const std::function<void(onnx::TensorProto&)>& visit) {
  for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_t()) visit(*attribute.mutable_t());
    for (onnx::TensorProto& tensor : *attribute.mutable_tensors()) visit(tensor);
    if (attribute.has_g()) for_each_stored_tensor(*attribute.mutable_g(), visit);
    for (onnx::GraphProto& body : *attribute.mutable_graphs()) for_each_stored_tensor(body, visit);
  }
}

onnx::ModelProto extract_model(const onnx::ModelProto& model, const ModelPart& part) {
  onnx::ModelProto result;
  // Before this version an initialiser had to be an input too.
  result.set_ir_version(std::max<std::int64_t>(model.ir_version(), onnx::IR_VERSION_2019_1_22));
  result.set_producer_name("pipefit");
  *result.mutable_opset_import() = model.opset_import();
  *result.mutable_functions() = model.functions();
  *result.mutable_metadata_props() = model.metadata_props();
  result.mutable_graph()->set_name(model.graph().name().empty() ? "part" : model.graph().name());

  PartBuilder builder(model.graph(), part, *result.mutable_graph());
  for (const int node : part.nodes) builder.add_node(model.graph().node(node));
  for (const std::string& output : part.outputs) builder.add_output(output);
  return result;
}

}  // namespace pipefit::graph
