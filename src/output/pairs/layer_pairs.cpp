#include "pipefit/output/layer_pairs.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "output/json.h"
#include "output/profile_text.h"
#include "pipefit/stage/layer_pairs.h"

namespace pipefit {
namespace {

std::vector<std::vector<OperationId>> operations_by_layer(const Layering& layering) {
  std::vector<std::vector<OperationId>> layers;
  layers.reserve(layering.layers.size());
  for (const Layer& layer : layering.layers) layers.push_back(layer.operations);
  return layers;
}

/// What differs between the two listings. The first two columns name the layers.
struct PairListing {
  std::string_view subject;
  Column first;
  Column second;
  Column weights;
};

std::string render_pairs(const Profile& profile, const Layering& layering, std::span<const LayerPair> pairs,
                         const PairListing& listing, const Style& style) {
  Table table{{listing.first,
               listing.second,
               {"bytes", "size"},
               {"", " "},
               listing.weights,
               {"tensors", "tensors"},
               {"largest", "largest"}}};
  const Bytes most = pairs.empty() ? 0 : std::ranges::max(pairs, {}, &LayerPair::bytes).bytes;
  for (const LayerPair& pair : pairs) {
    table.rows.push_back({layering.layers[LayerId(pair.first)].name, layering.layers[LayerId(pair.second)].name,
                          cell::Size{pair.bytes}, cell::Bar{share_of(pair.bytes, most)}, cell::Size{pair.weights},
                          count_cell(pair.variables), profile.variables[pair.largest].name});
  }
  if (style.format == Format::json) {
    Json document = json_document();
    add_provenance(document, profile, notes_in(layering));
    for (const Layer& layer : layering.layers) document["layers"].push_back(layer.name);
    return json_text(document, "pairs", pairs.size(), [&](std::size_t row) { return row_json(table, row); });
  }
  std::string text = render(table, style);
  if (style.format == Format::table) {
    const std::string title =
        fmt::format("{}: {}, {}", profile_title(profile), listing.subject, origin_phrase(profile.origin));
    text = paint(title, Tone::strong, style) + "\n\n" + (pairs.empty() ? "none\n" : text);
  }
  return text + notes_text(profile, notes_in(layering), style);
}

}  // namespace

std::string render_affinity(const Profile& profile, const Layering& layering, const Style& style) {
  std::vector<LayerPair> pairs = memory_affinity(profile, operations_by_layer(layering));
  std::erase_if(pairs, [](const LayerPair& pair) { return pair.first == pair.second; });
  return render_pairs(profile, layering, pairs,
                      {"memory that two layers share", {"first", "layer"}, {"second", "and"}, {"weights", "weights"}},
                      style);
}

std::string render_communication(const Profile& profile, const Layering& layering, const Style& style) {
  return render_pairs(profile, layering, layer_communication(profile, operations_by_layer(layering)),
                      {"tensors made in one layer and used in another", {"from", "from"}, {"to", "to"}, {}}, style);
}

}  // namespace pipefit
