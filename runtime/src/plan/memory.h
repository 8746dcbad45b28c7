// Which memory each buffer of a plan lies in, and for how long a run holds that.
#pragma once

#include <vector>

#include "runtime/src/plan/plan.h"

namespace graphopt {

// Whether the kernel can write the buffer `fresh` over `old`: each point reads that only where it
// stores, and computes what it stores there from it. `buffers` are the plan's, by the kernel's
// numbers.
bool MayOverwrite(const Kernel& kernel, const std::vector<int>& buffers, int old, int fresh);

// Sets each buffer's block, and the plan's exchanges, first write and peak. Temporaries share
// memory where their lives allow, and a kernel's result may go over an operand that is done with.
// `borrows` is as in PlanOptions.
void PlanMemory(Plan& plan, bool borrows);

}  // namespace graphopt
