// Writes into a part of a part of a tensor, as `cache[layer][:, position] = row` makes them.
#pragma once

#include "absl/status/status.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// PyTorch spells such a write as an update of a copy of the inner part, which is then scattered
// into each part around it. This makes it one update of the whole, which can be done in place.
absl::Status FlattenUpdates(Graph& graph);

}  // namespace graphopt
