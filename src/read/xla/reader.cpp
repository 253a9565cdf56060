#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/failure.h"
#include "core/text_file.h"
#include "pipefit/core/file.h"
#include "pipefit/core/text.h"
#include "read/readers.h"
#include "read/xla/build_profile.h"
#include "read/xla/cursor.h"
#include "read/xla/dump_folder.h"
#include "read/xla/hlo_text.h"
#include "read/xla/malformed.h"

namespace pipefit::xla {
namespace {

constexpr const char* kHowToDump =
    "run the program with XLA_FLAGS=\"--xla_dump_to=DIR --xla_dump_hlo_as_text --xla_dump_hlo_as_proto\" and give "
    "pipefit that DIR";

/// A log this large is searched to its end, as the error comes last.
constexpr std::size_t kLogTailBytes = std::size_t{1} << 20;

bool opens_with(std::string_view text, std::string_view word) {
  Cursor in(text);
  in.skip_empty_lines();
  return in.take(word);
}

bool is_hlo_text(std::string_view head) { return opens_with(head, "HloModule "); }
bool is_assignment_text(std::string_view head) { return opens_with(head, "BufferAssignment:"); }

/// What `lowered.as_text()` gives before compilation.
bool is_stablehlo(std::string_view head) {
  const auto has = [head](std::string_view text) { return head.find(text) != std::string_view::npos; };
  return (opens_with(head, "module ") || opens_with(head, "#loc")) && (has("stablehlo.") || has("mhlo."));
}

bool mentions_out_of_memory(std::string_view text) {
  const auto has = [text](std::string_view words) { return text.find(words) != std::string_view::npos; };
  return has("Ran out of memory in memory space") || has("BufferAssignment OOM Debugging") ||
         has("Out of memory while trying to allocate") || has("ran out of memory trying to allocate") ||
         has("RESOURCE_EXHAUSTED") || has("Resource exhausted:");
}

bool is_out_of_memory_log(const Input& input) {
  if (input.head.find('\0') != std::string_view::npos) return false;
  if (mentions_out_of_memory(input.head)) return true;
  const MappedFile file(input.path);
  const std::string_view text = file.bytes();
  return mentions_out_of_memory(text.substr(text.size() - std::min(text.size(), kLogTailBytes)));
}

/// Runs `read`, and turns a fault in a dump into an error that names the file.
template <typename Read>
auto naming(const std::string& file, const Read& read) {
  try {
    return read();
  } catch (const Malformed& fault) {
    throw Error(fmt::format("{}: {}", file, fault.what()),
                fmt::format("copy the file again if it is incomplete, or {}", kHowToDump));
  }
}

/// One module of the input. Its size is found without building its profile where that is possible.
struct Candidate {
  std::string label;
  std::function<Bytes()> size;
  std::function<SizedModel()> read;
};

Candidate proto_candidate(std::string label, const std::string& file, const std::function<Compiled()>& parse) {
  const auto size = [=] {
    const Compiled compiled = parse();
    return compiled.assignment ? compiled.assignment->total() : *build_profile(compiled).profile.reported_peak;
  };
  return {.label = std::move(label),
          .size = [=] { return naming(file, size); },
          .read = [=] { return naming(file, [&] { return build_profile(parse()); }); }};
}

/// The parsers take lines that end in LF or CR LF.
std::string_view lines_of(const MappedFile& file, const std::string& name) {
  const std::string_view text = read_text(file.bytes(), {name, "a dump", kMaxBytes, kHowToDump});
  if (text.find('\n') == std::string_view::npos && trim(text).find('\r') != std::string_view::npos) {
    throw Error(name + " has lines that end in CR alone", "save it with LF or CR LF line ends");
  }
  return text;
}

/// The result refers to `text`, which is the file at `path`.
Assignment read_assignment(const MappedFile& text, const std::filesystem::path& path) {
  std::optional<MappedFile> values;
  if (const auto beside = values_beside(path)) values.emplace(*beside);
  return naming(path.string(),
                [&] { return parse_assignment_text(lines_of(text, path.string()), values ? values->bytes() : ""); });
}

SizedModel read_module_text(const MappedFile& text, const std::string& file,
                            const std::optional<std::filesystem::path>& assignment_path) {
  Compiled compiled{.module = naming(file, [&] { return parse_hlo_text(lines_of(text, file)); })};
  std::optional<MappedFile> assignment;
  if (assignment_path) {
    compiled.assignment = read_assignment(assignment.emplace(*assignment_path), *assignment_path);
    naming(assignment_path->string(),
           [&] { check_is_whole(*compiled.assignment, assignment->bytes(), compiled.module); });
  }
  return naming(file, [&] { return build_profile(compiled); });
}

Candidate text_candidate(std::string label, const std::string& file, const std::shared_ptr<MappedFile>& text,
                         const std::optional<std::filesystem::path>& assignment_path) {
  const auto read = [=] { return read_module_text(*text, file, assignment_path); };
  const auto size = [=] {
    if (!assignment_path) return *read().profile.reported_peak;
    const MappedFile assignment_text(*assignment_path);
    const Assignment assignment = read_assignment(assignment_text, *assignment_path);
    if (assignment.is_checked) return assignment.total();
    const Module module = naming(file, [&] { return parse_hlo_text(text->bytes()); });
    return naming(assignment_path->string(), [&] {
      check_is_whole(assignment, assignment_text.bytes(), module);
      return assignment.total();
    });
  };
  return {.label = std::move(label), .size = size, .read = read};
}

[[noreturn]] void refuse(const std::string& file, std::string_view bytes) {
  if (is_assignment_text(bytes)) {
    throw Error(file + " is a buffer assignment without its module",
                "put the module's after_optimizations.txt beside it, under the name that XLA gave it");
  }
  if (is_stablehlo(bytes)) {
    throw Error(file + " is StableHLO, which XLA has not compiled yet",
                fmt::format("save lowered.compile().as_text() instead, or {}", kHowToDump));
  }
  if (mentions_out_of_memory(bytes)) {
    throw Error(file + " is the log of an out-of-memory error, which does not hold the program", kHowToDump);
  }
  throw Error(file + " is empty, damaged or not an XLA module", kHowToDump);
}

/// The modules of one file: only a trace has several.
std::vector<Candidate> candidates_in(const std::filesystem::path& path, const std::string& label,
                                     const std::string& file) {
  const auto mapped = std::make_shared<MappedFile>(path);
  const std::string_view bytes = mapped->bytes();
  if (is_hlo_text(bytes)) return {text_candidate(label, file, mapped, assignment_beside(path))};
  if (const auto module = is_assignment_text(bytes) ? module_beside(path) : std::nullopt) {
    return candidates_in(*module, label, module->string());
  }
  const ProtoKind kind = sniff_proto(bytes);
  if (kind == ProtoKind::kNotXla) refuse(file, bytes);
  if (kind != ProtoKind::kTrace) {
    return {proto_candidate(label, file, [mapped] { return parse_hlo_proto(mapped->bytes()); })};
  }
  std::vector<Candidate> candidates;
  for (TracedModule& traced : naming(file, [&] { return modules_of_trace(bytes); })) {
    const auto proto = std::make_shared<std::string>(std::move(traced.hlo_proto));
    candidates.push_back(proto_candidate(traced.name, file, [proto] { return parse_hlo_proto(*proto); }));
  }
  if (candidates.empty()) throw Error(file + " is a profiler's trace with no HLO modules in it", kHowToDump);
  return candidates;
}

/// Gives `use` the module from each of its files in turn, with notes on those that failed. If all do, the error is
/// that of the first.
template <typename Use>
auto from_first_readable(const DumpFiles& dump, const Use& use) {
  std::vector<Error> errors;
  for (const std::filesystem::path& path : dump.paths) {
    std::vector<Note> notes;
    notes.reserve(errors.size());
    for (const Error& error : errors) notes.push_back({"read_other_file", {path.filename().string(), error.what()}});
    try {
      return use(candidates_in(path, dump.label, path.string()).front(), notes);
    } catch (const Error& error) {
      errors.push_back(error);
    }
  }
  throw Error(errors.front());
}

std::vector<Candidate> candidates_in(const DumpFiles& dump) {
  if (dump.paths.size() == 1) return candidates_in(dump.paths.front(), dump.label, dump.paths.front().string());
  const auto size = [](const Candidate& each, const std::vector<Note>& /*notes*/) { return each.size(); };
  const auto read = [](const Candidate& each, const std::vector<Note>& notes) {
    SizedModel model = each.read();
    model.profile.coded_notes.insert(model.profile.coded_notes.begin(), notes.begin(), notes.end());
    return model;
  };
  return {{.label = dump.label,
           .size = [=] { return from_first_readable(dump, size); },
           .read = [=] { return from_first_readable(dump, read); }}};
}

/// A whole label, or else the modules that have `wanted` as their name or number, or else as a part of their label.
std::vector<const Candidate*> matching(const std::vector<Candidate>& candidates, const std::string& wanted) {
  const auto is_named = [&](const Candidate& each) {
    const std::string_view label = each.label;
    const std::string_view first = label.substr(0, label.find_first_of(".("));
    const std::optional<std::int64_t> number = parse_integer(first.substr(first.find('_') + 1));
    return first == wanted || label.ends_with("." + wanted) || label.ends_with("(" + wanted + ")") ||
           (number && number == parse_integer(wanted));
  };
  const std::function<bool(const Candidate&)> tests[] = {
      [&](const Candidate& each) { return each.label == wanted; }, is_named,
      [&](const Candidate& each) { return each.label.find(wanted) != std::string::npos; }};
  std::vector<const Candidate*> found;
  for (const auto& test : tests) {
    for (const Candidate& each : candidates) {
      if (wanted.empty() || test(each)) found.push_back(&each);
    }
    if (!found.empty()) break;
  }
  return found;
}

SizedModel read_largest(const std::vector<Candidate>& candidates, const std::string& file, const std::string& wanted) {
  const std::vector<const Candidate*> found = matching(candidates, wanted);
  if (found.empty()) {
    std::vector<std::string> labels(candidates.size());
    std::ranges::transform(candidates, labels.begin(), &Candidate::label);
    throw failure("unknown_module", {file, wanted, list_some(labels, 20)});
  }
  if (found.size() == 1) return found.front()->read();
  std::vector<std::pair<Bytes, const Candidate*>> by_size;
  by_size.reserve(found.size());
  for (const Candidate* each : found) by_size.emplace_back(each->size(), each);
  std::ranges::stable_sort(by_size, std::greater(), [](const auto& entry) { return entry.first; });
  std::vector<std::string> others;
  for (const auto& [bytes, each] : std::span(by_size).subspan(1)) {
    others.push_back(fmt::format("{} ({})", each->label, format_bytes(bytes)));
  }
  SizedModel model = by_size.front().second->read();
  std::vector<Note>& notes = model.profile.coded_notes;
  notes.insert(notes.begin(), {"largest_module", {by_size.front().second->label, found.size(), list_some(others, 3)}});
  return model;
}

/// A lone module answers to its own name.
std::string label_of_file(const Input& input) {
  if (!is_hlo_text(input.head)) return input.path.filename().string();
  Cursor in(input.head);
  in.skip_empty_lines();
  in.take("HloModule ");
  return fmt::format("{}.{}", input.path.filename().string(),
                     trim(in.rest().substr(0, in.rest().find_first_of(",\n"))));
}

}  // namespace
}  // namespace pipefit::xla

namespace pipefit {

bool is_xla(const Input& input) {
  if (input.is_directory) return !xla::dump_files(input.path).empty();
  return xla::is_hlo_text(input.head) || xla::is_assignment_text(input.head) || xla::is_stablehlo(input.head) ||
         xla::sniff_proto(input.head) != xla::ProtoKind::kNotXla || xla::is_out_of_memory_log(input);
}

ParsedModel open_xla(const Input& input) {
  std::vector<xla::Candidate> candidates;
  if (input.is_directory) {
    for (const xla::DumpFiles& dump : xla::dump_files(input.path)) {
      std::ranges::move(xla::candidates_in(dump), std::back_inserter(candidates));
    }
  } else {
    candidates = xla::candidates_in(input.path, xla::label_of_file(input), input.name);
  }
  return {[candidates = std::move(candidates), file = input.name](const std::string& module) {
            return read_largest(candidates, file, module);
          },
          "xla"};
}

}  // namespace pipefit
