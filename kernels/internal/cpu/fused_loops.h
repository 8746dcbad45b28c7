// Loops that are generated in the process. Each does many instructions of a kernel, so that the
// values between them stay in vector registers.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

// False in a process that may not execute memory.
bool CanGenerateCode();
// Never with Isa::kBaseline, and never for f64.
bool CanFuse(const Kernel& kernel, int instr, Isa isa);
// What a fused instruction reads. A narrow integer becomes an f32 without passing through i64.
std::array<int, 3> FusedOperands(const Kernel& kernel, int instr);

struct FusedLoop {
  std::shared_ptr<const void> code;
  MapLoop loop;
  std::vector<int> operands;  // instructions. One of a narrower scope is read as uniform
};

// `members` have one scope and are in order, and `results` are among them. The loop takes the
// results, its operands, and then memory to prefetch, with elements of these dtypes.
//
// It gives the bits of the plain loops, except for NaNs' payloads, and for exp, tanh and erf.
FusedLoop FuseLoop(const Kernel& kernel, std::span<const int> members, std::span<const int> results,
                   std::span<const DType> prefetched, Isa isa);

}  // namespace graphopt::cpu
