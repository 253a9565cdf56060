#include "cost/devices.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "core/failure.h"
#include "core/names.h"
#include "cost/memory/allocator.h"
#include "pipefit/core/text.h"

namespace pipefit {
namespace {

struct Presets {
  std::vector<Device> devices;
  std::map<std::string, std::size_t> by_name;  ///< By the letters and digits of each name and alias.
  std::set<std::string> gpus;
};

/// docs/devices.md gives the file's format.
const Presets& presets() {
  static const Presets kPresets = [] {
    const auto file = nlohmann::json::parse(
#include "data/devices.json.inc"
    );
    Presets read;
    for (const nlohmann::json& entry : file.at("devices")) {
      read.by_name[letters_and_digits(entry.at("name").get<std::string>())] = read.devices.size();
      for (const auto& alias : entry.at("aliases"))
        read.by_name[letters_and_digits(alias.get<std::string>())] = read.devices.size();
      if (entry.at("kind") == "gpu") read.gpus.insert(entry.at("name"));
      read.devices.push_back({entry.at("name"), parse_size(entry.at("memory").get<std::string>()),
                              entry.value("tiles", 1U), entry.at("flops"), entry.at("float32_flops"),
                              entry.at("memory_bandwidth"), entry.at("link_bandwidth"), entry.value("clock_hertz", 0.0),
                              false, entry.at("source")});
    }
    return read;
  }();
  return kPresets;
}

}  // namespace

std::span<const Device> device_presets() { return presets().devices; }

bool is_gpu(const Device& device) { return presets().gpus.contains(device.name); }

double fullness_weight(const CostRules& rules, const Device& device, std::span<const Device> all) {
  if (rules.as_released || device.memory.value_or(0) <= 0) return 1;
  return static_cast<double>(*std::ranges::max(all, {}, &Device::memory).memory) / static_cast<double>(*device.memory);
}

Device find_device(std::string_view name) {
  std::string wanted = letters_and_digits(name);
  for (const std::string_view brand : {"nvidia", "geforce"}) {  // As nvidia-smi prints the name.
    if (wanted.starts_with(brand)) wanted.erase(0, brand.size());
  }
  if (const auto found = presets().by_name.find(wanted); found != presets().by_name.end())
    return presets().devices[found->second];
  throw failure("unknown_device", {printable(name), list_names(device_presets(), &Device::name)});
}

}  // namespace pipefit
