// Which calls draw random numbers.
#pragma once

#include "ir/internal/ops/ops.h"

namespace graphopt {

inline bool DrawsRandomNumbers(const Graph& graph, NodeId node) {
  return IsLibraryOp(OpOf(graph, node)) && !graph.op_def(node).pure;
}

// Dropout and attention are each two ops: a pure one, and one that draws. Given either, and checked
// arguments, this gives the one that they call for. It gives any other op as it is.
OpId FormOfCall(OpId op, const Args& args);
// The pure one of such a pair, which is what a rule means by the name.
OpId FormWithoutDraws(OpId op);
// The other one, or a default id for an op of no pair.
OpId FormWithDraws(OpId op);

}  // namespace graphopt
