#pragma once

#include <string_view>
#include <vector>

#include "pipefit/deployment.h"

/// Values as people type them. `option` is the name for messages.
namespace pipefit::values {

/// "512", "1,024", "32k" or "0x20".
int whole_number(std::string_view option, std::string_view text, int least, int most);

std::vector<std::string_view> list_items(std::string_view option, std::string_view typed);
std::vector<Bytes> sizes(std::string_view option, std::string_view typed);
std::vector<Bytes> memory_sizes(std::string_view option, std::string_view typed);
std::vector<Device> presets(std::string_view option, std::string_view typed);
std::vector<int> stage_counts(std::string_view option, std::string_view typed);
double fraction(std::string_view option, std::string_view typed);
double seconds(std::string_view option, std::string_view typed);

/// Bytes a second, from "25GB/s", "25GB", "25e9", "200Gbit/s" or "200Gbps".
double bandwidth(std::string_view option, std::string_view typed);

/// One count, or a sweep such as "1..16" or "2,4,8".
void set_devices(Deployment& deployment, std::string_view option, std::string_view typed);

void set_dimension(Dimensions& dimensions, const std::string& name, std::string_view text);

/// "NAME=VALUE", or several with commas between.
void set_dimensions(Deployment& deployment, std::string_view option, std::string_view typed);

}  // namespace pipefit::values
