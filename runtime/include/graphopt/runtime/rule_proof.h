// Proving that a rule keeps the promise of its numerics class. docs/proofs.md says how.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graphopt/patterns/registry.h"

namespace graphopt {

struct RuleProof {
  enum class Verdict : uint8_t {
    kProved,
    // The reference device has confirmed a counterexample.
    kRefuted,
    // Neither: there is only what CheckRule() found.
    kTested,
  };

  Verdict verdict = Verdict::kTested;
  std::string method;
  // Exactly what the verdict covers.
  std::string scope;
  // Unless it is proved, why not.
  std::string reason;
  // As in RuleCheck. A rule that loops, or misses its own example, is only tested but has one.
  std::string counterexample;
  bool never_fired = false;

  // Whether nothing is known to be wrong with the rule.
  bool ok() const { return counterexample.empty() && !never_fired; }
};

std::string ToString(RuleProof::Verdict verdict);

// Runs CheckRule() with this seed, and then tries a proof. It loads Z3, and gives
// FailedPrecondition if that is not installed.
absl::StatusOr<RuleProof> ProveRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed = 0);

}  // namespace graphopt
