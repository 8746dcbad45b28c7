// Choosing layers by name.
#include <algorithm>
#include <map>
#include <set>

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

absl::Status FilterLayers(const Graph& graph, const Fp8Options& options, std::vector<Site>& sites) {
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
  std::set<std::string> chosen;
  for (const std::string& glob : options.only) {
    GO_ASSIGN_OR_RETURN(std::set<std::string> layers, matching(glob));
    chosen.merge(layers);
  }
  std::map<std::string, std::string> skipped_by;
  for (const std::string& glob : options.skip) {
    GO_ASSIGN_OR_RETURN(const std::set<std::string> layers, matching(glob));
    for (const std::string& layer : layers) skipped_by.emplace(layer, glob);
  }
  for (Site& site : sites) {
    if (skipped_by.contains(site.layer)) {
      site.product.obstacle =
          Cat("it matches '", skipped_by[site.layer], "', which is to be skipped");
    } else if (!site.layer.empty() && !options.only.empty() && !chosen.contains(site.layer)) {
      site.product.obstacle = "it is not among the chosen layers";
    }
  }
  return absl::OkStatus();
}

}  // namespace graphopt::fp8
