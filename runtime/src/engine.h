// What Executable runs a graph with: the reference evaluator or the interpreter.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/src/status.h"

namespace graphopt {

// What a run takes and gives.
struct Interface {
  struct Result {
    std::string name;
    ValueId value;
    // The weight that this becomes for the next run, or -1.
    int carried_to = -1;
  };

  explicit Interface(const Graph& graph);

  // Whether the caller passes this input to every run.
  static bool IsSupplied(const Input& input) { return input.value && !input.data; }

  std::vector<Result> results;
};

class Engine {
 public:
  virtual ~Engine() = default;
  // `inputs` has a place for each of the graph's inputs, filled for those that are supplied.
  // Gives a tensor for each of the interface's results.
  virtual absl::StatusOr<std::vector<Tensor>> Run(std::span<const Tensor> inputs) = 0;
};

}  // namespace graphopt
