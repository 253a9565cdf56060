#include "output/emit/emitters.h"
#include "pipefit/pipefit.h"
#include "support/xla_modules.h"

namespace pipefit::testing {
namespace {

TEST_CASE("JAX gets the paths of the parameters, and refuses a program with none") {
  const TemporaryFolder folder;
  const auto emit_jax = [&](const std::string& module) {
    const PlanResult result = evaluate(Model(folder.write("module.txt", module)), {.emit = "jax"});
    return emit_plan(find_emitter("jax"), result.problem, result.plan);
  };
  const std::string dump = seed("chain", "buffer_assignment");
  const std::string module = dump.substr(0, dump.find("BufferAssignment:"));
  CHECK(emit_jax(module).find("\"parameters\": {\n            \"params/w\": None,\n        },") != std::string::npos);
  CHECK(fails_with("needs the paths", [&] {
    emit_jax(
        replaced(replaced(module, "%w = f32[16,16]{1,0} parameter(0)", "%constant.1 = f32[16,16]{1,0} constant({...})"),
                 "%w)", "%constant.1)"));
  }));
}

}  // namespace
}  // namespace pipefit::testing
