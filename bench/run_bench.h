// Makes a graph's runs a Google Benchmark, timed by the device.
#pragma once

#include <string>

#include "graphopt/ir/graph.h"

namespace graphopt::bench {

// On the GPU if there is one, and otherwise on the CPU; the label says which.
void RegisterRuns(const std::string& name, absl::StatusOr<Graph> graph);

// Runs what was registered. Gives main()'s status, which is 1 if any graph failed.
int RunRegistered();

}  // namespace graphopt::bench
