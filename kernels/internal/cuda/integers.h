// Arithmetic on i64 takes a GPU twice the registers and at least twice the instructions.
#pragma once

#include <vector>

#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// A kernel that stores the same values, and computes in i32 each i64 that is sure to fit. Each use
// of a constant gets an instruction of its own, so that the kernel's structure does not change when
// a size happens to equal another constant.
Kernel NarrowIntegers(const Kernel& kernel);

// By instruction, whether neighbours along the last dim can have different values.
std::vector<bool> DiffersByLane(const Kernel& kernel);

}  // namespace graphopt::cuda
