// What a run of a graph takes and gives.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/support/status.h"

namespace graphopt {

// The name, as an input and in the state, of the random number generator's seed and step. Only
// compiled graphs have it, and it is no result of Executable::Run().
inline constexpr std::string_view kGenerator = "random.generator";

struct Interface {
  struct Result {
    std::string name;
    ValueId value;
    // The input that this is written to, or -1.
    int written_to = -1;
  };

  // The outputs that are tensors, then the inputs that are written, and among those, if it is
  // `with_buffers`, the buffers that are not.
  explicit Interface(const Graph& graph, bool with_buffers = true);

  // Whether the caller passes this input to every run, unless it is carried.
  static bool IsSupplied(const Input& input) { return input.value && !input.data; }
  // The name of the result that holds an input after a run.
  static std::string NameAfterRun(const Input& input);

  std::vector<Result> results;
};

}  // namespace graphopt
