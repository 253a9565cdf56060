#include "config_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <exception>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "core/text_file.h"
#include "deployment/options.h"
#include "pipefit/core/error.h"
#include "pipefit/core/text.h"

namespace pipefit::app {
namespace {

constexpr Bytes kMostConfigBytes = Bytes{64} << 10U;
constexpr const char* kHowToWrite = "write one long option a line, without its dashes, for example: devices = 4";

std::string option_name(std::string_view key) {
  std::string name = to_lower(key.substr(std::min(key.find_first_not_of('-'), key.size())));
  std::ranges::replace(name, '_', '-');
  return name;
}

/// CLI11 splits an unquoted value at spaces, which would part "24 GiB".
std::vector<std::string> with_units_attached(const std::vector<std::string>& words) {
  std::vector<std::string> values;
  for (const std::string& word : words) {
    const bool is_unit = !word.empty() && std::isalpha(static_cast<unsigned char>(word.front())) != 0;
    if (is_unit && !values.empty() && parse_number(values.back())) {
      values.back() += ' ' + word;
    } else {
      values.push_back(word);
    }
  }
  return values;
}

/// Spells an item as its option does, and turns `batch = 8` in a [dim] table into `dim = "batch=8"`.
CLI::ConfigItem normalised(CLI::ConfigItem item) {
  item.inputs = with_units_attached(item.inputs);
  for (std::string& section : item.parents) section = to_lower(section);
  if (!item.parents.empty() && item.parents.back() == "dim") {
    item.parents.pop_back();
    for (std::string& input : item.inputs) input = item.name + '=' + input;
    item.name = "dim";
  }
  item.name = option_name(item.name);
  return item;
}

/// Whether the command line has set the same quantity as this option or dimension, under another name.
bool is_superseded(const CLI::App& command, std::string_view stored) {
  for (const CLI::Option* option : command.parse_order()) {
    for (const std::string& text : option->results()) {
      const std::string name = option->get_single_name();
      if (supersedes(name == "dim" ? trim(std::string_view(text).substr(0, text.rfind('='))) : std::string_view(name),
                     text, stored))
        return true;
    }
  }
  return false;
}

/// Dimensions merge by name, so that the command line can change one and keep the rest.
void add_new_dimensions(const CLI::App& command, CLI::Option& option, const std::vector<std::string>& settings) {
  const auto name_in = [](std::string_view setting) {
    return std::string(trim(setting.substr(0, setting.rfind('='))));
  };
  std::set<std::string> given;
  for (const std::string& setting : option.results()) given.insert(name_in(setting));
  for (const std::string& list : settings) {
    for (const std::string_view setting : split(list, ',')) {
      if (!given.contains(name_in(setting)) && !is_superseded(command, name_in(setting)))
        option.add_result(std::string(setting));
    }
  }
}

class ConfigReader : public CLI::ConfigTOML {
 public:
  explicit ConfigReader(CLI::App& app) : app_(&app) {}

  /// CLI11 calls this once the command line is parsed, and keeps the first value that it gets for an option.
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::vector<CLI::ConfigItem> chosen;
    if (app_->get_subcommands().empty()) return chosen;
    CLI::App& command = *app_->get_subcommands().front();
    for (CLI::ConfigItem& item : read_items(input)) {
      if (!item.parents.empty() && item.parents.front() != command.get_name()) continue;
      if (is_superseded(command, item.name)) continue;
      CLI::Option* const option = command.get_option_no_throw("--" + item.name);
      if (option != nullptr && item.name == "dim") {
        add_new_dimensions(command, *option, item.inputs);
        continue;
      }
      item.parents.assign(option != nullptr ? 1 : 0, command.get_name());
      if (option != nullptr && option->get_items_expected_max() == 1) item.inputs = {CLI::detail::join(item.inputs)};
      if (option != nullptr || has_option(*app_, item.name)) chosen.push_back(std::move(item));
    }
    return chosen;
  }

