#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "pipefit/deployment.h"

namespace pipefit {

enum class OptionGroup : std::uint8_t { model, checkpoints, devices, plan, training };

/// The files that keep an option.
enum class SavedIn : std::uint8_t { nothing, plan, plan_and_profile };

/// How an option meets its field of a Deployment.
struct Binding {
  std::function<void(Deployment&, std::string_view name, std::string_view text)> parse;
  std::function<std::string(const Deployment&)> text;  ///< As `parse` takes it; empty if it was not given.
  std::function<const void*(const Deployment&)> field;
  std::function<void(Deployment&)> clear;
  bool keeps_spelling = false;  ///< It is saved as it was typed, so that "24GB" stays readable.
};

/// All that the command line, config files and saved files know of one option.
struct Option {
  std::string_view name;
  OptionGroup group;
  std::string_view value_name;  ///< Empty for a flag.
  std::string help;
  Binding binding;
  SavedIn saved_in = SavedIn::plan;
};

/// In the order of the help.
std::span<const Option> options();

/// Whether an option or dimension that is given as `text` sets the same quantity as another one, which a saved plan or
/// a config file has stored. That one is then left out.
bool supersedes(std::string_view given, std::string_view text, std::string_view stored);

/// Throws if there is none.
const Option& find_option(std::string_view name);

}  // namespace pipefit
