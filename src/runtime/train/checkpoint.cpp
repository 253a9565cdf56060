#include "runtime/train/checkpoint.h"

#include <fmt/format.h>
#include <zlib.h>

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/failure.h"
#include "pipefit/core/error.h"
#include "pipefit/core/text.h"

namespace pipefit::training {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr std::string_view kCheckpointFormat = "pipefit-checkpoint";
constexpr std::string_view kCheckpointVersion = "1";
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr const char* kChecksum = "checksum";

std::string_view type_name(std::int32_t type) {
  switch (type) {
    case onnx::TensorProto::DOUBLE:
      return "F64";
    case onnx::TensorProto::FLOAT16:
      return "F16";
    case onnx::TensorProto::BFLOAT16:
      return "BF16";
    case onnx::TensorProto::UINT32:
      return "U32";
    default:
      return "F32";
  }
}

std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// JSON holds only valid UTF-8, which the name of a weight need not be.
std::string key_of(const std::string& name) {
  return nlohmann::json::parse(nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

StateEntry losses_entry(std::size_t steps) {
  return {"losses", {onnx::TensorProto::DOUBLE, {static_cast<std::int64_t>(steps)}}};
}

[[noreturn]] void refuse_checkpoint(const std::filesystem::path& path, std::string_view cause, std::string_view next) {
  throw Error(fmt::format("cannot resume from {}: {}", path.string(), cause), std::string(next));
}

[[noreturn]] void refuse_damaged(const std::filesystem::path& path) {
  throw failure("checkpoint_damaged", {path.string()});
}

std::uint32_t continue_checksum(std::uint32_t checksum, std::string_view bytes) {
  if (bytes.empty()) return checksum;  // zlib starts afresh at a null pointer.
  return static_cast<std::uint32_t>(::crc32_z(checksum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

/// Holds no more than a piece of the file in memory.
bool ends_with_its_checksum(const MappedFile& file) {
  constexpr std::size_t kPiece = std::size_t{8} << 20;
  std::uint32_t checksum = 0;
  const std::string_view content = file.bytes().substr(0, file.bytes().size() - sizeof(checksum));
  for (std::size_t at = 0; at < content.size(); at += kPiece) {
    checksum = continue_checksum(checksum, content.substr(at, kPiece));
    file.release(content.substr(at, kPiece));
  }
  return file.bytes().ends_with(as_text(std::as_bytes(std::span(&checksum, 1))));
}

/// The settings that the file has another value for.
std::vector<std::string> differences(const nlohmann::json& metadata,
                                     const std::map<std::string, std::string>& settings) {
  std::vector<std::string> names;
  for (const auto& [name, value] : settings) {
    if (metadata.at(name) != value) names.push_back(name);
  }
  return names;
}

}  // namespace

CheckpointWriter::CheckpointWriter(const std::filesystem::path& path, const RunIdentity& identity,
                                   std::span<const double> losses, const std::vector<SharedParameter>& parameters)
    : file_(path) {
  nlohmann::json header;
  nlohmann::json& metadata = header["__metadata__"] = identity.required;
  metadata.update(identity.expected);
  metadata["format"] = kCheckpointFormat;
  metadata["version"] = kCheckpointVersion;
  metadata[kChecksum] = "crc32";
  metadata["steps"] = std::to_string(losses.size());
  Bytes offset = 0;
  const auto describe = [&](const StateEntry& entry) {
    const Bytes end = checked_add(offset, entry.layout.bytes());
    header[key_of(entry.name)] = {
        {"dtype", type_name(entry.layout.type)}, {"shape", entry.layout.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  };
  describe(losses_entry(losses.size()));
  for (const SharedParameter& parameter : parameters) {
    for (const StateEntry& entry : parameter.state) describe(entry);
  }
  describe({kChecksum, {onnx::TensorProto::UINT32, {1}}});
  std::string text = header.dump();
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const std::uint64_t length = text.size();
  write(as_text(std::as_bytes(std::span(&length, 1))));
  write(text);
  write(as_text(std::as_bytes(losses)));
}

void CheckpointWriter::append(const Tensor& tensor) { write(as_text(tensor.bytes())); }

void CheckpointWriter::commit() {
  file_.write(as_text(std::as_bytes(std::span(&checksum_, 1))));
  file_.commit();
}

void CheckpointWriter::write(std::string_view bytes) {
  checksum_ = continue_checksum(checksum_, bytes);
  file_.write(bytes);
}

CheckpointReader::CheckpointReader(const std::filesystem::path& path, const RunIdentity& identity,
                                   const std::vector<SharedParameter>& parameters)
    : file_(path) {
  const std::string_view bytes = file_.bytes();
  std::uint64_t length = 0;
  if (bytes.size() < kLengthBytes) refuse_damaged(path);
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > bytes.size() - kLengthBytes) refuse_damaged(path);
  const std::string_view data = bytes.substr(kLengthBytes + length);
  try {
    const nlohmann::json header = nlohmann::json::parse(bytes.substr(kLengthBytes, length));
    const nlohmann::json& metadata = header.at("__metadata__");
    if (metadata.at("format").get<std::string>() != kCheckpointFormat) refuse_damaged(path);
    if (const std::string version = metadata.at("version"); version != kCheckpointVersion) {
      refuse_checkpoint(path,
                        fmt::format("it has version {} of the format, not {}", printable(version), kCheckpointVersion),
                        "use the release of pipefit that wrote it");
    }
    if ((metadata.contains(kChecksum) || header.contains(kChecksum)) && !ends_with_its_checksum(file_)) {
      throw failure("checkpoint_fails_checksum", {path.string()});
    }
    if (const auto names = differences(metadata, identity.required); !names.empty()) {
      throw failure("cannot_resume", {path.string(), fmt::format("it was written with another {}", list_some(names))});
    }
    changes_ = differences(metadata, identity.expected);
    const auto locate = [&](const std::string& name) {
      const nlohmann::json& offsets = header.at(key_of(name)).at("data_offsets");
      const std::size_t begin = offsets.at(0);
      const std::size_t end = offsets.at(1);
      if (begin > end || end > data.size()) refuse_damaged(path);
      return data.substr(begin, end - begin);
    };
    for (const SharedParameter& parameter : parameters) {
      for (const StateEntry& entry : parameter.state) {
        data_[entry.name] = locate(entry.name);
        if (std::ssize(data_[entry.name]) != entry.layout.bytes()) refuse_damaged(path);
      }
    }
    const std::string_view losses = locate("losses");
    losses_.resize(losses.size() / sizeof(double));
    if (metadata.at("steps") != std::to_string(losses_.size()) || losses_.empty()) refuse_damaged(path);
    std::memcpy(losses_.data(), losses.data(), losses_.size() * sizeof(double));
  } catch (const nlohmann::json::exception&) {
    refuse_damaged(path);
  }
}

void CheckpointReader::read(const StateEntry& entry, const Tensor& into) const {
  const std::string_view stored = data_.at(entry.name);
  if (!stored.empty()) std::memcpy(into.bytes().data(), stored.data(), stored.size());
  file_.release(stored);
}

}  // namespace pipefit::training
