// Products on oneDNN.
#pragma once

#include <span>
#include <string>

#include "runtime/src/plan.h"

namespace graphopt {

// As Target::Refusal().
std::string CpuRefusal(const Gemm& gemm);
Traffic CpuTraffic(const Gemm& gemm);
absl::Status RunOnCpu(const Gemm& gemm, std::span<void* const> buffers, int threads);

}  // namespace graphopt
