// Rules whose two sides are programs, which give a graph for each set of input types. A loose
// pattern finds the candidates, and the graph for a candidate's own types decides.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "graphopt/patterns/registry.h"

namespace graphopt {

struct TracedRule {
  // Several may have one name, and are then one rule in reports.
  std::string name;
  Numerics numerics = Numerics::kRounding;
  bool shared = false;
  // What follows `match`, in the rule language.
  std::string pattern;
  // Both are also asked about symbolic sizes.
  ExtraCheck check;
  // Gives a value for each root.
  std::function<absl::StatusOr<std::vector<ValueId>>(Match&)> build;
};

// Traced rules run once the graph is canonical, before any other rewrite. No canonicalizing rule
// replaces a node that they made. After an error the registry is as it was.
absl::Status AddTracedRule(Registry& registry, const TracedRule& rule);

// Applies the built-in canonicalizing rules.
absl::Status Canonicalize(Graph& graph);
// Applies only those of them that never join two nodes, so that a pattern may begin or end
// anywhere.
absl::Status Respell(Graph& graph);

// Every way in which a shared pattern matches, with what it binds to each name.
using Found = std::map<std::string, Arg>;
absl::StatusOr<std::vector<Found>> FindMatches(const Graph& graph, const std::string& pattern);

// For each output that both functions have, whether they compute it by the same nodes.
std::vector<bool> SameOutputs(const Graph& function, const Graph& other);

// Whether a canonical function, given `arguments` of `graph` as its inputs, has the nodes that
// compute `values` there. It may also take the form that canonicalizing gives it together with the
// reshapes and permutes that compute its arguments.
absl::StatusOr<bool> Computes(const Graph& function, const Graph& graph,
                              std::span<const ValueId> arguments, std::span<const ValueId> values);

// Adds the nodes that compute `values` of `function`, with `arguments` as its inputs, and gives
// their copies. The target must know the function's declared ops.
absl::StatusOr<std::vector<ValueId>> Inline(const Graph& function, std::span<const ValueId> values,
                                            std::span<const ValueId> arguments, Graph& target);
// The same for the match that `TracedRule::build` is given.
absl::StatusOr<std::vector<ValueId>> Inline(const Graph& function, std::span<const ValueId> values,
                                            std::span<const ValueId> arguments, Match& target);

std::vector<ValueId> OutputValues(const Graph& graph);

}  // namespace graphopt
