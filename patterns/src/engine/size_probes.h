// Asking a callback that knows only numbers about a graph with symbolic sizes.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "graphopt/ir/graph.h"

namespace graphopt {

// Calls `holds` at the example sizes, at the ends of the symbols' ranges and at some sizes between.
// Meanwhile the types and constants of `graph`, and `bindings`, have plain numbers. Gives the first
// sizes at which it is false, as text, which is empty for a graph without symbols.
std::optional<std::string> SizesWhereFalse(Graph& graph, std::span<Arg> bindings,
                                           absl::FunctionRef<bool()> holds);

}  // namespace graphopt
