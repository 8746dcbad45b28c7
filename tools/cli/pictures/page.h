// The page of `opt --html`.
#pragma once

#include <string>

#include "tools/cli/commands.h"
#include "tools/cli/pictures/history.h"

namespace graphopt::cli {

// `history` is of the rewrites from `original` to the rewritten graph.
absl::StatusOr<std::string> MakePage(const Flags& flags, const Graph& original,
                                     const Rewritten& rewritten, const History& history);

}  // namespace graphopt::cli
