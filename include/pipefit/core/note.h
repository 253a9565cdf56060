#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace pipefit {

struct NoteValue;

/// Something to tell the user, before it is put in words: {"fits_on_more_devices", {6, capacity}}.
struct Note {
  std::string code;  ///< A key of a file in data/messages.
  std::vector<NoteValue> values;
  bool operator==(const Note& other) const;
};

struct NoteValue {
  // NOLINTBEGIN(*-explicit-constructor)
  NoteValue(std::integral auto number) : value(static_cast<std::int64_t>(number)) {}
  NoteValue(double number) : value(number) {}
  NoteValue(const std::convertible_to<std::string_view> auto& text) : value(std::string(text)) {}
  NoteValue(Note clause) : value(std::move(clause)) {}
  // NOLINTEND(*-explicit-constructor)

  std::variant<std::int64_t, double, std::string, Note> value;
  bool operator==(const NoteValue&) const = default;
};

inline bool Note::operator==(const Note& other) const = default;

/// The note as the command line words it.
std::string in_words(const Note& note);

/// `worded`, then `coded` in words.
std::vector<std::string> in_words(std::vector<std::string> worded, const std::vector<Note>& coded);

}  // namespace pipefit
