// From a case in which a proof failed, to graphs on which to look for a counterexample.
#pragma once

#include <vector>

#include "runtime/src/check/checker.h"
#include "runtime/src/prove/meanings/meanings.h"
#include "runtime/src/prove/solving/goals.h"

namespace graphopt::prove {

// `roots` are those of the current case.
std::vector<Suspect> SuspectsOf(const Registry& registry, Z3& z3, const Arrays& roots,
                                const Doubt& doubt);

}  // namespace graphopt::prove
