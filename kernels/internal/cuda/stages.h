// The launches that a routine takes on a GPU.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/internal/routine.h"

namespace graphopt::cuda {

struct Stage {
  std::string call;  // of a template in device/routines.cuh
  int64_t blocks = 1;
  int shared_bytes = 0;
  // A put reads less than this if its index repeats or skips rows.
  Traffic traffic;
};

struct Stages {
  std::vector<Stage> list;
  int64_t scratch_bytes = 0;
};

// Their number grows with the logarithm of a row's length, or of a put's index.
Stages StagesOf(const Routine& routine);

// The kernel of one stage. It takes its pointers as GenerateKernel()'s do.
std::string GenerateStage(std::string_view name, const Routine& routine, int stage);

}  // namespace graphopt::cuda
