// The launches that a bundle takes on a GPU.
#pragma once

#include "kernels/internal/bundle.h"
#include "kernels/internal/cuda/launches.h"
#include "kernels/internal/cuda/numbers.h"

namespace graphopt::cuda {

// `body` stands for the bundle's kernel, and its size must vary. All the launches have one text,
// and each has as many members as its arguments can describe.
Launches BundleLaunches(const Bundle& bundle, const Kernel& body, const Variation& variation);

}  // namespace graphopt::cuda
