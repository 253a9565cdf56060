#include <nlohmann/json.hpp>

#include "pipefit/output/profile_views.h"
#include "support/xla_modules.h"

namespace pipefit::testing {
namespace {

const std::string kStem = "module_0007.jit_chain.sm_8.0_gpu_after_optimizations";

struct Dump {
  std::string module = seed("chain", "buffer_assignment");
  std::string assignment = module.substr(module.find("BufferAssignment:"));
  TemporaryFolder folder;

  Dump() { module.resize(module.size() - assignment.size()); }

  /// Returns the assignment's path.
  std::filesystem::path write() const {  // NOLINT(*-nodiscard)
    folder.write(kStem + ".txt", module);
    return folder.write(kStem + "-buffer-assignment.txt", assignment);
  }
  [[nodiscard]] Profile read(const std::string& wanted = "") const {
    write();
    return read_profile(folder.path(), {.module = wanted});
  }
  [[nodiscard]] bool is_refused(std::string_view words, const std::string& wanted = "") const {
    return fails_with(words, [&] { static_cast<void>(read(wanted)); });
  }
};

}  // namespace

TEST_CASE("with a buffer assignment the totals are the compiler's, and host memory is apart") {
  const Dump dump;
  const Profile profile = dump.read();
  CHECK(profile.origin == Origin::compiler);
  CHECK(profile.reported_peak == 9224 - 4096);
  CHECK(figure(profile, "host") == 4096);
  CHECK(figure(profile, "arguments") == 1024 + 512);
  CHECK(figure(profile, "outputs") == 512 + 8);
  CHECK(figure(profile, "temporaries") == 3072);
  CHECK(variable_named(profile, "a").offset == 2560);
  CHECK(read_profile(dump.write()) == profile);
}

TEST_CASE("the summary shows what is live at the peak, where it comes from, and the fragmentation") {
  const auto peak = nlohmann::json::parse(render_summary(Dump().read(), {.format = Format::json}, 10))["at_peak"];
  CHECK(peak["operation"] == "b");
  CHECK(peak["live_bytes"] == 1024 + (3 * 512) + 2048);
  CHECK(peak["fragmentation"] == 512 + 8);
  CHECK(peak["tensors"][0]["name"] == "b{1}");
  CHECK(peak["tensors"][0]["scope"] == "second");
  CHECK(peak["tensors"][0]["source"] == "net.py:8");
}

TEST_CASE("text alone is labelled as an estimate") {
  const Profile profile = read_hlo(Dump().module);
  CHECK(profile.origin == Origin::estimated);
  CHECK(has_note(profile, "estimated from the schedule"));
  CHECK(figure(profile, "temporaries") == 2048 + 512);
  CHECK(has_note(read_hlo(replaced(Dump().module, ", is_scheduled=true", "")), "not compiled"));
}

TEST_CASE("of several modules the largest is read, and --module picks another") {
  const Dump dump;
  dump.folder.write("module_0002.jit_small.cpu_after_optimizations.txt", entry("p = f32[2] parameter(0)"));
  dump.folder.write("module_0007.jit_chain.before_optimizations.txt", entry("p = f32[99999] parameter(0)"));
  dump.folder.write("module_0007.jit_chain.ir-with-opt.ll", "define void @f()");
  CHECK(dump.read().name == "jit_chain");
  CHECK(has_note(dump.read(), "module_0007.jit_chain, the largest of 2 modules; choose another with --module"));
  for (const char* wanted : {"2", "0002", "jit_small", "module_0002", "module_0002.jit_small", "small"}) {
    CHECK(dump.read(wanted).reported_peak == 8);
  }
  CHECK(dump.is_refused("one of: module_0002.jit_small", "jit_absent"));
}

TEST_CASE("a compiled program cannot be given other dimensions") {
  CHECK(fails_with("compile again", [] { read_profile(Dump().write(), {.dimensions = {{"batch", 4}}}); }));
}

TEST_CASE("a damaged or foreign buffer assignment is refused") {
  Dump dump;
  const std::string whole = dump.assignment;
  dump.assignment = whole.substr(0, whole.find("allocation 3"));
  CHECK(dump.is_refused("buffer-assignment.txt: line 7: the file is cut off"));
  dump.assignment = replaced(whole, "used: 9224", "used: 9225");
  CHECK(dump.is_refused("add up to 9224 bytes"));
  dump.assignment = replaced(whole, "offset=2560", "offset=2561");
  CHECK(dump.is_refused("a lies outside its allocation"));
  dump.assignment = replaced(whole, "<1 x", "<1 other");
  CHECK(dump.is_refused("of another module"));
  dump.assignment = replaced(whole, "\n", "\r\n");
  CHECK(dump.read() == Dump().read());
}

TEST_CASE("from JAX 0.10 the total is in a file of its own, which may be absent") {
  Dump dump;
  const std::string whole =
      replaced(dump.assignment.substr(0, dump.assignment.find("\nTotal")), "4, p", "4, page 0, p");
  for (const char* flags : {"page 0, color 5", "color 5, page 0"}) {
    dump.assignment = replaced(whole, "color 5", flags);
    CHECK(dump.read() == Dump().read());
  }
  dump.assignment = whole.substr(0, whole.find("allocation 4"));
  CHECK(dump.is_refused("line 9: the file is cut off or of another module: it ends without a"));
  dump.assignment = whole.substr(0, whole.find("6, color"));
  CHECK(dump.is_refused("line 14: the file is cut off"));

  dump.folder.write(kStem + "-buffer-assignment-values.txt", "\nTotal bytes used: 9224 (9.0KiB)\n\nUsed values:\n");
  dump.assignment = whole;
  CHECK(dump.read() == Dump().read());
  dump.assignment = whole.substr(0, whole.find("allocation 5"));
  CHECK(dump.is_refused("add up to 5128 bytes, but the stated total is 9224"));
}

TEST_CASE("a cut-off assignment does not make its module seem the smaller") {
  Dump dump;
  dump.folder.write("module_0002.jit_small.cpu_after_optimizations.txt", entry("p = f32[1000] parameter(0)"));
  dump.assignment.resize(dump.assignment.find("allocation 4"));
  CHECK(dump.is_refused("the file is cut off"));
}

TEST_CASE("a module is read from another of its files if the best is damaged, but never from before optimisation") {
  const Dump dump;
  dump.folder.write(kStem + ".hlo.pb", "damaged");
  dump.folder.write("module_0007.jit_chain.before_optimizations.txt", dump.module);
  CHECK(fails_with(".hlo.pb is empty, damaged", [&] { read_profile(dump.folder.path()); }));

  dump.folder.write(kStem + ".txt", dump.module);
  const Profile profile = read_profile(dump.folder.path());
  CHECK(profile.origin == Origin::estimated);
  CHECK(has_note(profile, "is read from " + kStem + ".txt"));
  CHECK(has_note(profile, ".hlo.pb is empty, damaged"));
}

TEST_CASE("a file that is near the mark gets the way to make a dump") {
  const std::string log =
      "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.\n";
  CHECK(fails_with("--xla_dump_to=DIR", [&] { read_hlo(log); }));
  CHECK(fails_with("out-of-memory error", [&] { read_hlo(std::string(200'000, 'x') + "\n" + log); }));
  CHECK(fails_with("lowered.compile().as_text()", [] { read_hlo("module @jit_f {\n %0 = stablehlo.add %a, %a\n}"); }));
  CHECK(fails_with("without its module", [] { read_hlo(Dump().assignment); }));
}

}  // namespace pipefit::testing
