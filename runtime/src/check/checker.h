// What the prover asks of the search.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graphopt/runtime/rule_check.h"
#include "patterns/internal/rule.h"

namespace graphopt {

// A graph on which a rule may be wrong, and for some inputs, elements that may show it.
struct Suspect {
  Graph graph;
  std::map<std::string, std::vector<Arg>> elements;
};

// A counterexample as RuleCheck has it, or an empty string if the reference device sees none.
absl::StatusOr<std::string> Confirm(const Registry& registry, const Rule& rule,
                                    const Suspect& suspect);

absl::StatusOr<const Rule*> FindRule(const Registry& registry, std::string_view name);

// Whether the rule is all that says what an op with no evaluator computes.
bool DefinesOp(const Registry& registry, const Rule& rule, OpId op);

}  // namespace graphopt
