#include "read/checkpoint/config.h"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "core/text_file.h"
#include "graph/shapes/expression.h"
#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"
#include "read/checkpoint/files.h"
#include "read/checkpoint/tensor.h"

namespace pipefit::checkpoint {
namespace {

constexpr Bytes kLargestConfig = Bytes{32} << 20;
constexpr double kLargestSetting = 1e12;
constexpr const char* kRestoreConfig = "correct it, or download the model's config.json again";

/// Python writes these, and real configurations hold them, but they are not JSON.
std::string without_non_finite(std::string_view text) {
  std::string clean(text);
  for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
    for (std::size_t at = clean.find(word); at != std::string::npos; at = clean.find(word, at + 1)) {
      if (at > 0 && std::string_view(" \t\n:,[").find(clean[at - 1]) != std::string_view::npos) {
        clean.replace(at, word.size(), fmt::format("{:{}}", 0, word.size()));
      }
    }
  }
  return clean;
}

Json parse_config(std::string_view bytes, const std::string& name) {
  const TextFile file{name, "a configuration", kLargestConfig, kRestoreConfig};
  Json document = read_json(without_non_finite(read_text(bytes, file)), file);
  if (!document.is_object()) throw Error(name + " is not a JSON object", kRestoreConfig);
  return document;
}

void flatten(const Json& object, const std::string& prefix, Json& flat) {
  for (const auto& [key, value] : object.items()) {
    if (value.is_object()) {
      flatten(value, prefix + key + '.', flat);
    } else {
      flat[prefix + key] = value;
    }
  }
}

Json family_named(const Json& families, const std::string& name) {
  const auto found = families.find(name);
  if (found == families.end()) return Json::object();
  Json family = family_named(families, found->value("like", ""));
  family.update(*found, true);
  return family;
}

/// "qwen3_moe" for "Qwen3MoeForCausalLM".
std::string model_type_of_class(std::string_view name) {
  const std::string stem = to_lower(name.substr(0, std::min(name.find("For"), name.find("LMHead"))));
  for (const auto& [type, family] : architectures().at("families").items()) {
    std::string letters = type;
    std::erase(letters, '_');
    if (letters == stem) return type;
  }
  return std::string(name);
}

}  // namespace

const Json& architectures() {
  static const Json data = Json::parse(
#include "data/architectures.json.inc"
  );
  return data;
}

Config::Config() = default;

Config::Config(Json settings, std::string name) : name_(std::move(name)), settings_(std::move(settings)) {
  for (const auto& [key, aliases] : architectures().at("aliases").items()) {
    for (const Json& alias : aliases) {
      const Json& value = raw(alias.get<std::string>());
      if (raw(key).is_null() && !value.is_null()) settings_[key] = Json(value);
    }
  }
}

void Config::adopt(Json family) {
  family_ = std::move(family);
  const Json defaults = family_.value("defaults", Json::object());
  const Json& meaningful = architectures().at("null_is_a_value");
  for (const auto& [key, value] : defaults.items()) {
    const bool is_off =
        settings_.contains(key) && std::find(meaningful.begin(), meaningful.end(), key) != meaningful.end();
    if (raw(key).is_null() && !is_off) settings_[key] = value;
  }
}

Config Config::from_file(const std::filesystem::path& path, const std::string& name) {
  const MappedFile file(path);
  require_whole_file(file.bytes(), name);
  const Json document = parse_config(file.bytes(), name);
  Json settings = Json::object();
  flatten(document, "", settings);
  for (const char* const part : {"text_config", "llm_config", "language_config"}) {
    if (!document.contains(part) || !document[part].is_object()) continue;
    Json text = Json::object();
    flatten(document[part], "", text);
    for (const auto& [key, value] : text.items()) {
      const bool outer_decides = is_any(key, {"model_type", "architectures", "tie_word_embeddings"}) || value.is_null();
      if (!outer_decides || settings[key].is_null()) settings[key] = value;
    }
  }
  Config config(std::move(settings), name);
  if (config.text("model_type").empty()) {
    config.settings_["model_type"] = model_type_of_class(config.text("architectures"));
  }
  config.adopt(family_named(architectures().at("families"), config.text("model_type")));
  return config;
}

Config Config::from_gguf(const Json& metadata, const std::string& name) {
  const auto stated = metadata.find("general.architecture");
  const std::string type = stated != metadata.end() && stated->is_string() ? stated->get<std::string>() : "";
  Json settings = {{"model_type", type}};
  for (const auto& [key, value] : metadata.items()) {
    if (key.starts_with(type + '.')) settings[key.substr(type.size() + 1)] = value;
  }
  Config config(std::move(settings), name);
  config.adopt(family_named(architectures().at("gguf"), type));
  return config;
}

const Json& Config::raw(const std::string& key) const {
  static const Json absent;
  const auto found = settings_.find(key);
  return found == settings_.end() ? absent : *found;
}

std::string Config::text(const std::string& key, std::size_t index) const {
  const Json& setting = raw(key);
  const Json& value = setting.is_array() && index < setting.size() ? setting[index] : setting;
  return value.is_string() ? value.get<std::string>() : std::string();
}

std::optional<std::int64_t> Config::find(const std::string& key, std::int64_t index) const {
  if (const auto values = family_.find("values"); values != family_.end() && values->contains(key)) {
    return evaluate(values->at(key).get<std::string>(), index);
  }
  const Json& setting = raw(key);
  if (setting.is_null()) {
    const Json& fallbacks = architectures().at("if_null");
    if (!is_described() || !fallbacks.contains(key)) return std::nullopt;
    return evaluate(fallbacks[key].get<std::string>(), index);
  }
  const Json& value = setting.is_array() && index < std::ssize(setting) ? setting[index] : setting;
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number >= 0 && number <= kLargestSetting && number == std::floor(number))
    return static_cast<std::int64_t>(number);
  // Another architecture may mean something else by the name.
  if (!is_described()) return std::nullopt;
  throw Error(fmt::format("{} gives {} as {}, which is not a whole number from 0 to 10^12", name_, key,
                          printable(value.dump().substr(0, 40))),
              kRestoreConfig);
}

std::int64_t Config::evaluate(std::string_view expression, std::int64_t index) const {
  Dimensions values;
  std::vector<std::string> shown;
  for (const std::string& key : graph::evaluate_dimension(expression, {}).names) {
    values[key] = key == "index" ? index : number(key, index);
    shown.push_back(fmt::format("{} = {}", key, values[key]));
  }
  try {
    return graph::evaluate_dimension(expression, values).value.value();
  } catch (const Error&) {
    throw Error(fmt::format("{} describes no possible model: {}", name_, list_some(shown)), kRestoreConfig);
  }
}

}  // namespace pipefit::checkpoint
