#include "graph/autodiff/backward.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "core/failure.h"
#include "graph/autodiff/algebra.h"
#include "graph/autodiff/passes.h"
#include "graph/autodiff/rules.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/no_gradient_rule.h"

namespace pipefit::graph::autodiff {
namespace {

std::string gradient_name(std::string_view tensor) { return fmt::format("{}{}", kGradientPrefix, tensor); }

bool any_in(const google::protobuf::RepeatedPtrField<std::string>& names, const NameSet& set) {
  return std::ranges::any_of(names, [&](const std::string& name) { return set.contains(name); });
}

bool reads_varying(const onnx::NodeProto& node, const NameSet& varying) {
  for (int input = 0; input < node.input_size(); ++input) {
    if (varying.contains(node.input(input)) && passes_gradient(node, input)) return true;
  }
  return std::ranges::any_of(implicit_input_names(node),
                             [&](std::string_view name) { return varying.contains(std::string(name)); });
}

/// Whether the gradients that have reached a node's outputs go on by its rule. Those of integers cannot.
template <typename Reached>
bool follows_rule(const onnx::NodeProto& node, const Tape& tape, const Reached& reached) {
  const auto has_gradient = [&](const std::string& name) {
    return reached.contains(name) && (tape.varying.contains(name) || !tape.assumed.contains(name));
  };
  return std::ranges::any_of(node.output(), has_gradient) && reads_varying(node, tape.varying);
}

bool rule_reaches(const onnx::NodeProto& node, int input, const Tape& tape) {
  return tape.varying.contains(node.input(input)) && passes_gradient(node, input);
}

bool is_assumed(const onnx::NodeProto& node, int input, const Tape& tape) {
  return tape.assumed.contains(node.input(input)) && is_operand(node, input);
}

/// Names every operator that lacks a rule at once, so that the user need not find them one by one.
void require_rules(const Model& model, const std::string& loss, const Tape& tape) {
  NameSet reached{loss};
  std::set<std::string> types;
  const onnx::NodeProto* first = nullptr;
  for (int index = model.node_count() - 1; index >= 0; --index) {
    const onnx::NodeProto& node = model.node(index);
    if (!any_in(node.output(), reached)) continue;
    const bool by_rule = follows_rule(node, tape, reached);
    for (int input = 0; input < node.input_size(); ++input) {
      if ((by_rule && rule_reaches(node, input, tape)) || is_assumed(node, input, tape))
        reached.insert(node.input(input));
    }
    if (!by_rule || find_rule(node) != nullptr) continue;
    types.insert(is_standard(node) ? node.op_type() : node.domain() + "." + node.op_type());
    first = &node;
  }
  if (first == nullptr) return;
  throw failure<NoGradientRule>("no_gradient_rule", {list_some(std::vector(types.begin(), types.end()), types.size()),
                                                     model.name(), describe(*first)});
}

}  // namespace

BackwardPass::BackwardPass(const ShapedModel& forward, bool fused, const NameSet& sources, NameSet requested,
                           NameSet assumed)
    : editor_(forward, fused), partners_(static_cast<std::size_t>(forward.model().node_count())) {
  tape_.varying = varying_tensors(forward, sources);
  tape_.requested = std::move(requested);
  tape_.assumed = std::move(assumed);
  std::iota(partners_.begin(), partners_.end(), 0);
  for (const onnx::NodeProto& node : forward.model().graph().node()) editor_.keep(node);
}

void BackwardPass::differentiate(const std::string& loss) {
  const Model& model = editor_.model();
  require_rules(model, loss, tape_);
  const int last = model.tensor(*model.find(loss)).producer;
  editor_.begin_gradient(model.node(last));
  const ElementType element = editor_.value(loss).element;
  if (editor_.fused()) {
    *editor_.graph().add_input() = make_value_info(std::string(kLossShare), onnx::TensorProto::DOUBLE, {});
    const Value share{&editor_, std::string(kLossShare), onnx::TensorProto::DOUBLE};
    tape_.gradients[loss] = editor_.op("Expand", {cast(share, element), editor_.integers(editor_.dims(loss))});
  } else {
    tape_.gradients[loss] = filled(editor_, element, editor_.dims(loss), 1);
  }
  credit_new_nodes(last);
  for (int node = last; node >= 0; --node) visit(node);
  name_gradients();
}

void BackwardPass::visit(int node) {
  const onnx::NodeProto& forward = editor_.model().node(node);
  const bool reached =
      std::ranges::any_of(forward.output(), [&](const auto& name) { return tape_.gradients.contains(name); });
  if (!reached) return;
  const bool by_rule = follows_rule(forward, tape_, tape_.gradients);
  if (partners_.back() != node) editor_.begin_gradient(forward);
  Site site(editor_, tape_, node);
  if (by_rule) find_rule(forward)->differentiate(site);
  for (int input = 0; input < forward.input_size(); ++input) {
    if (is_assumed(forward, input, tape_) && !(by_rule && rule_reaches(forward, input, tape_)))
      pass_straight_through(site, input);
  }
  credit_new_nodes(node);
}

void BackwardPass::credit_new_nodes(int partner) {
  partners_.resize(static_cast<std::size_t>(editor_.graph().node_size()), partner);
}

/// One tensor may be the gradient of several, as around an Add. It is named after the first, and so after a weight.
void BackwardPass::name_gradients() {
  for (const Tensor& tensor : editor_.model().tensors()) {
    const std::string name(tensor.name);
    const Value* whole = nullptr;
    if (const auto sum = tape_.gradients.find(name); sum != tape_.gradients.end()) whole = &sum->second;
    if (const auto parts = tape_.parts.find(name); parts != tape_.parts.end() && parts->second.size() == 1) {
      whole = &parts->second.front();
    }
    if (whole == nullptr || !tape_.varying.contains(name)) continue;
    if (editor_.model().find(gradient_name(name))) {
      throw Error(fmt::format("{} already has a tensor called {}", editor_.model().name(), gradient_name(name)),
                  "train the model itself, not its training graph");
    }
    if (new_names_.try_emplace(whole->name, gradient_name(name)).second) named_.insert(name);
  }
}

bool BackwardPass::reaches(const std::string& tensor) const {
  return tape_.gradients.contains(tensor) || tape_.parts.contains(tensor);
}

std::string BackwardPass::whole_gradient(const std::string& tensor) {
  if (named_.insert(tensor).second) {
    const auto parts = tape_.parts.find(tensor);
    const Value whole =
        parts != tape_.parts.end() ? editor_.op("Sum", parts->second) : unary("Identity", tape_.gradients.at(tensor));
    new_names_[whole.name] = gradient_name(tensor);
    credit_new_nodes(partners_.back());
  }
  return gradient_name(tensor);
}

Parameter BackwardPass::parameter(const std::string& initializer, Parameter::Kind kind) {
  Parameter parameter{initializer, kind, {}, tape_.sums[initializer]};
  if (kind == Parameter::Kind::weight && !editor_.fused()) {
    parameter.parts.push_back(whole_gradient(initializer));
    return parameter;
  }
  for (const Value& part : tape_.parts[initializer]) {
    const auto renamed = new_names_.find(part.name);
    parameter.parts.push_back(renamed != new_names_.end() ? renamed->second : part.name);
  }
  return parameter;
}

onnx::ModelProto BackwardPass::finish(const std::vector<std::string>& outputs, std::vector<int>& partners) {
  for (int index = editor_.model().node_count(); index < editor_.graph().node_size(); ++index) {
    onnx::NodeProto& node = *editor_.graph().mutable_node(index);
    for (auto* names : {node.mutable_input(), node.mutable_output()}) {
      for (std::string& name : *names) {
        if (const auto found = new_names_.find(name); found != new_names_.end()) name = found->second;
      }
    }
  }
  // The outputs need every forward node, so only backward nodes go and the partners keep their indices.
  partners.clear();
  for (const int index : keep_only(editor_.proto(), outputs))
    partners.push_back(partners_[static_cast<std::size_t>(index)]);
  return std::move(editor_.proto());
}

}  // namespace pipefit::graph::autodiff
