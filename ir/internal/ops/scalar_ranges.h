// The numbers that PyTorch refuses if the result's integer dtype cannot hold them, such as a bound
// or a fill. An operand of arithmetic or of a comparison is not one of them: it wraps around there.
#pragma once

#include <cstdint>
#include <optional>

#include "graphopt/ir/graph.h"

namespace graphopt {

struct ScalarRange {
  int64_t least = 0;
  int64_t most = 0;
};

// The integers that a parameter takes, or nothing if it takes all. As in PyTorch, an unsigned dtype
// takes their negatives too.
std::optional<ScalarRange> RangeOfScalar(const OpDef& def, int param, DType result);

// Refuses the first number that is out of its range. Symbolic ones are not looked at.
absl::Status CheckScalarRanges(const Graph& graph);

}  // namespace graphopt
