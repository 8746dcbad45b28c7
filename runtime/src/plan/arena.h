// Lets temporary buffers whose lives do not overlap share memory.
#pragma once

#include <vector>

#include "runtime/src/plan/plan.h"

namespace graphopt {

// Whether the kernel can write the buffer `fresh` over `old`: each point reads that only where it
// stores, and only to compute what it stores there. `buffers` are the plan's, by the kernel's
// numbers.
bool MayOverwrite(const Kernel& kernel, const std::vector<int>& buffers, int old, int fresh);

// Places each temporary, and sets arena_bytes. The largest choose first, each the lowest place that
// is free from its first step to its last, so that small ones fill the gaps and do not make them.
// A kernel's result may go over an operand that is done with, and a large result of the run lends
// its memory until it is written.
void PlaceInArena(Plan& plan);

}  // namespace graphopt
