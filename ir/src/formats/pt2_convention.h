// What a graph's metadata keeps of how PyTorch calls the program.
#pragma once

#include "graphopt/ir/graph.h"
#include "ir/src/formats/json.h"

namespace graphopt {

// `program` is the root of the JSON that `graph` was read from.
void KeepCallingConvention(const Json& program, Graph& graph);

}  // namespace graphopt
