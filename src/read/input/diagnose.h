#pragma once

#include "pipefit/core/error.h"
#include "read/readers.h"

namespace pipefit {

/// Throws for a file that is empty, or only a pointer to one in Git LFS.
void require_content(const Input& input);

/// Throws for a path that does not exist and looks like the id or the address of a model on the Hugging Face hub.
void refuse_hub_id(const std::filesystem::path& path);

/// Why no reader takes this input: what it seems to be instead, and how to get from there to a model.
Error unrecognised(const Input& input);

}  // namespace pipefit
