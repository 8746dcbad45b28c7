// Testing a rule against its numerics class. A pass is evidence, not proof.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "graphopt/patterns/registry.h"

namespace graphopt {

struct RuleCheck {
  // Graphs on which the rule fired, and how many of those ran on every value of their input.
  int instances = 0;
  int exhaustive = 0;
  std::string summary;
  // Both graphs, the inputs and the results that differ. Empty if none was found.
  std::string counterexample;

  bool ok() const { return instances > 0 && counterexample.empty(); }
};

// Builds graphs from the rule's examples and from its pattern, applies the rule once to each, and
// runs both sides on the reference device. The same seed gives the same outcome.
absl::StatusOr<RuleCheck> CheckRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed = 0);

}  // namespace graphopt
