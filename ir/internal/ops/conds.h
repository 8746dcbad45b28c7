// graphopt.cond(predicate, if_true, if_false) picks one of two values, as `where` does. But what
// only the other value needs cannot fail the run, whether by a check or by its sizes.
//
// So a branch is no region of the graph, and rules need know nothing of it: whether a node may fail
// follows from its uses.
#pragma once

#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

OpId CondOp();

// By node id: whether the node is there only for values that a cond may pass over. In a graph
// without a cond, none is. Linear time.
std::vector<bool> ConditionalNodes(const Graph& graph);

// For a lowered graph: makes each cond a `where`, and moves the checks of its branches behind it,
// where they count only if that branch was taken.
absl::Status DefineConds(Graph& graph);

}  // namespace graphopt
