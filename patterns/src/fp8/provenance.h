// What each value of a graph is computed from: weights, gradients, or the inputs of a run.
#pragma once

#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/status.h"

namespace graphopt::fp8 {

struct Provenance {
  // The largest matrix among the module's weights that it depends on, if any.
  ValueId weight = {};
  bool from_user = false;  // it depends on a user input, or on random numbers
  bool varies = false;     // it may differ from one run to the next
  bool gradient = false;
};

// A name may hold characters that are special in a glob, so it also matches itself.
bool MatchesName(const std::string& glob, const std::string& name);

// By value id. `gradient_inputs` are globs, each of which must match an input.
absl::StatusOr<std::vector<Provenance>> TraceProvenance(
    const Graph& graph, const std::vector<std::string>& gradient_inputs);

}  // namespace graphopt::fp8
