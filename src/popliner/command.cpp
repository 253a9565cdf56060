#include "pipefit/popliner/command.h"

#include <fmt/format.h>

#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

#include "core/failure.h"
#include "pipefit/core/file.h"
#include "pipefit/core/log.h"
#include "pipefit/popliner/analysis.h"
#include "pipefit/profile/saved.h"
#include "read/parsed_model.h"

namespace pipefit::popliner {
namespace {

/// Since protocol 2 a pickle starts with its PROTO opcode and a version.
bool is_pickle(std::string_view bytes) {
  return bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

Profile load_saved(const Arguments& arguments) {
  if (!arguments.save_to_file.empty()) throw failure("popliner_save_and_load");
  if (!arguments.debug.empty()) throw failure("popliner_load_with_debug");
  if (is_pickle(MappedFile(arguments.profile).bytes())) {
    throw failure("popliner_pickle", {arguments.profile});
  }
  return load_profile(arguments.profile);
}

Profile load_report(const Arguments& arguments) {
  if (arguments.debug.empty()) {
    throw failure("popliner_needs_debug");
  }
  for (const std::string* input : {&arguments.profile, &arguments.debug}) {
    if (std::error_code ignored; std::filesystem::equivalent(*input, arguments.save_to_file, ignored)) {
      throw failure("popliner_overwrites_input", {*input});
    }
  }
  return with_stored_traits(parse_poplar(arguments.profile, arguments.debug));
}

void log_solution(const OperationList& list, const Solution& solution, std::int64_t devices) {
  if (!solution.proportion) {
    log_warning("FAILURE: the model does not fit; the stages of the last attempt are printed");
    return;
  }
  std::string layout;
  for (const Split& split : solution.splits) {
    if (!layout.empty()) layout += " |";
    for (std::size_t layer = split.first_layer; layer <= split.last_layer; ++layer) {
      layout += ' ' + layer_text(list.layers[layer]);
    }
  }
  log_info(fmt::format("SUCCESS: [{} ]", layout));
  if (std::cmp_not_equal(solution.splits.size(), devices)) {
    log_warning(fmt::format("the split uses {} of the {} IPUs", solution.splits.size(), devices));
  }
}

}  // namespace

std::string run(const Arguments& arguments) {
  const Profile profile = arguments.load_from_file ? load_saved(arguments) : load_report(arguments);
  Analysis analysis(profile, arguments.rules);
  if (!arguments.save_to_file.empty()) save_profile(profile, arguments.save_to_file);

  std::string text;
  if (arguments.operation_breakdown) text += analysis.operation_breakdown(arguments.delimiter);
  if (arguments.layer_breakdown) text += analysis.layer_breakdown(arguments.delimiter);
  if (arguments.memory_totals) text += analysis.memory_totals(arguments.delimiter);
  if (arguments.memory_affinity) text += analysis.memory_affinity();
  if (arguments.interlayer_communication) text += analysis.interlayer_communication();
  if (arguments.solve) {
    const Solution solution = analysis.solve(arguments.num_ipus, arguments.mem_per_tile);
    text += analysis.splits_json(solution);
    log_solution(analysis.list(), solution, arguments.num_ipus);
  }
  return text;
}

}  // namespace pipefit::popliner
