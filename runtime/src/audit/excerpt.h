// A part of a graph as a graph of its own, at plain sizes.
#pragma once

#include <functional>
#include <vector>

#include "graphopt/ir/sizes.h"

namespace graphopt::audit {

struct Excerpt {
  // It has no outputs yet. Its inputs are named by their positions, so like parts print alike.
  Graph graph;
  std::vector<ValueId> sources;  // of its inputs, in the whole graph
  std::vector<ValueId> results;
};

using ValueTest = std::function<bool(ValueId)>;

// What computes `results` from inputs, from results of unknown ops, and from the values that `ends`
// takes. The inputs that `is_constant` takes keep their data.
absl::StatusOr<Excerpt> CutOut(const Graph& whole, const std::vector<ValueId>& results,
                               const ValueTest& ends, const SizeBindings& sizes,
                               const ValueTest& is_constant = nullptr);

}  // namespace graphopt::audit
