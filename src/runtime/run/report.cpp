#include "pipefit/runtime/report.h"

#include <fmt/format.h>

#include <algorithm>

#include "output/json.h"
#include "output/profile_text.h"
#include "pipefit/core/text.h"

namespace pipefit {
namespace {

double prediction_error(const StageReport& stage) {
  return share_of(stage.predicted_peak - stage.measured_peak, stage.measured_peak);
}

Table stage_table(const RunReport& report) {
  Table table{.columns = {{"stage", "stage"},
                          {"layer_from", "from"},
                          {"layer_to", "to"},
                          {"predicted_peak", "predicted"},
                          {"measured_peak", "measured"},
                          {"error", "error"},
                          {"queued_peak", "queued"},
                          {"busy_seconds", "busy"},
                          {"", "of the run"}}};
  const bool resident =
      std::ranges::all_of(report.stages, [](const auto& stage) { return stage.resident.has_value(); });
  if (resident) {
    table.columns.push_back({"resident_growth", "resident growth"});
    table.columns.push_back({"resident_peak", "resident peak"});
  }
  for (const StageReport& stage : report.stages) {
    std::vector<Cell> row = {count_cell(table.rows.size()),
                             stage.layer_from,
                             stage.layer_to,
                             cell::Size{stage.predicted_peak},
                             cell::Size{stage.measured_peak},
                             cell::Share{prediction_error(stage)},
                             cell::Size{stage.queued_peak},
                             cell::Quantity{stage.busy_seconds, "s"},
                             cell::Share{report.seconds > 0 ? stage.busy_seconds / report.seconds : 0}};
    if (resident) {
      row.emplace_back(cell::Size{stage.resident->peak - stage.resident->before});
      row.emplace_back(cell::Size{stage.resident->peak});
    }
    table.rows.push_back(std::move(row));
  }
  return table;
}

std::string closing_line(const RunReport& report) {
  const std::string time = cell_text(cell::Quantity{report.seconds, "s"});
  const std::string batches =
      fmt::format("{} micro-batch{}", report.micro_batches, report.micro_batches == 1 ? "" : "es");
  if (!report.losses) return fmt::format("{} in {}", batches, time);
  std::string line = fmt::format("{} of {} in {}", count_of(std::ssize(*report.losses), "step"), batches, time);
  if (!report.losses->empty()) {
    line += fmt::format("; the loss went from {:.6g} to {:.6g}", report.losses->front(), report.losses->back());
  }
  return line;
}

}  // namespace

std::string render(const RunReport& report, const Profile& profile, const Style& style) {
  const Table table = stage_table(report);
  if (style.format == Format::json) {
    Json document = json_document();
    document["fits"] = report.fits;
    document["stages"] = rows_json(table);
    document["seconds"] = report.seconds;
    document["micro_batches"] = report.micro_batches;
    if (report.losses) document["losses"] = *report.losses;
    add_provenance(document, profile, report.notes);
    return json_text(document);
  }
  const std::string notes = notes_text(profile, report.notes, style);
  if (style.format != Format::table) return render(table, style);
  return fmt::format("{}\n\n{}\n{}\n{}{}", paint(profile_title(profile), Tone::strong, style), render(table, style),
                     closing_line(report), report.fits ? "" : paint("does not fit", Tone::bad, style) + '\n', notes);
}

}  // namespace pipefit
