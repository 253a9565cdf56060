#pragma once

#include <filesystem>
#include <string>

#include "pipefit/core/bytes.h"

namespace pipefit {

/// While it lives, the process is one command: none of its outputs may be a file that it reads, however the two are
/// spelled or linked. MappedFile and AtomicFile take part by themselves. Without it the functions below refuse and
/// remember nothing, so a user of the library may read a file and then replace it. Any thread may call them.
class CommandFiles {
 public:
  CommandFiles();
  ~CommandFiles();
  CommandFiles(const CommandFiles&) = delete;
  CommandFiles& operator=(const CommandFiles&) = delete;
};

/// The command reads this file, or its model refers to it. Throws if it was declared as an output.
void declare_input(const std::filesystem::path& path);

/// The command will write this file. Throws if it is an input or another output, so call it before any long work.
void declare_output(const std::filesystem::path& path);

/// Throws if the file is an input.
void refuse_if_input(const std::filesystem::path& path);

/// Later reads of this path are of state that the command updates, such as a checkpoint, and not of an input.
void allow_update(const std::filesystem::path& path);

/// "-" or /dev/stdin.
bool is_standard_input(const std::filesystem::path& path);

/// The start of a file, a pipe or standard input: all of it, or `most_bytes` and some more. A pipe can be read only
/// once, so a command gets the same bytes each time it asks.
std::string read_file_or_pipe(const std::filesystem::path& path, Bytes most_bytes);

}  // namespace pipefit
