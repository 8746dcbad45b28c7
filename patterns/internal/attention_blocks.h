// Attention as other nodes, a block of queries at a time, for a device that refuses it and for
// PyTorch. A block takes only the keys that it sees.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// How many rows of scores to hold at a time. The number of blocks is bounded.
int64_t BlockRows(int64_t rows, int64_t columns);

// These replace a graphopt.attend or graphopt.attend_backward node.

// By gemms and ops that kernels take. With symbolic lengths, there is one block. Gives the first
// product of each block.
absl::StatusOr<std::vector<NodeId>> ReplaceWithProducts(Graph& graph, NodeId node);
// By one such node for each block, which it gives. The node has a mask whose gradient nothing uses,
// no dropout, and no symbolic size.
absl::StatusOr<std::vector<NodeId>> SplitAttention(Graph& graph, NodeId node, int64_t block_rows);

}  // namespace graphopt
