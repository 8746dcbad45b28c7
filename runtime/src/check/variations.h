// Graphs that differ a little from one on which a rule fires.
#pragma once

#include <optional>

#include "runtime/src/check/mentions.h"
#include "runtime/src/check/random.h"

namespace graphopt {

// Each gives nothing if the change leaves an op that type inference refuses.

// With another dtype, size, rank, constant, order of operands or the like.
std::optional<Graph> Varied(const Graph& graph, const Mentions& mentions, Random& random);
// With some of its dims of this size.
std::optional<Graph> Resized(const Graph& graph, int64_t size, Random& random);
// With one more dim.
std::optional<Graph> Deepened(const Graph& graph, Random& random);

// A copy without dead nodes and unused inputs, and with short names.
Graph Tidied(const Graph& graph);

}  // namespace graphopt
