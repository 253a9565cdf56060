// Hugging Face accelerate and transformers, which take a device for each module.

#include <algorithm>
#include <set>

#include "backend/backends.h"
#include "backend/common/cuts.h"
#include "backend/common/module_paths.h"
#include "backend/common/weight_placement.h"

namespace pipefit::backend {
namespace {

/// The keys of a device map. None lies inside another, as the outer one would move the inner one's weights too.
class MapKeys {
 public:
  /// False if the path is already covered, or holds a key.
  bool add(const std::string& path) {
    if (path.empty() || covers(path)) return false;
    const auto inner = keys_.lower_bound(path + '.');
    if (inner != keys_.end() && inner->starts_with(path + '.')) return false;
    keys_.insert(path);
    return true;
  }

  [[nodiscard]] bool covers(std::string_view path) const {
    for (std::size_t end = path.size(); end != std::string_view::npos && end > 0; end = path.rfind('.', end - 1)) {
      if (keys_.contains(path.substr(0, end))) return true;
    }
    return false;
  }

 private:
  std::set<std::string, std::less<>> keys_;
};

/// A map must cover every parameter, also one whose module does no work on the input, such as a position table.
void cover_weights(const Profile& profile, bool exported, Layer& layer, MapKeys& keys) {
  for (const OperationId id : layer.operations) {
    for (const VariableId input : profile.operations[id].inputs) {
      const Variable& weight = profile.variables[input];
      if (weight.role != Role::weights || keys.covers(weight.name)) continue;
      // An export also has constants, under names that it made up.
      if (exported && (weight.scope.empty() || weight.name.find('/') != std::string::npos)) continue;
      const std::size_t dot = weight.name.rfind('.');
      const std::string module = dot == std::string::npos ? std::string() : weight.name.substr(0, dot);
      if (keys.add(module)) {
        layer.modules.push_back(module);
      } else if (keys.add(weight.name)) {
        layer.modules.push_back(weight.name);
      }
    }
  }
}

/// An encoder-decoder has one table under four names, of which a file may store or show any.
void cover_shared_embedding(Problem& problem, MapKeys& keys) {
  for (const Layer& layer : problem.layering.layers) {
    const std::size_t at = layer.stack.rfind("decoder.");
    if (!layer.block || at == std::string::npos) continue;
    const std::string parent = layer.stack.substr(0, at);
    std::vector<std::string>& first = problem.layering.layers.front().modules;
    const auto is_first = [&](const std::string& name) {
      return std::ranges::find(first, parent + name) != first.end();
    };
    if (!is_first("shared") && !(is_first("encoder.embed_tokens") && is_first("decoder.embed_tokens"))) return;
    for (const std::string& alias : {parent + "shared", parent + "encoder.embed_tokens",
                                     parent + "decoder.embed_tokens", std::string("lm_head")}) {
      if (keys.add(alias)) first.push_back(alias);
    }
    return;
  }
}

/// A checkpoint does not store the rotary table, but the loaded model has one, which would stay on the CPU.
void cover_rotary_table(Problem& problem, MapKeys& keys) {
  constexpr std::string_view kRotaryModels =
      "deepseek_v2 deepseek_v3 gemma gemma2 gemma3_text gpt_neox llama mistral mixtral phi3 qwen2 qwen2_moe qwen3 "
      "qwen3_moe";
  auto& layers = problem.layering.layers;
  const auto block = std::ranges::find_if(layers, &Layer::block);
  if (block == layers.end() || !has_model_type(problem, kRotaryModels)) return;
  const std::string table = block->stack.substr(0, block->stack.rfind('.') + 1) + "rotary_emb";
  if (keys.add(table)) layers.front().modules.push_back(table);
}

/// GPT-NeoX files store the head as embed_out, which later releases of transformers load as lm_head.
void cover_renamed_head(Problem& problem, MapKeys& keys) {
  for (Layer& layer : problem.layering.layers) {
    if (std::ranges::count(layer.modules, "embed_out") > 0 && keys.add("lm_head"))
      layer.modules.emplace_back("lm_head");
  }
}

void constrain_accelerate(Problem& problem, const PlanOptions& options) {
  refuse_tensor_parallelism(problem);
  refuse_interleaving(problem, options);
  if (options.training && options.micro_batches != 1) {
    refuse(problem, "no_pipeline_schedule");
  }
  use_pytorch_paths(problem);
  auto& layers = problem.layering.layers;
  problem.may_start_stage.assign(layers.size(), true);
  run_tied_modules_with_embedding(problem);

  const bool exported = rules_of(problem).model.kind != ModelKind::architecture;
  MapKeys keys;
  for (Layer& layer : layers)
    std::erase_if(layer.modules, [&](const std::string& module) { return !keys.add(module); });
  for (Layer& layer : layers) cover_weights(problem.profile, exported, layer, keys);
  cover_shared_embedding(problem, keys);
  cover_rotary_table(problem, keys);
  cover_renamed_head(problem, keys);

  bool mapped_before = false;
  for (const LayerId id : layers.ids()) {
    if (id.index() > 0 && (!mapped_before || layers[id].modules.empty())) problem.may_start_stage[id.index()] = false;
    mapped_before = mapped_before || !layers[id].modules.empty();
  }
  if (!mapped_before) refuse(problem, "no_module_paths_to_map");
  problem.coded_notes.push_back({"accelerate_runs_serially"});
  if (exported) {
    problem.coded_notes.push_back({"export_may_lack_parameters"});
  }
}

}  // namespace

Backend accelerate() { return {.name = "accelerate", .emitter = "accelerate", .constrain = constrain_accelerate}; }

}  // namespace pipefit::backend
