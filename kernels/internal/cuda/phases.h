// The order in which a tile's threads work, where values wait for a maximum over several rows.
#pragma once

#include <vector>

#include "kernels/internal/kernel.h"

namespace graphopt::cuda {

// In each phase a thread goes through its vectors of a band of blocks. All but the last only find
// maxima, so that no store stands between their loads.
struct Phase {
  // Element-scope instructions, in order. Those in `recalled` are not computed again.
  std::vector<int> instrs;
  std::vector<int> recalled;
  // Those of `instrs` that stay in registers for a later phase.
  std::vector<int> held;
  // They are known after the phase, and so is what `follows` from maxima alone, such as a scale.
  std::vector<int> maxima;
  std::vector<int> follows;
};

std::vector<Phase> PhasesOf(const Kernel& kernel);

}  // namespace graphopt::cuda
