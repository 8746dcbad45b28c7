// Attention on the CPU, a tile of scores at a time. The bits do not depend on the number of
// threads.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "kernels/internal/cpu/loops.h"
#include "runtime/src/plan/attention.h"

namespace graphopt {

// Empty if the CPU does it.
std::string CpuRefusal(const Attention& attention);
int64_t CpuScratchBytes(const Attention& attention, int threads);
// The scratch memory follows the attention's own buffers.
void RunOnCpu(const Attention& attention, std::span<void* const> buffers, int threads,
              cpu::Isa isa = cpu::BestIsa());

}  // namespace graphopt
