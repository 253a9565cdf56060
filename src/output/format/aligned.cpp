#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/nowide/utf/utf.hpp>
#include <string>
#include <vector>

#include "output/format/cells.h"
#include "pipefit/core/text.h"

namespace pipefit {
namespace {

constexpr std::size_t kColumnGap = 2;
constexpr std::size_t kNarrowestName = 16;

bool is_plain_ascii(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

/// Terminal cells, which fmt knows for wide characters: it pads by them, and no character has more cells than bytes.
std::size_t display_width(std::string_view text) {
  if (is_plain_ascii(text)) return text.size();
  return (2 * text.size()) - fmt::formatted_size("{:<{}}", text, text.size());
}

/// Drops the start, since the end of a path says most.
std::string shortened(std::string_view text, std::size_t width) {
  if (display_width(text) <= width) return std::string(text);
  text.remove_prefix(text.size() - std::min(text.size(), width - 1));
  while (!text.empty() && boost::nowide::utf::utf_traits<char>::is_trail(text.front())) text.remove_prefix(1);
  return fmt::format("…{}", text);
}

struct LaidOutColumn {
  std::size_t index = 0;
  std::vector<std::string> texts;  ///< The heading, then the rows.
  std::size_t width = 0;
  bool right_aligned = false;
  bool has_names = false;
};

LaidOutColumn lay_out_column(const Table& table, std::size_t index) {
  LaidOutColumn column{.index = index, .texts = {printable(table.columns[index].title)}};
  for (const auto& row : table.rows) {
    const Cell& cell = row.at(index);
    column.texts.push_back(printable(cell_text(cell)));
    column.right_aligned = column.right_aligned || is_right_aligned(cell);
    column.has_names = column.has_names || std::holds_alternative<std::string>(cell);
  }
  for (const std::string& text : column.texts) column.width = std::max(column.width, display_width(text));
  return column;
}

/// Narrows the widest columns of names until the table fits, or they are too narrow to read.
void fit_columns(std::vector<LaidOutColumn>& columns, std::size_t limit) {
  std::size_t total = 0;
  for (LaidOutColumn& column : columns) {
    if (column.has_names) column.width = std::min(column.width, std::max(limit, kNarrowestName));
    total += column.width + kColumnGap;
  }
  const auto room = [](const LaidOutColumn& column) { return column.has_names ? column.width : 0; };
  for (; total > limit + kColumnGap; --total) {
    LaidOutColumn& widest = *std::ranges::max_element(columns, {}, room);
    if (room(widest) <= kNarrowestName) return;
    --widest.width;
  }
}

std::string with_tone(std::string text, Tone tone, const Style& style) {
  constexpr std::array kCodes = {0, 1, 2, 32, 33, 31};
  if (!style.colour || tone == Tone::plain || trim(text).empty()) return text;
  return fmt::format("\x1b[{}m{}\x1b[0m", kCodes.at(static_cast<std::size_t>(tone)), text);
}

}  // namespace

std::string paint(std::string_view text, Tone tone, const Style& style) {
  return with_tone(printable(text), tone, style);
}

std::string aligned_table(const Table& table, const Style& style) {
  std::vector<LaidOutColumn> columns;
  for (std::size_t index = 0; index < table.columns.size(); ++index) {
    if (!table.columns[index].title.empty()) columns.push_back(lay_out_column(table, index));
  }
  if (style.width > 0) fit_columns(columns, style.width);
  std::string text;
  for (std::size_t line = 0; line <= table.rows.size(); ++line) {
    const std::size_t start = text.size();
    for (const LaidOutColumn& column : columns) {
      std::string content = shortened(column.texts[line], column.width);
      const std::size_t padding = column.width - display_width(content);
      const Tone tone = line == 0 ? Tone::strong : tone_of(table.rows[line - 1][column.index]);
      text.append(column.right_aligned ? padding : 0, ' ');
      text += with_tone(std::move(content), tone, style);
      text.append((column.right_aligned ? 0 : padding) + kColumnGap, ' ');
    }
    while (text.size() > start && text.back() == ' ') text.pop_back();
    if (line > 0 || text.size() > start) text += '\n';
  }
  return text;
}

}  // namespace pipefit
