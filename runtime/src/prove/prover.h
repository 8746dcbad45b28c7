// The proof alone, without the search that comes before it.
#pragma once

#include "graphopt/runtime/rule_proof.h"
#include "patterns/internal/rule.h"

namespace graphopt::prove {

// A verdict of kTested has only its reason.
absl::StatusOr<RuleProof> Attempt(const Registry& registry, const Rule& rule);

}  // namespace graphopt::prove
