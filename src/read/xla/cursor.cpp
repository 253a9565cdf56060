#include "read/xla/cursor.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "pipefit/core/text.h"
#include "read/xla/malformed.h"
#include "read/xla/shape.h"

namespace pipefit::xla {
namespace {

using CharacterSet = std::array<bool, 256>;

constexpr CharacterSet character_set(std::string_view members) {
  CharacterSet set{};
  for (const char member : members) {
    set[static_cast<unsigned char>(member)] = true;
  }
  return set;
}

constexpr CharacterSet kNameCharacters =
    character_set("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
constexpr CharacterSet kPunctuation = character_set("{}[]()\",\n");

bool contains(const CharacterSet& set, char c) { return set[static_cast<unsigned char>(c)]; }

}  // namespace

Cursor::Cursor(std::string_view text) : text_(without_byte_order_mark(text)) {}

char Cursor::peek_past_blanks() {
  while (position_ < text_.size()) {
    const char c = text_[position_];
    if (c == ' ' || c == '\t' || c == '\r') {
      ++position_;
    } else if (c == '/' && rest().starts_with("/*")) {
      const std::size_t close = text_.find("*/", position_ + 2);
      position_ = close == std::string_view::npos ? text_.size() : close + 2;
    } else if (c == '/' && rest().starts_with("//")) {
      position_ = std::min(text_.find('\n', position_), text_.size());
    } else {
      return c;
    }
  }
  return '\0';
}

bool Cursor::take(std::string_view wanted) {
  const bool found = peek() == wanted.front() && rest().starts_with(wanted);
  position_ += found ? wanted.size() : 0;
  return found;
}

void Cursor::expect(char wanted) {
  if (!take(wanted)) {
    fail(wanted == '\n' ? "the end of the line" : fmt::format("'{}'", wanted));
  }
}

void Cursor::expect(std::string_view wanted) {
  if (!take(wanted)) {
    fail(fmt::format("'{}'", wanted));
  }
}

std::string_view Cursor::name() {
  take('%');
  const std::size_t start = position_;
  std::size_t end = start;
  while (end < text_.size() && contains(kNameCharacters, text_[end])) {
    ++end;
  }
  if (end == start) {
    fail("a name");
  }
  position_ = end;
  return text_.substr(start, end - start);
}

std::int64_t Cursor::integer() {
  std::int64_t value = 0;
  if (peek() == '\0') {
    fail("a number");
  }
  const auto [end, error] = std::from_chars(&text_[position_], text_.end(), value);
  if (error != std::errc{}) {
    fail(error == std::errc::result_out_of_range ? "a number that fits in 64 bits" : "a number");
  }
  position_ = static_cast<std::size_t>(end - text_.data());
  return value;
}

std::vector<std::int64_t> Cursor::integers() {
  std::vector<std::int64_t> values;
  if (const char c = peek(); c == '-' || (c >= '0' && c <= '9')) {
    values.push_back(integer());
    while (take(',')) {
      values.push_back(integer());
    }
  }
  return values;
}

std::vector<std::int64_t> Cursor::braced_integers() {
  expect('{');
  std::vector<std::int64_t> values = integers();
  expect('}');
  return values;
}

std::string_view Cursor::quoted() {
  expect('"');
  const std::size_t start = position_;
  while (true) {
    const std::size_t quote = text_.find('"', position_);
    if (quote == std::string_view::npos) {
      position_ = text_.size();
      fail("the end of a string");
    }
    position_ = quote + 1;
    const std::size_t backslashes = quote - 1 - text_.find_last_not_of('\\', quote - 1);
    if (backslashes % 2 == 0) {
      return text_.substr(start, quote - start);
    }
  }
}

std::string_view Cursor::value() {
  const std::size_t start = position_;
  int depth = 0;
  while (true) {
    const auto* next = std::ranges::find_if(rest(), [](char c) { return contains(kPunctuation, c); });
    position_ = static_cast<std::size_t>(next - text_.data());
    if (position_ == text_.size()) {
      break;
    }
    const char c = *next;
    if (c == '"') {
      quoted();
      continue;
    }
    if (c == '{' || c == '[' || c == '(') {
      if (++depth > kMaxNesting) {
        throw Malformed(fmt::format("brackets nest more than {} deep", kMaxNesting));
      }
    } else if (depth == 0) {
      break;
    } else if (c != ',' && c != '\n') {
      --depth;
    }
    ++position_;
  }
  if (depth > 0) {
    fail("a closing bracket");
  }
  return text_.substr(start, position_ - start);
}

std::string_view Cursor::rest_of_line() {
  const std::string_view line = rest().substr(0, rest().find('\n'));
  position_ = std::min(position_ + line.size() + 1, text_.size());
  return line;
}

void Cursor::skip_empty_lines() {
  while (take('\n')) {
  }
}

std::size_t Cursor::line() const {
  // At the very end, the last line that has text is the one to look at.
  const std::size_t end = position_ == text_.size() && position_ > 0 ? position_ - 1 : position_;
  return 1 + static_cast<std::size_t>(std::ranges::count(text_.substr(0, end), '\n'));
}

void Cursor::fail(std::string_view expected) const {
  if (rest().find('\n') == std::string_view::npos && rest().size() < 16) {
    throw CutOff(fmt::format("the file is cut off: it ends where {} should follow", expected));
  }
  std::string found(rest().substr(0, std::min<std::size_t>(rest().find_first_of("\r\n"), 24)));
  std::ranges::replace_if(found, [](char c) { return c < ' ' || c > '~'; }, '?');
  throw Malformed(found.empty() ? fmt::format("expected {} before the end of the line", expected)
                                : fmt::format("expected {} at '{}'", expected, found));
}

}  // namespace pipefit::xla
