#include "options.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <system_error>
#include <vector>

#include "core/command_files.h"
#include "core/escape.h"
#include "pipefit/core/error.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"

namespace pipefit::app {
namespace {

void add_groups(CLI::App& command, Request& request, std::initializer_list<OptionGroup> groups) {
  for (const Option& option : options()) {
    if (std::ranges::count(groups, option.group) > 0) add_option(command, request, option.name);
  }
}

std::optional<Format> find_format(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames = {"table", "csv", "tsv", "json"};
  const auto* const found = std::ranges::find(kNames, to_lower(name));
  return found == kNames.end() ? std::nullopt : std::optional(static_cast<Format>(found - kNames.begin()));
}

bool is_standard_output(const std::string& path) { return path.empty() || path == "-" || path == "/dev/stdout"; }

bool goes_to_terminal(const std::string& path) {
  std::error_code ignored;
  return is_standard_output(path) ? ::isatty(STDOUT_FILENO) != 0 : std::filesystem::is_character_file(path, ignored);
}

std::string_view environment_value(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

CLI::Option* add_option(CLI::App& command, Request& request, std::string_view name) {
  constexpr std::array kGroups = {"Model", "Checkpoints", "Devices", "Plan", "Training"};
  const Option& option = find_option(name);
  const std::string flag = fmt::format("--{}", name);
  const auto set = [&request, name = option.name](const std::string& text) { request.set(name, text); };
  CLI::Option* added = nullptr;
  if (option.value_name.empty()) {
    added =
        command.add_flag_function(flag, [set](std::int64_t count) { set(count > 0 ? "true" : "false"); }, option.help);
  } else if (option.value_name == "NAME=VALUE") {
    const auto set_each = [set](const std::vector<std::string>& texts) { std::ranges::for_each(texts, set); };
    added = command.add_option_function<std::vector<std::string>>(flag, set_each, option.help);
    added->delimiter(',')->allow_extra_args(false);
  } else {
    added = command.add_option_function<std::string>(flag, set, option.help);
  }
  if (!option.value_name.empty()) added->type_name(std::string(option.value_name));
  return added->group(kGroups.at(static_cast<std::size_t>(option.group)));
}

void add_sizing_options(CLI::App& command, Request& request) {
  add_groups(command, request, {OptionGroup::model, OptionGroup::checkpoints});
}

void add_model_options(CLI::App& command, ModelOptions& options) {
  command.add_option("INPUT", options.path, "A model or profile: a file, a folder, or - for standard input")
      ->type_name("")
      ->required();
  add_sizing_options(command, options.request);
}

void add_plan_options(CLI::App& command, Request& request) {
  add_groups(command, request, {OptionGroup::devices, OptionGroup::plan, OptionGroup::training});
}

void add_output_options(CLI::App& command, OutputOptions& options) {
  const auto set_path = [&options](const std::string& path) {
    options.path = path;
    const std::string extension = std::filesystem::path(path).extension().string();
    if (!extension.empty()) options.format = find_format(extension.substr(1)).value_or(options.format);
  };
  // Options take effect in the order in which they are added, so --format overrides the extension.
  command
      .add_option_function<std::string>("-o,--output", set_path,
                                        "Write to this file; .csv, .tsv or .json sets the format")
      ->type_name("FILE")
      ->group("Output");
  add_format_option(command, options.format);
}

void add_file_option(CLI::App& command, OutputOptions& options, const std::string& type) {
  command.add_option("-o,--output", options.path, "The file to write")->type_name(type)->required()->group("Output");
  // It changes nothing here, but lets a script pass the same options to every command.
  add_format_option(command, options.format);
  command.get_option("--format")->group("");
}

void add_format_option(CLI::App& command, Format& format) {
  const auto set = [&format](const std::string& text) {
    const std::optional<Format> found = find_format(text);
    if (!found) throw Error(fmt::format("'{}' is not a format", text), "use table, csv, tsv or json");
    format = *found;
  };
  command.add_option_function<std::string>("--format", set, "table (default), csv, tsv or json")
      ->type_name("FORMAT")
      ->group("Output");
}

void add_examples(CLI::App& command, std::initializer_list<std::string_view> examples) {
  std::string text = "Examples:";
  for (const std::string_view example : examples) text += fmt::format("\n  pipefit {}", example);
  command.footer(text);
}

Style style_of(const OutputOptions& options) {
  Style style{.format = options.format};
  if (options.format != Format::table || !is_standard_output(options.path) || ::isatty(STDOUT_FILENO) == 0)
    return style;
  style.colour = environment_value("NO_COLOR").empty() && environment_value("TERM") != "dumb";
  if (winsize window{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0) style.width = window.ws_col;
  return style;
}

void write_output(const OutputOptions& options, std::string_view bytes) {
  std::string shown;
  // A table has escaped its names already, and has colours of its own.
  if (options.format != Format::table && goes_to_terminal(options.path)) {
    shown = escaped(bytes, options.format == Format::json ? Escape::json : Escape::lines);
    bytes = shown;
  }
  if (!is_standard_output(options.path)) {
    write_file(options.path, bytes);
    return;
  }
  if (std::fwrite(bytes.data(), 1, bytes.size(), stdout) == bytes.size() && std::fflush(stdout) == 0) return;
  if (errno == EPIPE) return;
  throw Error("cannot write to standard output: " + std::generic_category().message(errno),
              "check that its destination has free space");
}

void declare_output_option(const std::string& path) {
  if (!is_standard_output(path)) declare_output(path);
}

}  // namespace pipefit::app
