#include "pipefit/graph/model.h"
#include "read/readers.h"

namespace pipefit {

bool is_onnx(const Input& input) { return !input.is_directory && graph::looks_like_onnx(input.head); }

ParsedModel open_onnx(const Input& input) {
  auto model = std::make_shared<const graph::Model>(graph::load_model(input.path, input.name));
  if (model->node_count() == 0) throw Error(input.name + " has no operations", "export the model again");
  return {std::move(model), "onnxruntime"};
}

}  // namespace pipefit
