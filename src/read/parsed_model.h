#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include "pipefit/core/file.h"
#include "profile/traits.h"

namespace pipefit {
namespace checkpoint {
struct Model;
}
namespace graph {
class Model;
}

/// Reads one module of a compiled program: the largest, if the name is empty.
using ModuleReader = std::function<SizedModel(const std::string& module)>;

/// What a reader found, before any choice of how it is run.
struct ParsedModel {
  using Architecture = std::shared_ptr<const checkpoint::Model>;
  using Graph = std::shared_ptr<const graph::Model>;
  using Sized = std::shared_ptr<const SizedModel>;  ///< No option changes it.
  using Saved = std::shared_ptr<const MappedFile>;  ///< A .pfit file.

  std::variant<Architecture, Graph, ModuleReader, Sized, Saved> content;
  std::string backend;  ///< The one that sizes it, if it is neither Sized nor Saved.
  std::string name;     ///< As the user gave it, for messages.
  std::shared_ptr<const void> unpacked_files;
};

/// Parses a file or a folder of any supported format, which is detected from its content.
ParsedModel parse_model(const std::filesystem::path& path);

/// A Poplar profile whose two files may be anywhere.
SizedModel parse_poplar(const std::filesystem::path& profile, const std::filesystem::path& debug);

// Saved files and the released interface keep a model's traits in Profile::format, allocation and attributes.

/// Notes are kept there in words.
void word_notes(auto& owner) { owner.notes = in_words(std::move(owner.notes), std::exchange(owner.coded_notes, {})); }

void store_traits(SizedModel& model);
Profile with_stored_traits(SizedModel model);
ModelTraits stored_traits(const Profile& profile);

}  // namespace pipefit
