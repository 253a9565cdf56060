#include "core/text_file.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "pipefit/core/error.h"
#include "pipefit/core/text.h"

namespace pipefit {

std::string_view read_text(std::string_view bytes, const TextFile& file) {
  if (std::ssize(bytes) > file.most_bytes) {
    throw Error(fmt::format("{} is above the limit of {} for {}", file.name, format_bytes(file.most_bytes), file.kind),
                file.next_step);
  }
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    throw Error(file.name + " is UTF-16, as PowerShell's > writes it", "save it as UTF-8");
  }
  return without_byte_order_mark(bytes);
}

nlohmann::json read_json(std::string_view bytes, const TextFile& file, int most_depth) {
  const nlohmann::json::parser_callback_t limit_depth = [&](int depth, auto /*event*/, auto& /*value*/) {
    if (depth <= most_depth) return true;
    throw Error(fmt::format("{} is nested deeper than the limit of {}", file.name, most_depth), file.next_step);
  };
  try {
    return nlohmann::json::parse(read_text(bytes, file), most_depth > 0 ? limit_depth : nullptr);
  } catch (const nlohmann::json::exception& error) {
    throw Error(fmt::format("{} {}: {}", file.name, file.invalid, json_fault(error)), file.next_step);
  }
}

std::string json_fault(const std::exception& error) {
  const std::string_view message = error.what();
  return printable(message.substr(message.find("] ") + 2, 160));
}

}  // namespace pipefit
