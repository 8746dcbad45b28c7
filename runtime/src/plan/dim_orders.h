// Chooses the order in which each value's dims lie in memory.
#pragma once

#include <optional>
#include <vector>

#include "graphopt/ir/graph.h"
#include "ir/internal/core/views.h"

namespace graphopt {

// The dims of a value whose size is not 1, from the outermost in memory to the innermost.
using DimOrder = Ints;

DimOrder RowMajorOrder(const Ints& shape);
DimOrder ChannelsLastOrder(const Ints& shape);
// The address of each element of a dense tensor.
StridedView LayoutInOrder(const Ints& shape, const DimOrder& order);

// How a node can be written for values that lie in other orders.
enum class Reordering : uint8_t {
  kNone,  // its operands and results are row-major
  kView,
  kPointwise,  // also a check, and a take with its index
  kCat,
  kPadding,
  kReduction,
  kConvolution,
};

// A take from within the planes of its source, which are the last dims, as pooling reads an image.
struct PlaneTake {
  StridedView starts;  // of each element's plane in the source
  ValueId places;      // in a plane
  int64_t plane_size;
};
std::optional<PlaneTake> AsPlaneTake(const Graph& graph, NodeId node);

struct DimOrders {
  std::vector<DimOrder> orders;         // by value, and empty for row-major
  std::vector<Reordering> reorderings;  // by node
};

// Starts at each view that transposes, and spreads the order that makes it dense in both
// directions, until other views undo it or it meets a value that must be row-major. That order is
// kept if fewer elements are then transposed. Gives nothing if none is. Linear time.
std::optional<DimOrders> ChooseDimOrders(const Graph& graph, bool channels_last);

}  // namespace graphopt
