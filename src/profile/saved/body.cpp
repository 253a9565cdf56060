#include "profile/saved/body.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "pipefit/core/error.h"
#include "profile/saved/columns.h"
#include "profile/saved/pfit.pb.h"

namespace pipefit {
namespace {

/// Strings are stored once and copied for each use, so a small file could otherwise ask for any amount of memory.
constexpr std::size_t kMostTextBytes = std::size_t{4} << 30U;

struct SettingsRow {
  Settings settings;
};

void list_columns(std::type_identity<SettingsRow> /*row*/, auto column) { column("settings", &SettingsRow::settings); }

auto& field_of(auto& row, auto member) { return row.*member; }
auto& field_of(auto& row, auto part, auto member) { return row.*part.*member; }

class BodyWriter {
 public:
  template <typename Row>
  void add_table(const char* name, std::span<const Row> rows) {
    pfit::Table& table = *body_.add_tables();
    table.set_name(name);
    table.set_rows(static_cast<std::uint32_t>(rows.size()));
    list_columns(std::type_identity<Row>{}, [&](const char* column_name, auto... path) {
      column_ = table.add_columns();
      column_->set_name(column_name);
      for (const Row& row : rows) put(field_of(row, path...));
    });
  }

  [[nodiscard]] std::string bytes() const {
    if (body_.ByteSizeLong() > static_cast<std::size_t>(std::numeric_limits<int>::max())) {
      throw Error("the profile is above the limit of 2 GiB for a saved one", "use the original files instead");
    }
    return body_.SerializeAsString();
  }

 private:
  template <typename Value>
  void put(const Value& value) {
    if constexpr (std::is_same_v<Value, double>) {
      column_->add_reals(value);
    } else if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      column_->add_integers(static_cast<std::int64_t>(value));
    } else if constexpr (std::is_same_v<Value, std::string>) {
      const auto [entry, is_new] = string_index_.try_emplace(value, body_.strings_size());
      if (is_new) body_.add_strings(value);
      put(entry->second);
    } else if constexpr (requires { value.valid(); }) {
      put(value.valid() ? std::int64_t{value.index()} + 1 : 0);
    } else if constexpr (requires { value.has_value(); }) {
      put(value.has_value());
      if (value) put(*value);
    } else if constexpr (requires { value.second; }) {
      put(value.first);
      put(value.second);
    } else if constexpr (requires { members_of(value); }) {
      std::apply([this](const auto&... member) { (this->put(member), ...); }, members_of(value));
    } else {
      put(value.size());
      for (const auto& element : value) put(element);
    }
  }

  pfit::Body body_;
  pfit::Column* column_ = nullptr;
  std::unordered_map<std::string_view, int> string_index_;
};

class BodyReader {
 public:
  explicit BodyReader(std::string_view bytes) {
    if (!body_.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) throw Error("its tables do not parse");
  }

  [[nodiscard]] std::size_t row_count(const std::string& name) const {
    const pfit::Table& table = find_table(name);
    const auto has_every_row = [&](const pfit::Column& column) {
      return std::cmp_greater_equal(column.integers_size(), table.rows());
    };
    if (std::ranges::none_of(table.columns(), has_every_row)) throw Error("the table of " + name + " lacks rows");
    return table.rows();
  }

  template <typename Row>
  void read_table(const std::string& name, std::span<Row> rows) {
    const auto& columns = find_table(name).columns();
    list_columns(std::type_identity<Row>{}, [&](const char* column_name, auto... path) {
      const auto column = std::ranges::find(columns, column_name, &pfit::Column::name);
      if (column == columns.end()) return;
      place_ = name + '.' + column_name;
      integers_ = {column->integers().data(), static_cast<std::size_t>(column->integers_size())};
      reals_ = {column->reals().data(), static_cast<std::size_t>(column->reals_size())};
      for (Row& row : rows) take(field_of(row, path...));
      if (!integers_.empty() || !reals_.empty()) fail();
    });
  }

 private:
  [[noreturn]] void fail() const { throw Error("the column " + place_ + " is malformed"); }

  [[nodiscard]] const pfit::Table& find_table(const std::string& name) const {
    const auto table = std::ranges::find(body_.tables(), name, &pfit::Table::name);
    if (table == body_.tables().end()) throw Error("it has no table of " + name);
    return *table;
  }

  template <typename Number>
  Number next(std::span<const Number>& numbers) const {
    if (numbers.empty()) fail();
    const Number number = numbers.front();
    numbers = numbers.subspan(1);
    return number;
  }

  /// A number from 0 to below `limit`.
  std::size_t next_below(std::size_t limit) {
    const auto number = static_cast<std::size_t>(next(integers_));
    if (number >= limit) fail();
    return number;
  }

  template <typename Value>
  void take(Value& value) {
    if constexpr (std::is_same_v<Value, double>) {
      value = next(reals_);
    } else if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
      const std::int64_t number = next(integers_);
      value = static_cast<Value>(number);
      if (static_cast<std::int64_t>(value) != number) fail();
    } else if constexpr (std::is_same_v<Value, std::string>) {
      value = body_.strings(static_cast<int>(next_below(static_cast<std::size_t>(body_.strings_size()))));
      text_bytes_ += value.size();
      if (text_bytes_ > kMostTextBytes) throw Error("its names are above the limit of 4 GiB");
    } else if constexpr (requires { value.valid(); }) {
      const std::size_t number = next_below(std::numeric_limits<std::uint32_t>::max());
      value = number == 0 ? Value() : Value(number - 1);
    } else if constexpr (requires { value.has_value(); }) {
      if (next_below(2) == 1) take(value.emplace());
    } else if constexpr (requires { members_of(value); }) {
      std::apply([this](auto&... member) { (this->take(member), ...); }, members_of(value));
    } else if constexpr (requires { typename Value::mapped_type; }) {
      for (std::size_t left = next_below(integers_.size()); left > 0; --left) {
        std::string key;
        take(key);
        take(value[key]);
      }
    } else {
      value.resize(next_below(integers_.size()));
      for (auto& element : value) take(element);
    }
  }

  pfit::Body body_;
  std::string place_;
  std::span<const std::int64_t> integers_;
  std::span<const double> reals_;
  std::size_t text_bytes_ = 0;
};

}  // namespace

std::string encode_body(const Profile& profile, const Settings& settings) {
  if (!profile.coded_notes.empty()) {  // A file keeps notes in words, which any release can print.
    Profile worded = profile;
    worded.notes = in_words(profile.notes, std::exchange(worded.coded_notes, {}));
    return encode_body(worded, settings);
  }
  const SettingsRow settings_row{settings};
  BodyWriter writer;
  writer.add_table("profile", std::span(&profile, 1));
  writer.add_table("settings", std::span(&settings_row, 1));
  list_tables(profile, [&](const char* name, const auto& rows) { writer.add_table(name, std::span(rows)); });
  return writer.bytes();
}

SavedProfile decode_body(std::string_view bytes) {
  BodyReader reader(bytes);
  Profile profile;
  SettingsRow settings_row;
  reader.read_table("profile", std::span(&profile, 1));
  reader.read_table("settings", std::span(&settings_row, 1));
  list_tables(profile, [&](const char* name, auto& rows) {
    rows.resize(reader.row_count(name));
    reader.read_table(name, std::span(rows));
  });
  return {std::move(profile), std::move(settings_row.settings)};
}

}  // namespace pipefit
