// The ops of random.def: which calls draw, and their type inference.
#pragma once

#include "ir/src/infer.h"
#include "ir/src/ops.h"

namespace graphopt {

inline bool DrawsRandomNumbers(const Graph& graph, NodeId node) {
  return IsLibraryOp(OpOf(graph, node)) && !graph.op_def(node).pure;
}

// Dropout and attention are each two ops: a pure one, and one that draws. Given either, and checked
// arguments, this gives the one that they call for. It gives any other op as it is.
OpId FormOfCall(OpId op, const Args& args);
// The pure one of such a pair, which is what a rule means by the name.
OpId FormWithoutDraws(OpId op);

namespace infer {

Function Dropout, FeatureDropout, NativeDropout, RandomReals, Bernoulli, RandomOfSize, Uniform,
    Normal, NormalOfSize, NormalLike, Exponential, RandomIntegers, RandomIntegersLike,
    RandomPermutation;

absl::Status CheckProbability(const Arg& p);

}  // namespace infer
}  // namespace graphopt
