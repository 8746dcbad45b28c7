// The page of `opt --html` and `audit --html`.
#pragma once

#include <string>

#include "runtime/internal/audit.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {

// As RewriteLoaded(), and gives the page that shows each rewrite.
absl::StatusOr<std::string> RewriteForPage(const Flags& flags, Rewritten& rewritten,
                                           const Audit* audit = nullptr);

}  // namespace graphopt::cli
