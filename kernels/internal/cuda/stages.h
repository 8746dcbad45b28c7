// The launches that a routine takes on a GPU.
#pragma once

#include "kernels/internal/cuda/launches.h"
#include "kernels/internal/routine.h"

namespace graphopt::cuda {

// Their number grows with the logarithm of a row's length, or of a put's index. If `sizes_vary`,
// their code holds no size. A put moves less than its traffic if its index repeats or skips rows.
Launches RoutineLaunches(const Routine& routine, bool sizes_vary);

}  // namespace graphopt::cuda
