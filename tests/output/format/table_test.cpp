#include "pipefit/output/table.h"

#include <doctest/doctest.h>

#include <string>

#include "output/json.h"

namespace pipefit {
namespace {

Table fruit_table() {
  return {.columns = {{"name", "name"}, {"bytes", "size"}, {"", "fill"}, {"exact", ""}},
          .rows = {{std::string("pear"), cell::Size{1536}, cell::Fill{0.5}, true},
                   {std::string("pineapple"), cell::Size{7}, cell::Fill{1.25}, false}}};
}

std::string one_name_as(Format format, const std::string& name) {
  const std::string text = render({.columns = {{"n", "n"}}, .rows = {{name}}}, {.format = format});
  return text.substr(2, text.size() - 3);
}

TEST_CASE("a table for people has aligned columns, units and fill bars") {
  CHECK(render(fruit_table(), {}) ==
        "name           size  fill\n"
        "pear       1.50 KiB  ██████████░░░░░░░░░░  50%\n"
        "pineapple       7 B  ████████████████████ 125% over\n");
}

TEST_CASE("CSV, TSV and JSON have plain numbers and only the columns with keys") {
  CHECK(render(fruit_table(), {.format = Format::csv}) == "name,bytes,exact\npear,1536,true\npineapple,7,false\n");
  CHECK(render(fruit_table(), {.format = Format::tsv}) ==
        "name\tbytes\texact\npear\t1536\ttrue\npineapple\t7\tfalse\n");
  CHECK(Json::parse(render(fruit_table(), {.format = Format::json})) == Json::parse(R"({"version": 1, "rows": [
      {"name": "pear", "bytes": 1536, "exact": true}, {"name": "pineapple", "bytes": 7, "exact": false}]})"));
  CHECK(Json::parse(render({.columns = {{"name"}}}, {.format = Format::json}))["rows"] == Json::array());
}

TEST_CASE("colour appears only when the style allows it") {
  CHECK(render(fruit_table(), {}).find('\x1b') == std::string::npos);
  CHECK(render(fruit_table(), {.colour = true}).find("\x1b[31m█") != std::string::npos);
}

TEST_CASE("a name stays text in a spreadsheet, and a negative number stays a number") {
  for (const Format format : {Format::csv, Format::tsv}) {
    for (const std::string name : {"=1+1", "+1", "-1", "@SUM(A1)", " =1"})
      CHECK(one_name_as(format, name) == "'" + name);
    CHECK(render({.columns = {{"n"}}, .rows = {{cell::SizeChange{-5}}}}, {.format = format}) == "n\n-5\n");
  }
  CHECK(one_name_as(Format::csv, "a;=1") == "\"a;=1\"");
}

TEST_CASE("separators, quotes and line ends in a name do not break a row") {
  CHECK(one_name_as(Format::csv, "a,\"b\"\nc") == "\"a,\"\"b\"\"\nc\"");
  CHECK(one_name_as(Format::tsv, "a\tb\nc") == "a\\x09b\\x0ac");
}

TEST_CASE("a name cannot steer the terminal") {
  CHECK(one_name_as(Format::table, "a\x1b[2Jb") == "a\\x1b[2Jb");
  CHECK(one_name_as(Format::table, "\xc2\x9b") == "\\xc2\\x9b");
  CHECK(one_name_as(Format::table, "caf\xe9") == "caf\\xe9");
  CHECK(one_name_as(Format::table, "café 層") == "café 層");
}

TEST_CASE("wide characters keep the columns aligned") {
  const Table table{.columns = {{"", "a"}, {"", "b"}}, .rows = {{std::string("層層"), true}, {std::string("é"), true}}};
  CHECK(render(table, {}) == "a     b\n層層  yes\né     yes\n");
}

TEST_CASE("long names lose their start to fit the terminal") {
  const Table table{.columns = {{"", "name"}, {"", "size"}}, .rows = {{std::string(50, 'x') + "/end", cell::Size{1}}}};
  CHECK(render(table, {.width = 26}) == "name                  size\n…xxxxxxxxxxxxxxx/end   1 B\n");
}

TEST_CASE("JSON stays valid when a name is not UTF-8") {
  const std::string text = render({.columns = {{"n"}}, .rows = {{std::string("caf\xe9")}}}, {.format = Format::json});
  CHECK(Json::parse(text)["rows"][0]["n"] == "caf\xef\xbf\xbd");
}

TEST_CASE("quantities get three digits and a prefix") {
  CHECK(cell_text(cell::Quantity{0.00125, "s"}) == "1.25 ms");
  CHECK(cell_text(cell::Quantity{1270, "ms"}) == "1.27 s");
  CHECK(cell_text(cell::Quantity{4000, "s"}) == "4000 s");
  CHECK(cell_text(cell::Quantity{999'600, ""}) == "1.00 M");
  CHECK(cell_text(cell::Quantity{12, ""}) == "12");
}

}  // namespace
}  // namespace pipefit
