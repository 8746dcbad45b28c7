// Lets a run take and give transposed or channels-last tensors without a copy.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt::python {

// The runtime's tensors are row-major. So where a graph records another dense layout for an input
// without data or for an output, this graph has the row-major tensor that is the same memory.
struct MemoryOrder {
  Graph graph;
  // For each such tensor, by the name that Executable gives it: its dims, the outermost first.
  std::map<std::string, std::vector<int64_t>> orders;
};

absl::StatusOr<MemoryOrder> InMemoryOrder(const Graph& graph);

}  // namespace graphopt::python
