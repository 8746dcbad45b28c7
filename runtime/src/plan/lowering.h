// From a graph to the ops that a device runs.
#pragma once

#include "graphopt/runtime/executable.h"

namespace graphopt {

// Symbolic sizes take their examples. An error names every op that no rule lowers.
absl::StatusOr<Graph> Lowered(const Graph& graph, const Registry& registry, Device device,
                              uint64_t seed);

}  // namespace graphopt
