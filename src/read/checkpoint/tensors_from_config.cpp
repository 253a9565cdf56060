#include "read/checkpoint/tensors_from_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "pipefit/core/error.h"
#include "pipefit/core/text.h"

namespace pipefit::checkpoint {
namespace {

constexpr std::string_view kSupplyWeights =
    "give the folder that holds its safetensors files: any architecture is read from their headers";

void require_described(const Config& config) {
  const std::string type = config.text("model_type");
  if (type.empty()) throw Error(config.name() + " names no model_type", std::string(kSupplyWeights));
  if (!config.is_described()) {
    const std::string model_class = config.text("architectures");
    std::vector<std::string> known;
    for (const auto& [name, family] : architectures().at("families").items()) known.push_back(name);
    throw Error(fmt::format("{} is for the architecture '{}'{}, which a configuration alone cannot size", config.name(),
                            printable(type),
                            model_class.empty() || model_class == type ? "" : " (" + printable(model_class) + ")"),
                fmt::format("{}. A config.json is enough for {}", kSupplyWeights, list_some(known, known.size())));
  }
  for (const Json& setting : config.family().value("refuses", Json::array())) {
    if (config.number(setting.get<std::string>()) == 0) continue;
    throw Error(fmt::format("{} sets {}, which a configuration alone cannot size", config.name(), setting.dump()),
                std::string(kSupplyWeights));
  }
}

/// From "AXIS, AXIS [if|unless CONDITION]".
std::optional<Tensor> make_tensor(const Config& config, const NumberType& type, const std::string& name,
                                  std::string_view rule) {
  for (const auto& [word, wanted] : {std::pair<std::string_view, bool>(" if ", true), {" unless ", false}}) {
    const std::size_t at = rule.find(word);
    if (at == std::string_view::npos) continue;
    if ((config.evaluate(rule.substr(at + word.size())) != 0) != wanted) return std::nullopt;
    rule = rule.substr(0, at);
  }
  Tensor tensor{.name = name, .type = std::string(type.name), .elements = 1};
  for (const std::string_view axis : split(rule, ',')) {
    const std::int64_t size = config.evaluate(trim(axis));
    if (size == 0 || size > kMaxBytes / tensor.elements) {
      throw Error(fmt::format("{} describes no possible model: {} is {}", config.name(), trim(axis), size),
                  "correct it, or download the model's config.json again");
    }
    tensor.shape.push_back(size);
    tensor.elements *= size;
  }
  tensor.bytes = type.bytes_of(tensor.elements);
  return tensor;
}

/// The tensors of the parts that the family lists under these keys.
std::vector<Tensor> make_parts(const Config& config, const NumberType& type, std::initializer_list<const char*> keys) {
  std::vector<Tensor> tensors;
  for (const char* const key : keys) {
    for (const Json& part : config.family().value(key, Json::array())) {
      for (const auto& [name, rule] : architectures().at("parts").at(part.get<std::string>()).items()) {
        if (auto tensor = make_tensor(config, type, name, rule.get<std::string>()))
          tensors.push_back(*std::move(tensor));
      }
    }
  }
  return tensors;
}

bool is_sparse(const Config& config, std::int64_t index) {
  const Json& dense = config.raw("mlp_only_layers");
  return config.number("is_sparse", index) != 0 && std::find(dense.begin(), dense.end(), index) == dense.end();
}

}  // namespace

std::vector<Tensor> tensors_from_config(const Config& config, const NumberType& type) {
  require_described(config);
  const std::int64_t blocks = config.number("num_hidden_layers");
  if (blocks < 1 || blocks > kMostBlocks) {
    throw Error(fmt::format("{} gives num_hidden_layers as {}", config.name(), blocks),
                fmt::format("a model may have from 1 to {} blocks", kMostBlocks));
  }
  std::vector<Tensor> tensors = make_parts(config, type, {"ends"});
  const auto stack = config.family().at("stack").get<std::string>();
  std::vector<Tensor> dense;
  std::vector<Tensor> sparse;
  for (std::int64_t index = 0; index < blocks; ++index) {
    const bool has_experts = is_sparse(config, index);
    std::vector<Tensor>& block = has_experts ? sparse : dense;
    if (block.empty()) block = make_parts(config, type, {"block", has_experts ? "sparse" : "dense"});
    for (const Tensor& tensor : block)
      tensors.emplace_back(tensor).name = fmt::format("{}.{}.{}", stack, index, tensor.name);
  }
  return tensors;
}

}  // namespace pipefit::checkpoint
