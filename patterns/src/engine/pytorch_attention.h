// What raised attention needs in a program that PyTorch will run.
#pragma once

#include "absl/status/status.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// Gives each attention that a rule made the operands that PyTorch's fused kernels take. If the
// program `is_differentiated` later, rows that a mask absorbs also get the gradients that they had
// when they were written out.
absl::Status FitAttentionToPyTorch(Graph& graph, bool is_differentiated);

}  // namespace graphopt
