// Values that are put together from parts: cat, stack and padding.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "graphopt/ir/graph.h"
#include "ir/internal/core/views.h"

namespace graphopt {

// A value, or else the constant `fill`, and where in the whole it goes.
struct Piece {
  ValueId value;
  StridedView place;
  Arg fill = {};
};

// The pieces, none of them empty, that cover the node's result exactly once. Nothing if the node is
// neither a cat or stack nor a box scattered into a constant.
std::optional<std::vector<Piece>> PiecesOf(const Graph& graph, NodeId node);

// Where rows are joined from two computed or sliced halves and then computed with, as in a rotary
// embedding or a gated activation's gradient, turns the join into a choice between the halves. That
// needs no buffer.
absl::Status ChooseBetweenHalves(Graph& graph);

}  // namespace graphopt
