// Runs a graph with symbolic sizes: one executable for each shape, and the state that they share.
#pragma once

#include <list>
#include <utility>

#include "graphopt/ir/sizes.h"
#include "graphopt/runtime/executable.h"

namespace graphopt {

class Resizer {
 public:
  Resizer(Graph graph, const Registry& registry, TensorMap carried, const RunOptions& options);

  // Makes the executable for these sizes the current one.
  absl::Status Select(const SizeBindings& sizes);
  absl::Status SelectFor(const TensorMap& inputs);
  // It holds the state, and hands it on to the next that is selected.
  Executable& current() { return executables_.front().second; }

 private:
  Graph graph_;
  Registry registry_;
  TensorMap carried_;
  RunOptions options_;
  std::list<std::pair<SizeBindings, Executable>> executables_;  // the latest first
};

}  // namespace graphopt
