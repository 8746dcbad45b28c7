// Keeps attention that is written out, as two products with a softmax between, from holding all
// its scores.
#pragma once

#include "absl/status/status.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// Finds each large product that goes only into another, by way of ops that keep its rows apart and
// reduce along them, and repeats that chain for one block of rows after another.
absl::Status SplitIntoRowBlocks(Graph& graph);

}  // namespace graphopt
