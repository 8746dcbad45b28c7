// Taking a rewritten graph back to the ops that PyTorch has.
#pragma once

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"
#include "graphopt/patterns/optimize.h"
#include "graphopt/patterns/registry.h"

namespace graphopt {

// Runs the lowering rules of the ops outside ATen, such as graphopt.quantize or one that you
// registered, and leaves ATen's ops as they are. Call it before saving a graph as .pt2.
// Unless autograd has been over the graph already, it `is_differentiated` later, and attention that
// was raised then gets what keeps its gradients.
absl::StatusOr<Report> LowerFusedOps(Graph& graph, const Registry& registry,
                                     bool is_differentiated = true);

}  // namespace graphopt
