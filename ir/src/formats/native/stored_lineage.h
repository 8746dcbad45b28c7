// In a .pb or .graph file, a graph's Lineage is some constants of bytes that nothing uses.
#pragma once

#include "graphopt/ir/graph.h"
#include "ir/internal/support/status.h"

namespace graphopt {

absl::StatusOr<Graph> WithStoredLineage(Graph graph);

// Removes those constants. If the nodes are not those that were stored, the program is lost.
absl::Status RestoreLineage(Graph& graph);

}  // namespace graphopt
