// Where rules nearly fired.
#pragma once

#include <vector>

#include "graphopt/patterns/optimize.h"

namespace graphopt {

struct NearMisses {
  const RuleInfo* rule = nullptr;
  std::vector<Explanation::Site> sites;  // nearest first
};

// For each rule that `options` let Optimize() run, users' first: the places in the graph, as the
// rule's phase left it, where it did not fire although its root matched, and for a built-in rule
// another node too.
absl::StatusOr<std::vector<NearMisses>> FindNearMisses(const Graph& original,
                                                       const Registry& registry,
                                                       const OptimizeOptions& options);

// The same for the rules named raise.*, and only where the whole pattern matched.
absl::StatusOr<std::vector<NearMisses>> FindUnraised(const Graph& original,
                                                     const Registry& registry,
                                                     const OptimizeOptions& options);

}  // namespace graphopt
