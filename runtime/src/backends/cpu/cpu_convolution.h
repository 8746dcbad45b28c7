// A convolution as the CPU multiplies it: the windows of its images are the rows of a matrix, which
// is never in memory whole. Any layout is right, and channels last is fast.
#pragma once

#include <string>
#include <vector>

#include "runtime/src/backends/cpu/multiplication.h"
#include "runtime/src/plan/convolution.h"

namespace graphopt {

// Why the CPU cannot do it, or an empty string.
std::string CpuRefusal(const Convolution& convolution);
// The input's gradient takes one for each offset within the strides, and one without taps has a k
// of 0. `next` is a Chain's kernel, or null.
std::vector<cpu::Multiplication> MultiplicationsOf(const Convolution& convolution,
                                                   const Kernel* next);

}  // namespace graphopt
