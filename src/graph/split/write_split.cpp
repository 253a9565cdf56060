#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <system_error>

#include "core/command_files.h"
#include "core/task.h"
#include "graph/model/weight_files.h"
#include "graph/split/split_files.h"
#include "pipefit/core/bytes.h"
#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/log.h"
#include "pipefit/core/regex.h"
#include "pipefit/core/text.h"
#include "pipefit/graph/extract.h"
#include "pipefit/graph/split.h"
#include "pipefit/graph/tensor_data.h"

namespace pipefit::graph {
namespace {

namespace fs = std::filesystem;
using ManifestJson = nlohmann::ordered_json;

constexpr std::string_view kManifestName = "manifest.json";

std::string stage_file_name(std::size_t stage) { return fmt::format("stage_{}.onnx", stage); }
std::string data_file_name(std::size_t stage) { return stage_file_name(stage) + ".data"; }

/// A stage's external-data file, filled without ever holding more than a piece of a tensor.
class WeightFile {
 public:
  explicit WeightFile(const fs::path& path) : file_(path), name_(path.filename()) {}

  /// Copies the tensor's data here, and points the tensor at the copy.
  void take(onnx::TensorProto& tensor, const ExternalData& data) {
    constexpr std::size_t kPiece = std::size_t{8} << 20;
    constexpr std::int64_t kPage = 4096;  // Lets a runtime map each weight.
    const MappedFile source(data.file);
    if (data.offset > source.bytes().size() || data.length > source.bytes().size() - data.offset) {
      throw Error(fmt::format("tensor {} lies past the end of {}", tensor.name(), data.file.string()),
                  "the model is damaged: export or download it again");
    }
    const std::int64_t offset = round_up(size_, kPage);
    file_.write(std::string(offset - size_, '\0'));
    const std::string_view bytes = source.bytes().substr(data.offset, data.length);
    for (std::size_t at = 0; at < bytes.size(); at += kPiece) {
      file_.write(bytes.substr(at, kPiece));
      source.release(bytes.substr(at, kPiece));
    }
    size_ = offset + std::ssize(bytes);
    set_external_data(tensor, name_, offset, data.length);
  }

  void commit() { file_.commit(); }

