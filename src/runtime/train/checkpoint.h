#pragma once

// A checkpoint is a safetensors file whose metadata has the format's name and version. It names tensors and not stages,
// so a run can resume under another plan. Its last tensor is the CRC-32 of all the bytes before it; files of the first
// release have none.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pipefit/core/file.h"
#include "runtime/train/parameters.h"

namespace pipefit::training {

/// What a checkpoint must agree on with the run that resumes it, and what it only should.
struct RunIdentity {
  std::map<std::string, std::string> required;
  std::map<std::string, std::string> expected;
};

/// Writes the tensors one at a time, in the order of the entries. The file appears only on `commit`.
class CheckpointWriter {
 public:
  /// `losses` has one value for each step done.
  CheckpointWriter(const std::filesystem::path& path, const RunIdentity& identity, std::span<const double> losses,
                   const std::vector<SharedParameter>& parameters);

  void append(const Tensor& tensor);
  void commit();

 private:
  void write(std::string_view bytes);

  AtomicFile file_;
  std::uint32_t checksum_ = 0;
};

class CheckpointReader {
 public:
  /// Throws `Error` if the file is damaged, of a later version, or of another model, optimiser or set of weights.
  CheckpointReader(const std::filesystem::path& path, const RunIdentity& identity,
                   const std::vector<SharedParameter>& parameters);

  [[nodiscard]] const std::vector<double>& losses() const { return losses_; }
  /// The settings that differ from the run that wrote it.
  [[nodiscard]] const std::vector<std::string>& changes() const { return changes_; }
  void read(const StateEntry& entry, const Tensor& into) const;

 private:
  MappedFile file_;
  std::map<std::string, std::string_view> data_;
  std::vector<double> losses_;
  std::vector<std::string> changes_;
};

}  // namespace pipefit::training
