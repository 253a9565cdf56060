#include <pipefit/pipefit.h>

#include <iostream>

int main(int /*argc*/, char** argv) {
  const pipefit::Model model(argv[1]);
  const pipefit::PlanResult result = evaluate(model, {.dimensions = {{"batch", 8}, {"sequence", 512}}, .devices = 4});
  for (const pipefit::Stage& stage : result.plan.stages) std::cout << stage.memory.fullest_tile << '\n';
}
