// How far two right ways of computing a result may differ.
#pragma once

#include <vector>

#include "graphopt/ir/graph.h"

namespace graphopt {

// The relative error, in the 2-norm, that a few roundings to `dtype` can explain.
double ToleranceOf(DType dtype);

// By value. 0 where every device must give the same bits. After an op whose last bits may differ,
// it is that of the coarsest dtype on the way, since a rounding to it can then flip. With
// `all_inexact`, all arithmetic counts as such an op.
std::vector<double> Tolerances(const Graph& graph, bool all_inexact);

}  // namespace graphopt
