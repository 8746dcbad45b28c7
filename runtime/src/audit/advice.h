// Choosing a recipe, and the layers to skip.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "runtime/internal/audit.h"

namespace graphopt::audit {

// Predicts the time of all calls under a recipe, with these layers left as they are.
using Timing = std::function<absl::StatusOr<double>(size_t, const std::set<std::string>&)>;

// One glob stands for a layer of every block, if it matches no layer but these.
std::vector<std::string> AsGlobs(const Audit& audit, const std::vector<std::string>& skipped);

absl::StatusOr<Audit::Advice> Advise(const Audit& audit, const Timing& seconds);

}  // namespace graphopt::audit
