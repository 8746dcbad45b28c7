// From a graph to the ops that a device runs.
#pragma once

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/executable.h"

namespace graphopt {

// Also checks the graph's guards on sizes. Symbols without a value take their examples.
absl::StatusOr<Graph> Sized(const Graph& graph, const SizeBindings& sizes);

// `graph` has plain sizes, and any generator that it needs. An error names every op that no rule
// lowers. With `has_host`, calls of unknown ops stay, as host steps.
absl::StatusOr<Graph> Lowered(Graph graph, const Registry& registry, Device device,
                              bool has_host = false);

}  // namespace graphopt
