// Turns random ops into pure arithmetic on graphopt.random_bits.
//
// The generator's state is one i64 key, which starts as a hash of the seed and goes up by one in
// each run. The counter of an element is its row-major position, plus 2^40 for each random op that
// comes before its own. No pass removes or reorders those, so rewriting a graph changes no draw.
#pragma once

#include <cstdint>
#include <optional>

#include "graphopt/ir/graph.h"

namespace graphopt {

// If the graph draws, it gains the input kGenerator, as its last. With a seed that is state, and
// without one each run must be given a key.
absl::Status AddGenerator(Graph& graph, std::optional<uint64_t> seed);
// `graph` has no symbolic sizes, and has been given its generator.
absl::Status DefineDraws(Graph& graph);

}  // namespace graphopt
