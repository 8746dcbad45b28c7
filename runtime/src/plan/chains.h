// Joins a product and the pointwise kernel after it into one step, for a target that can run the
// kernel on each block of the product while that is in its cache.
#pragma once

#include "runtime/src/plan/plan.h"

namespace graphopt {

// It comes before launches are selected and memory is planned, and takes linear time.
void ChainSteps(Plan& plan);

}  // namespace graphopt
