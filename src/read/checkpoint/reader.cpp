#include <memory>

#include "read/checkpoint/files.h"
#include "read/checkpoint/model.h"
#include "read/readers.h"

namespace pipefit {

bool is_checkpoint(const Input& input) { return checkpoint::holds_checkpoint(input); }

ParsedModel open_checkpoint(const Input& input) {
  return {std::make_shared<const checkpoint::Model>(checkpoint::load_model(checkpoint::find_files(input))), "ideal"};
}

}  // namespace pipefit
