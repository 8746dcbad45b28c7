// Groups a graph's work into steps, for every back end alike.
#pragma once

#include "runtime/internal/engine.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// Gives a plan without costs, scratch memory or arena. `fallbacks` go to the steps of their nodes.
absl::StatusOr<Plan> Fuse(const Graph& graph, const Interface& interface, Target& target,
                          const Fallbacks& fallbacks);

}  // namespace graphopt
