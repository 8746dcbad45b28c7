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
  // Both graphs, the inputs and the results that differ; or a graph on which the rule loops. Empty
  // if none was found.
  std::string counterexample;
  // Whether that is one of results that differ.
  bool refuted = false;
  // It found nothing, but the rule fired too seldom for that to count.
  bool too_few = false;

  bool ok() const { return !too_few && counterexample.empty(); }
};

// Builds graphs from the rule's examples and from its pattern, varies them, applies the rule once
// to each, and runs both sides on the reference device. The same seed gives the same outcome.
absl::StatusOr<RuleCheck> CheckRule(const Registry& registry, std::string_view rule,
                                    uint64_t seed = 0);

}  // namespace graphopt
