// Gathers independent kernels with one body into bundles, so that a list of tensors takes one
// launch.
#pragma once

#include <optional>

#include "kernels/internal/bundle.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {

// A kernel as a bundle of one, if a bundle can hold it.
std::optional<Bundle> AsBundle(Kernel kernel);
// Equal for two bundles just if their members can share one.
Ints BodyOf(const Bundle& bundle);

// Moves each kernel up into the latest step with its body, if nothing between them is in the way: a
// host step, a verdict, an access to memory that either writes, or the release of a large buffer
// before which the kernel would allocate its own. It comes before launches are selected and memory
// is planned, and takes linear time.
void BundleSteps(Plan& plan);

}  // namespace graphopt
