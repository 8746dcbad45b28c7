// What the example compiler adds to graphopt: the op acme.swiglu, and its rules.
#pragma once

#include "absl/status/statusor.h"
#include "graphopt/patterns/registry.h"

namespace acme {

// The built-in ops and rules, with acme.swiglu, a rule that makes it and one that lowers it.
absl::StatusOr<graphopt::Registry> MakeRegistry();

}  // namespace acme
