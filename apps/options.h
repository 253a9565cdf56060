#pragma once

#include <CLI/CLI.hpp>
#include <initializer_list>
#include <string>
#include <string_view>

#include "deployment/request.h"
#include "pipefit/output/table.h"

// The options that several commands share. Each add_ function keeps a reference to its target, which must outlive the
// parse: hold it in a std::shared_ptr that the command's Action captures.

namespace pipefit::app {

struct ModelOptions {
  std::string path;
  Request request;
};

struct OutputOptions {
  Format format = Format::table;
  std::string path;  ///< Empty, or "-", for standard output.
};

/// Adds one of the options of a deployment, which deployment/options.cpp declares.
CLI::Option* add_option(CLI::App& command, Request& request, std::string_view name);

/// The options that size a model and name its layers.
void add_sizing_options(CLI::App& command, Request& request);

/// INPUT, and those.
void add_model_options(CLI::App& command, ModelOptions& options);

/// --devices, --memory, --plan and the rest, for every command that needs a plan.
void add_plan_options(CLI::App& command, Request& request);

/// --format and -o.
void add_output_options(CLI::App& command, OutputOptions& options);
void add_format_option(CLI::App& command, Format& format);
/// A required -o, for a command that writes one kind of file. `type` is for the help, such as "FILE.html".
void add_file_option(CLI::App& command, OutputOptions& options, const std::string& type);

/// Ends the command's --help with these command lines, each given without "pipefit".
void add_examples(CLI::App& command, std::initializer_list<std::string_view> examples);

/// Colour and the terminal's width apply only to a table that goes to a terminal.
Style style_of(const OutputOptions& options);

/// Writes a whole result: to a file atomically, or to standard output, where a closed pipe is no error. On a
/// terminal, names are escaped in every format.
void write_output(const OutputOptions& options, std::string_view bytes);

/// Declares the file of -o, so that reading it is refused.
void declare_output_option(const std::string& path);

}  // namespace pipefit::app
