// Turns graphopt.check nodes into plain arithmetic, so that no kernel has to stop a run.
#pragma once

#include "runtime/src/plan/plan.h"

namespace graphopt {

struct Checks {
  Verdict verdict;
  // An i64: the position of the first check that fails, or else their count. Absent without checks.
  ValueId first_failed;
};

// Removes the graph's checks.
absl::StatusOr<Checks> GatherChecks(Graph& graph);

}  // namespace graphopt
