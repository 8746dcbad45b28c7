// A gemm as the CPU multiplies it.
#pragma once

#include <string>

#include "runtime/src/backends/cpu/multiplication.h"
#include "runtime/src/plan/work.h"

namespace graphopt {

// Why the CPU cannot do this product, or an empty string.
std::string CpuRefusal(const Gemm& gemm);
// `next` is a Chain's kernel, or null.
cpu::Multiplication MultiplicationOf(const Gemm& gemm, const Kernel* next);

}  // namespace graphopt