 private:
  static bool has_option(const CLI::App& command, const std::string& name) {
    const CLI::Option* const option = command.get_option_no_throw("--" + name);
    return option != nullptr && option->get_configurable();
  }

  /// Every item of the file, checked, with those in a section first.
  std::vector<CLI::ConfigItem> read_items(std::istream& input) const {
    std::string text(kMostConfigBytes + 1, '\0');
    text.resize(static_cast<std::size_t>(input.read(text.data(), std::ssize(text)).gcount()));
    text = std::string(read_text(text, {name(), "options", kMostConfigBytes, kHowToWrite}));
    if (text.find('\0') != std::string::npos) fail("is not UTF-8 text");
    std::ranges::replace(text, '\r', '\n');
    // A line pasted from a web page may have no-break spaces.
    for (auto at = text.find("\u00a0"); at != std::string::npos; at = text.find("\u00a0", at)) text.replace(at, 2, " ");
    check_lines(text);
    std::vector<CLI::ConfigItem> found;
    for (const CLI::ConfigItem& item : parse(text)) {
      if (item.name == "++" || item.name == "--") continue;  // CLI11's marks for the ends of a section.
      check(found.emplace_back(normalised(item)));
    }
    std::ranges::stable_partition(found, [](const CLI::ConfigItem& item) { return !item.parents.empty(); });
    return found;
  }

  std::vector<CLI::ConfigItem> parse(std::string_view text) const {
    std::istringstream lines{std::string(text)};
    try {
      return CLI::ConfigTOML::from_config(lines);
    } catch (const std::exception& error) {
      fail(fmt::format("has a bad string ({}); a pattern with backslashes goes in single quotes", error.what()));
    }
  }

  /// CLI11 would take a key that is set twice as a list, and an empty value as the default.
  void check_lines(std::string_view text) const {
    std::string section;
    std::set<std::pair<std::string, std::string>> keys;
    for (const std::string_view whole_line : split(text, '\n')) {
      const std::string_view line = trim(whole_line);
      const std::size_t equals = line.find_first_of("=#;\"'");
      if (line.starts_with('[')) section = to_lower(line.substr(0, line.find(']')));
      if (equals == std::string_view::npos || line[equals] != '=') continue;
      const std::string key(trim(line.substr(0, equals)));
      const std::string_view value = trim(line.substr(equals + 1));
      if (value.empty() || value.starts_with('#') || value.starts_with("[]"))
        fail(fmt::format("gives '{}' no value", key));
      const std::string name = section.ends_with("dim") ? key : option_name(key);
      if (!keys.emplace(section, name).second && name != "dim") fail(fmt::format("sets '{}' twice", key));
    }
  }

  void check(const CLI::ConfigItem& item) const {
    const auto commands = app_->get_subcommands([&](const CLI::App* command) {
      return item.parents.empty() || item.parents == std::vector{command->get_name()};
    });
    if (commands.empty()) {
      fail(fmt::format("has the section [{}], which is no command", CLI::detail::join(item.parents, ".")));
    }
    // The runtime's commands have their options in its own program, which checks their sections.
    if (!item.parents.empty() && commands.front()->get_options().size() == 1) return;
    const auto takes_it = [&](const CLI::App* command) { return has_option(*command, item.name); };
    if (!takes_it(app_) && std::ranges::none_of(commands, takes_it)) {
      fail(fmt::format("sets '{}', which is no option here (those of run, train and measure go in their sections)",
                       item.fullname()));
    }
  }

  [[nodiscard]] std::string name() const {
    const auto& paths = app_->get_config_ptr()->results();
    return "the config file " + (paths.empty() ? "" : paths.back());
  }

  [[noreturn]] void fail(const std::string& problem) const { throw Error(name() + ' ' + problem, kHowToWrite); }

  CLI::App* app_;
};

}  // namespace

void add_config_option(CLI::App& app) {
  app.set_config("--config", "", "Read options from this TOML file")->type_name("FILE");
  app.config_formatter(std::make_shared<ConfigReader>(app));
}

}  // namespace pipefit::app
