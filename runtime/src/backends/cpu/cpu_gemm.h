// Products on the CPU: on oneDNN, unless they are tiny or have few rows.
#pragma once

#include <span>
#include <string>

#include "runtime/src/plan/plan.h"

namespace graphopt {

// Why the CPU cannot do this product, or an empty string.
std::string CpuRefusal(const Gemm& gemm);
Cost CpuCost(const Gemm& gemm, int threads);
absl::Status RunOnCpu(const Gemm& gemm, std::span<void* const> buffers, int threads);

}  // namespace graphopt
