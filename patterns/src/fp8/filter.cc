// Choosing layers by name.
#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "absl/strings/strip.h"
#include "patterns/src/fp8/layers.h"

namespace graphopt::fp8 {
namespace {

// A layer also answers to the names of its weight, and of every weight that is tied to it.
std::map<std::string, std::vector<std::string>> NamesOfLayers(const Graph& graph,
                                                              const std::vector<Site>& sites) {
  std::map<std::string, std::vector<std::string>> names;
  for (const Site& site : sites) {
    if (!site.layer.empty()) names[site.layer] = {site.layer};
  }
  std::map<const std::byte*, std::vector<const Input*>> by_storage;
  for (const Input& input : graph.inputs()) {
    if (input.data) by_storage[input.data.data()].push_back(&input);
  }
  for (const Input& input : graph.inputs()) {
    const auto layer = names.find(LayerName(input));
    if (layer == names.end()) continue;
    for (const Input* tied : input.data ? by_storage[input.data.data()] : std::vector{&input})
      layer->second.insert(layer->second.end(), {LayerName(*tied), tied->target, tied->name});
  }
  return names;
}

}  // namespace

absl::StatusOr<Choices> ChooseByGlobs(const Graph& graph, const Fp8Options& options,
                                      const std::vector<Site>& sites) {
  const auto names = NamesOfLayers(graph, sites);
  const auto matching = [&](const std::string& glob) -> absl::StatusOr<std::set<std::string>> {
    std::set<std::string> found;
    std::vector<std::string_view> all;
    for (const auto& [layer, aliases] : names) {
      all.push_back(layer);
      if (std::ranges::any_of(aliases, [&](const auto& name) { return MatchesName(glob, name); }))
        found.insert(layer);
    }
    if (!found.empty()) return found;
    return Invalid("no layer matches '", glob, "'; the graph has ",
                   all.empty() ? "none" : Join(all));
  };
  Choices choices;
  for (const auto& [layer, aliases] : names)
    choices[layer].objection = options.only.empty() ? "" : "it is not among the chosen layers";
  for (const std::string& glob : options.only) {
    GO_ASSIGN_OR_RETURN(const std::set<std::string> layers, matching(glob));
    for (const std::string& layer : layers)
      choices[layer] = {"", choices[layer].named || SpellsALayer(glob)};
  }
  for (const std::string& glob : std::views::reverse(options.skip)) {
    GO_ASSIGN_OR_RETURN(const std::set<std::string> layers, matching(glob));
    for (const std::string& layer : layers)
      choices[layer].objection = Cat("it matches '", glob, "', which is to be skipped");
  }
  return choices;
}

void LeaveOut(const Choices& choices, const Reasons& delicate, std::vector<Site>& sites) {
  for (Site& site : sites) {
    const auto found = choices.find(site.layer);
    const Fp8Choice choice = found == choices.end() ? Fp8Choice{} : found->second;
    if (!choice.objection.empty()) {
      site.product.obstacle = choice.objection;
    } else if (!choice.named && delicate.contains(site.layer)) {
      site.product.obstacle = delicate.at(site.layer);
    }
  }
}

}  // namespace graphopt::fp8

bool graphopt::SpellsALayer(const std::string& glob) {
  const auto path = absl::StripSuffix(glob, ".weight");
  return path.substr(path.rfind('.') + 1).find_first_not_of("*?") != std::string_view::npos;
}
