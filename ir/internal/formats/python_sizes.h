// Symbolic sizes as PyTorch spells them: SymPy's srepr, and the Python text of a guard.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "ir/internal/sizes/size_expr.h"

namespace graphopt {

using SymbolFinder = std::function<absl::StatusOr<int64_t>(const std::string&)>;
// Gives the shape of the input at a path, or null. That of "L['x'].size()[0]" is {"x"}.
using ShapeFinder = std::function<const Ints*(std::span<const std::string>)>;

// A condition is 1 or 0. Unimplemented if it is no integer that we can compute exactly.
absl::StatusOr<int64_t> ParsePythonSize(std::string_view text, const SymbolFinder& symbol_of,
                                        const ShapeFinder& shape_of = nullptr);
absl::StatusOr<int64_t> ParsePythonSize(std::string_view text, const SymbolScope& symbols,
                                        const ShapeFinder& shape_of = nullptr);

// The size that a call such as "_operator.gt" gives. That is `recorded`, unless it holds only
// because PyTorch took no symbol for 0 or 1: `n > 0` is recorded as True.
int64_t SizeOfCall(std::string_view function, const Ints& operands, int64_t recorded);

}  // namespace graphopt
