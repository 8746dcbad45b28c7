// Takes sets of rules to their fixpoint.
#pragma once

#include <string>
#include <vector>

#include "graphopt/patterns/optimize.h"
#include "patterns/internal/rule.h"

namespace graphopt {

// The end of a message about a name or glob that no rule has.
std::string SuggestRule(const Registry& registry, std::string_view name);
// Refuses a glob that matches no rule.
absl::Status CheckGlobs(const OptimizeOptions& options, const Registry& registry);
// Why `options` keep a rule from running, or an empty string.
std::string WhyDisabled(const RuleInfo& rule, const OptimizeOptions& options);
bool IsRecordedOnGpu(const Graph& graph);
// The options, with what the graph itself says.
OptimizeOptions OptionsFor(const Graph& graph, OptimizeOptions options);

// Runs the phases from `first` to `last`, each with the rules of those before it.
absl::StatusOr<Report> RunPhases(Graph& graph, const Registry& registry, Phase first, Phase last,
                                 const OptimizeOptions& given);

// Runs just these rules, whatever their phases, and ignores the options' choice of rules.
absl::StatusOr<Report> RunRules(Graph& graph, const std::vector<const Rule*>& rules,
                                const OptimizeOptions& options);

}  // namespace graphopt
