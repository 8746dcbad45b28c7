// Which rules the options choose, by name and by numerics.
#include <fnmatch.h>

#include <algorithm>

#include "ir/internal/support/status.h"
#include "ir/internal/support/suggestions.h"
#include "patterns/internal/driver.h"
#include "patterns/src/engine/folder.h"

namespace graphopt {
namespace {

bool MatchesGlob(const std::string& glob, const RuleInfo& rule) {
  return fnmatch(glob.c_str(), rule.name.c_str(), 0) == 0;
}

}  // namespace

std::string SuggestRule(const Registry& registry, std::string_view name) {
  // A glob for a topic is compared with the topics.
  const bool is_glob = name.ends_with(".*");
  std::vector<std::string> known;
  known.reserve(RegistryContents::Of(registry).rules_by_name.size());
  for (const auto& [rule, unused] : RegistryContents::Of(registry).rules_by_name)
    known.push_back(is_glob ? rule.substr(0, rule.find('.')) + ".*" : rule);
  return DidYouMean(name, {known.begin(), known.end()});
}

absl::Status CheckGlobs(const OptimizeOptions& options, const Registry& registry) {
  for (const std::vector<std::string>* globs : {&options.only, &options.disable}) {
    for (const std::string& glob : *globs) {
      const auto matches = [&](const auto& rule) { return MatchesGlob(glob, rule->info); };
      if (std::ranges::none_of(RegistryContents::Of(registry).rules, matches)) {
        return Invalid("no rule's name matches '", glob, "'", SuggestRule(registry, glob));
      }
    }
  }
  return absl::OkStatus();
}

std::string WhyDisabled(const RuleInfo& rule, const OptimizeOptions& options) {
  const auto matches = [&](const std::string& glob) { return MatchesGlob(glob, rule); };
  if (rule.numerics > options.numerics) {
    return Cat("it is ", rule.numerics, ", and the numerics asked for are ", options.numerics);
  }
  if (std::ranges::any_of(options.disable, matches)) return "it is disabled";
  if (!options.only.empty() && std::ranges::none_of(options.only, matches))
    return "only other rules were asked for";
  if (rule.name == kFoldingRule && !options.evaluate_constants)
    return "there is no evaluator for constants";
  if (rule.name == "pad.vocabulary" && !options.for_gpu) return "the graph is not for a GPU";
  return "";
}

OptimizeOptions OptionsFor(const Graph& graph, OptimizeOptions options) {
  options.for_gpu = options.for_gpu || IsRecordedOnGpu(graph);
  return options;
}

bool IsRecordedOnGpu(const Graph& graph) {
  const auto device = graph.metadata().find("torch.device");
  return device != graph.metadata().end() && device->second.starts_with("cuda");
}

}  // namespace graphopt