 private:
  AtomicFile file_;
  std::string name_;
  std::int64_t size_ = 0;
};

/// Files are replaced while the weights are still being read, so none of them may be the model's own.
void refuse_replacing_sources(const Model& model, const fs::path& folder) {
  onnx::ModelProto proto = model.proto();
  std::set<fs::path> sources = weight_files(proto, model.directory());
  sources.insert(model.file());
  std::error_code ignored;
  for (const fs::path& file : files_of_earlier_split(folder)) {
    if (std::ranges::any_of(sources, [&](const fs::path& source) { return fs::equivalent(source, file, ignored); })) {
      throw Error(fmt::format("{} belongs to the model being split", file.string()), "choose another folder");
    }
    refuse_if_input(file);
  }
}

WrittenStage write_stage(const ModelSplit& split, std::size_t index, const fs::path& folder,
                         std::int64_t largest_embedded, std::set<std::string>& absent) {
  onnx::ModelProto stage = split.stages[index];
  WrittenStage written{.file = stage_file_name(index)};
  for_each_stored_tensor(*stage.mutable_graph(), [&](const onnx::TensorProto& tensor) {
    written.weight_bytes = checked_add(written.weight_bytes, tensor_bytes(tensor));
  });
  std::optional<WeightFile> weights;
  for_each_stored_tensor(*stage.mutable_graph(), [&](onnx::TensorProto& tensor) {
    const std::optional<ExternalData> data = external_data(tensor, split.directory);
    if (!data) return;
    if (!has_data(tensor, split.directory)) {
      absent.insert(data->file.filename());
    } else if (written.weight_bytes <= largest_embedded || data->length < kLargeTensorBytes) {
      tensor = with_data(tensor, split.directory);  // Shape inference reads only embedded tensors.
    } else {
      written.data_file = data_file_name(index);
      if (!weights) weights.emplace(folder / written.data_file);
      weights->take(tensor, *data);
    }
  });
  std::string bytes;
  if (!stage.SerializeToString(&bytes)) {
    throw Error(fmt::format("{} would be over 2 GB", written.file), "save the model with external data first");
  }
  if (weights) weights->commit();
  write_file(folder / written.file, bytes);
  return written;
}

ManifestJson names_json(const google::protobuf::RepeatedPtrField<onnx::ValueInfoProto>& values) {
  ManifestJson names = ManifestJson::array();
  for (const onnx::ValueInfoProto& value : values) names.push_back(value.name());
  return names;
}

ManifestJson boundary_json(const BoundaryTensor& tensor) {
  const TensorType& type = tensor.type;
  return {{"name", tensor.name},
          {"from", tensor.from == BoundaryTensor::kModelInput ? ManifestJson() : ManifestJson(tensor.from)},
          {"to", tensor.to},
          {"output", tensor.is_output},
          {"type", element_name(type.element)},
          {"shape", type.ranked && !type.is_sequence ? ManifestJson(type.dims) : ManifestJson()},
          {"bytes", type.resolved() ? ManifestJson(type.bytes()) : ManifestJson()}};
}

ManifestJson manifest_json(const Model& model, const ModelSplit& split, const std::vector<WrittenStage>& written) {
  ManifestJson manifest = {{"version", 1}, {"model", model.file().filename()}, {"dimensions", split.dimensions}};
  std::map<std::string, std::vector<std::size_t>> holders;
  for (std::size_t index = 0; index < written.size(); ++index) {
    const onnx::GraphProto& stage = split.stages[index].graph();
    const std::string& data_file = written[index].data_file;
    manifest["stages"].push_back({{"file", written[index].file},
                                  {"data_file", data_file.empty() ? ManifestJson() : ManifestJson(data_file)},
                                  {"weight_bytes", written[index].weight_bytes},
                                  {"inputs", names_json(stage.input())},
                                  {"outputs", names_json(stage.output())}});
    for (const onnx::TensorProto& initializer : stage.initializer()) holders[initializer.name()].push_back(index);
  }
  manifest["tensors"] = ManifestJson::array();
  for (const BoundaryTensor& tensor : split.tensors) manifest["tensors"].push_back(boundary_json(tensor));
  manifest["shared_weights"] = ManifestJson::array();
  for (const auto& [name, stages] : holders) {
    if (stages.size() > 1) manifest["shared_weights"].push_back({{"name", name}, {"stages", stages}});
  }
  return manifest;
}

/// ONNX has no way to declare such a tensor that its checker accepts, and a guess would mislead a runtime's optimiser.
void warn_of_unknown_ranks(const ModelSplit& split) {
  std::vector<std::string> names;
  for (const BoundaryTensor& tensor : split.tensors) {
    if (!tensor.type.ranked && !tensor.type.is_sequence) names.push_back(tensor.name);
  }
  if (names.empty()) return;
  log_warning(
      fmt::format("the rank of {} is unknown, so the stages will run but not pass the ONNX checker: declare it in the "
                  "model's value_info, or cut elsewhere",
                  list_some(names)));
}

/// Removes the files of an earlier split that this one did not replace: they would pass for its stages.
void remove_earlier_stages(const fs::path& folder, const std::vector<WrittenStage>& written) {
  std::error_code ignored;
  for (std::size_t stage = 0; stage < written.size() || fs::remove(folder / stage_file_name(stage), ignored); ++stage) {
    if (stage >= written.size() || written[stage].data_file.empty())
      fs::remove(folder / data_file_name(stage), ignored);
  }
}

}  // namespace

std::vector<fs::path> files_of_earlier_split(const fs::path& folder) {
  static const Regex stage_file(R"(^stage_\d+\.onnx(\.data)?$)");
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    if (name == kManifestName || stage_file.search(name)) files.push_back(entry.path());
  }
  return files;
}

std::vector<WrittenStage> write_split(const Model& model, const ModelSplit& split, const fs::path& folder,
                                      std::int64_t largest_embedded) {
  make_folder(folder);
  refuse_replacing_sources(model, folder);
  warn_of_linked_weights(model);
  // The manifest is written last, so a folder that has one is complete.
  std::error_code ignored;
  const bool replaces_split = fs::remove(folder / kManifestName, ignored);
  std::vector<WrittenStage> written;
  std::set<std::string> absent;
  const Task progress("writing stages", std::ssize(split.stages));
  for (std::size_t index = 0; index < split.stages.size(); ++index) {
    written.push_back(write_stage(split, index, folder, largest_embedded, absent));
    progress.advance();
  }
  if (replaces_split) remove_earlier_stages(folder, written);
  write_file(folder / kManifestName,
             manifest_json(model, split, written).dump(2, ' ', false, ManifestJson::error_handler_t::replace) + '\n');
  warn_of_unknown_ranks(split);
  if (!absent.empty()) {
    log_warning(fmt::format("the model's weights are absent, so the stages refer to them as it does: put {} in {}",
                            list_some(std::vector(absent.begin(), absent.end())), folder.string()));
  }
  return written;
}

void make_folder(const fs::path& folder) {
  std::error_code problem;
  fs::create_directories(folder, problem);
  if (problem) {
    throw Error(fmt::format("cannot create the folder {}: {}", folder.string(), problem.message()),
                "name a folder that can be written");
  }
}

}  // namespace pipefit::graph
