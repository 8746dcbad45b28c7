// Turns graphopt.check nodes into plain arithmetic, so that no kernel has to stop a run.
#pragma once

#include <string>
#include <vector>

#include "runtime/internal/engine.h"

namespace graphopt {

struct CheckedInterface {
  Interface interface;
  std::vector<std::string> messages;  // of the checks, in order
};

// Removes the graph's checks. If there were any, the interface has the extra result that
// Plan::checks describes, and each new state in it is the old one when a check fails.
absl::StatusOr<CheckedInterface> GatherChecks(Graph& graph);

}  // namespace graphopt
