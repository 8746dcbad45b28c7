// Tensors that the host lays out: inputs, outputs, and the operands and results of its own steps.
#pragma once

#include <map>
#include <vector>

#include "runtime/internal/guest.h"

namespace graphopt {

struct Edges {
  // With each of those tensors as it lies in memory, and a view between that and its users.
  Graph graph;
  std::vector<Layout> outputs;             // those that are tensors
  std::vector<std::vector<Layout>> calls;  // by host step: its operands, then its results
};

// `graph` has plain sizes. `strides` has those of the inputs, by position, that are not row-major;
// a written one must be dense. The other tensors have the strides that the graph records where
// those are dense, and are otherwise row-major.
absl::StatusOr<Edges> LayOutEdges(Graph graph, const std::map<int, Ints>& strides);

}  // namespace graphopt
