// Groups a graph's work into steps, for every back end alike.
#pragma once

#include "runtime/src/fuser/tasks.h"

namespace graphopt {

// Gives a plan without launchers, scratch memory or blocks. `fallbacks` go to the steps of their
// nodes.
absl::StatusOr<Plan> Fuse(const Job& job, Target& target, const Fallbacks& fallbacks);

}  // namespace graphopt
