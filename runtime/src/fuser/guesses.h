// A graph may offer a guess at a number, as where(eq(number, guess), guess, number). If the number
// comes from a reduction, the kernel that makes that reduction goes ahead with the guess. A second
// launch then makes anew what depended on it, or leaves at once if the guess was right.
#pragma once

#include <span>
#include <vector>

#include "graphopt/ir/graph.h"
#include "kernels/internal/kernel.h"

namespace graphopt {

// The guess, if the node has that form.
ValueId GuessOf(const Graph& graph, NodeId node);

// By instruction: whether it is computed from one of the `sources`, or is one.
std::vector<bool> Downstream(const Kernel& kernel, std::span<const int> sources);

bool WaitsForAReduction(const Kernel& kernel, int instr);

}  // namespace graphopt
