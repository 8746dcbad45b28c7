// Turns random ops into pure arithmetic on graphopt.random_bits.
//
// The generator's state is one i64 key, which starts as a hash of the seed and goes up by one in
// each run. The counter of an element is its row-major position, plus 2^40 for each random op that
// comes before its own. No pass removes or reorders those, so rewriting a graph changes no draw.
#pragma once

#include <cstdint>

#include "graphopt/ir/graph.h"

namespace graphopt {

// `graph` has no symbolic sizes. If it draws, it gains the written input kGenerator.
absl::Status DefineDraws(Graph& graph, uint64_t seed);

}  // namespace graphopt
