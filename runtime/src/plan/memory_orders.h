// The pass that carries a memory order, such as channels last, through the graph.
#pragma once

#include "absl/status/status.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// The fuser stores each value in row-major order. So where ChooseDimOrders() wants another, this
// computes the value with its dims in that order, and makes the value itself a view of that.
// With `channels_last`, every convolution gets its tensors so.
absl::Status CarryMemoryOrders(Graph& graph, bool channels_last);

}  // namespace graphopt
