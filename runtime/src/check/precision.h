// Running a graph as a function of real numbers, and measuring what rounding can do to it.
#pragma once

#include <vector>

#include "graphopt/ir/graph.h"
#include "runtime/src/check/random.h"

namespace graphopt {

// A graph of ops that the reference device evaluates, with f64 in place of f16, bf16 and f32
// wherever an op takes that. With `rounds_numbers`, a number that a pointwise op would round to 16
// bits is rounded all the same. Refuses a graph that does arithmetic in 8 bits, or has a custom op.
absl::StatusOr<Graph> Widened(const Graph& graph, bool rounds_numbers);

struct Outcome {
  std::vector<Tensor> results;  // as Interface orders them
  // Whether finite operands gave an infinity, other than by dividing by zero.
  bool overflowed = false;
  bool met_infinity = false;
};

// A relative error to put on each result that arithmetic would round.
struct Noise {
  DType precision;
  Random& random;
};

// Runs such a graph by the reference evaluator. Inputs are cast to its types.
absl::StatusOr<Outcome> RunNodes(const Graph& graph, const TensorMap& inputs,
                                 const Noise* noise = nullptr);

}  // namespace graphopt
