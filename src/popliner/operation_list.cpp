#include "pipefit/popliner/operation_list.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "pipefit/core/error.h"
#include "pipefit/core/log.h"
#include "pipefit/core/regex.h"
#include "pipefit/read/poplar.h"
#include "read/parsed_model.h"

namespace pipefit::popliner {
namespace {

/// Stands for the first layer until the layers are known. A real layer of this name is lost in PopLiner too.
constexpr std::string_view kFirstLayer = "~";

using Matches = std::set<std::vector<std::string_view>>;

/// Python's set(re.findall(...)): the groups of each match, or the whole match if there are no groups.
Matches distinct_matches(const Regex& regex, std::string_view text) {
  Matches matches;
  if (text.empty()) text = "";
  for (std::size_t from = 0; auto groups = regex.search(text, from);) {
    const std::string_view whole = groups->front();
    from = static_cast<std::size_t>(whole.data() - text.data()) + std::max<std::size_t>(whole.size(), 1);
    if (groups->size() > 1) groups->erase(groups->begin());
    matches.insert(std::move(*groups));
  }
  return matches;
}

std::string only_match(const Matches& matches) { return fmt::format("{}", fmt::join(*matches.begin(), "")); }

struct Deduction {
  LayerName layer;
  std::string note;
};

/// Goes through the operations backwards, as a call may take the layer of what follows it.
class Deducer {
 public:
  explicit Deducer(const LayerRules& rules) : names_(rules.layer_name_regex), first_(rules.inputs_regex_layer_0) {}

  Deduction deduce(const Operation& operation) {
    if (operation.type == kPoplarTensorType) return {std::nullopt, "tensor_filter"};
    ++considered_;
    if (const Matches named = distinct_matches(names_, operation.name); named.size() == 1) {
      return {following_ = only_match(named), ""};
    }
    std::string inputs = fmt::format("{}", fmt::join(operation.input_names, "/"));
    std::ranges::replace(inputs, '.', '/');
    const Matches from_inputs = distinct_matches(names_, inputs);
    const bool is_call = operation.name.starts_with("Call");
    if (from_inputs.size() == 1) return {following_ = only_match(from_inputs), "deduced_from_input_names"};
    if (from_inputs.empty() && is_call) return {following_, "deduced_from_following_operation"};
    if (first_.search(inputs)) return {following_ = kFirstLayer, "inputs_regex_layer_0"};
    ++without_layer_;
    has_mixed_call_ = has_mixed_call_ || is_call;
    return {following_ = std::nullopt, fmt::format("{}_input_layers", from_inputs.size())};
  }

  void log_findings() const {
    const std::size_t found = considered_ - without_layer_;
    const std::string share = fmt::format("{} of {} operations are in a layer", found, considered_);
    if (2 * found < considered_) {
      log_warning(in_words({"popliner_few_in_layers", {share}}));
    } else {
      log_info(share);
    }
    if (has_mixed_call_) {
      log_warning(
          fmt::format("some calls take inputs from several layers, which blurs the split: compile again with "
                      "POPART_POPLINER_OUTLINER_REGEX='{}'",
                      names_.pattern()));
    }
  }

 private:
  Regex names_;
  Regex first_;
  LayerName following_;
  std::size_t considered_ = 0;
  std::size_t without_layer_ = 0;
  bool has_mixed_call_ = false;
};

/// Text and numbers by turns, each number after its length so that it compares by value.
std::vector<std::pair<std::size_t, std::string_view>> natural_key(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789";
  std::vector<std::pair<std::size_t, std::string_view>> key;
  for (;;) {
    key.emplace_back(0, name.substr(0, name.find_first_of(kDigits)));
    name.remove_prefix(key.back().second.size());
    if (name.empty()) return key;
    std::string_view number = name.substr(0, name.find_first_not_of(kDigits));
    name.remove_prefix(number.size());
    while (number.starts_with('0')) number.remove_prefix(1);
    key.emplace_back(number.size(), number);
  }
}

std::vector<LayerName> order_layers(const std::vector<Deduction>& deductions, LayerOrder order) {
  std::vector<LayerName> layers{std::nullopt};
  std::set<LayerName> seen{std::nullopt, std::string(kFirstLayer)};
  for (const Deduction& deduction : deductions) {
    if (seen.insert(deduction.layer).second) layers.push_back(deduction.layer);
  }
  if (order == LayerOrder::natural) {
    std::ranges::stable_sort(layers.begin() + 1, layers.end(), {},
                             [](const LayerName& name) { return natural_key(*name); });
  }
  return layers;
}

}  // namespace

OperationList deduce_layers(const Profile& profile, const LayerRules& rules) {
  const ModelTraits traits = stored_traits(profile);
  if (traits.names != ScopeNames::debug_names) {
    throw Error(fmt::format("{} is not a Poplar profile: its format is {}", profile.name, profile.format),
                "use pipefit plan, which takes every format");
  }
  if (traits.no_layers) throw Error(*traits.no_layers);
  Deducer deducer(rules);
  std::vector<Deduction> deductions(profile.operations.size());
  for (std::size_t index = deductions.size(); index-- > 0;) {
    deductions[index] = deducer.deduce(profile.operations[OperationId(index)]);
  }
  deducer.log_findings();

  OperationList list{.layers = order_layers(deductions, rules.order)};
  std::map<LayerName, std::size_t> index_of{{std::string(kFirstLayer), list.layers.size() > 1 ? 1 : 0}};
  for (std::size_t index = 0; index < list.layers.size(); ++index) index_of[list.layers[index]] = index;
  std::unordered_map<std::int64_t, OperationId> first_with_context;
  for (const OperationId id : profile.operations.ids()) {
    Deduction& deduction = deductions[id.index()];
    const OperationId original = first_with_context.try_emplace(profile.operations[id].node_id, id).first->second;
    list.operations.push_back({id, original, index_of[deduction.layer], std::move(deduction.note)});
  }
  return list;
}

}  // namespace pipefit::popliner
