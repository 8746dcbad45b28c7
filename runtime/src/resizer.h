// Runs a graph with symbolic sizes: one executable for each shape, and the state that they share.
#pragma once

#include <list>
#include <utility>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/executable.h"

namespace graphopt {

class Resizer {
 public:
  Resizer(Graph graph, const Registry& registry, const RunOptions& options);

  // Makes the executable for these sizes the current one.
  absl::Status Select(const SizeBindings& sizes);
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs);
  const PlanSummary& plan() const { return executables_.front().second.plan(); }

 private:
  // Its written weights have no data. They are in `state_`, and go into each run as inputs.
  Graph graph_;
  TensorMap state_;
  Registry registry_;
  RunOptions options_;
  std::list<std::pair<SizeBindings, Executable>> executables_;  // the latest first
};

}  // namespace graphopt
