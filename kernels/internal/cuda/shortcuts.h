// Groups of primitives that a GPU computes in fewer instructions than it takes for each in turn.
#pragma once

#include <string>

#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// Whether several divisions are by this instruction, as a gate and its gradient both divide by
// 1 + exp(-x). Beside vi, the code must then define byi as its SharedDivisors.
bool IsSharedDivisor(const Kernel& kernel, int index);

// A call of device/lanes.cuh that gives exactly the instruction's value, or an empty string. It
// names instruction i as vi, and only such as the instruction depends on.
std::string ShortcutFor(const Kernel& kernel, int index);

}  // namespace graphopt::cuda
