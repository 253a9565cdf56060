#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graph/autodiff/site.h"
#include "pipefit/graph/training_graph.h"

namespace pipefit::graph::autodiff {

/// Appends the backward pass to a forward graph, and keeps track of which forward node each new node belongs with.
class BackwardPass {
 public:
  /// `sources` are the tensors whose gradients are wanted; `requested`, those that the caller named. Tape
  /// explains `assumed`.
  BackwardPass(const ShapedModel& forward, bool fused, const NameSet& sources, NameSet requested, NameSet assumed);

  /// Walks from the loss to the sources, applying each node's rule.
  void differentiate(const std::string& loss);

  [[nodiscard]] bool reaches(const std::string& tensor) const;
  /// Makes sure that a tensor called "Gradient___<tensor>" exists, and returns that name.
  std::string whole_gradient(const std::string& tensor);
  /// What the update of an initialiser needs from this pass: a gradient for each use, or amaxes.
  Parameter parameter(const std::string& initializer, Parameter::Kind kind);

  /// The graph with these outputs and only the nodes that they need. Fills in the partner of each node.
  onnx::ModelProto finish(const std::vector<std::string>& outputs, std::vector<int>& partners);

 private:
  void visit(int node);
  void credit_new_nodes(int partner);
  void name_gradients();

  Editor editor_;
  Tape tape_;
  std::vector<int> partners_;
  std::unordered_map<std::string, std::string> new_names_;
  NameSet named_;
};

}  // namespace pipefit::graph::autodiff
