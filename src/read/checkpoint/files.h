#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "read/readers.h"

namespace pipefit::checkpoint {

inline constexpr const char* kDownloadAgain = "the file is damaged or incomplete: download it again";

struct File {
  std::filesystem::path path;
  std::string name;  ///< For messages.

  [[nodiscard]] File sibling(const std::string& file_name) const;
};

enum class Container : std::uint8_t { config, safetensors, gguf };

/// The files that make up one model.
struct ModelFiles {
  std::string name;
  Container container = Container::config;
  std::optional<File> config;
  std::optional<File> index;  ///< If there is one, it names the shards.
  std::vector<File> shards;
};

bool holds_checkpoint(const Input& input);
ModelFiles find_files(const Input& input);

/// Throws an Error that names the shards that are not there.
void require_shards(const std::vector<File>& shards);

/// Throws for an empty file or a Git LFS pointer.
void require_whole_file(std::string_view bytes, const std::string& name);

/// Whether a safetensors header may begin with this text.
bool opens_header(std::string_view text);

}  // namespace pipefit::checkpoint
