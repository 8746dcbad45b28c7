// Timing a graph on its device.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "graphopt/runtime/executable.h"

namespace graphopt {

struct BenchmarkOptions {
  // 0 means as many as fit in about a second, from 3 to 1,000.
  int runs = 0;
  // Also times each step, in further runs, and a copy to compare them with.
  bool per_step = false;
};

struct Timing {
  double min_ms = 0;
  double median_ms = 0;
};

struct BenchmarkResult {
  int runs = 0;
  Timing whole;

  // The rest is for `per_step`. One for each step of the executable's plan().
  std::vector<Timing> steps;
  // A plain copy on the device. It reads and writes `copy_bytes` in all, as many as the largest
  // step does, but at least 2 MiB and at most 1 GiB.
  Timing copy;
  int64_t copy_bytes = 0;
};

// Warms up, and then times runs on inputs that are already on the device. A GPU is timed by its
// own events, and nothing is transferred meanwhile. Every run advances the executable's state.
// Times on kCudaEmu are those of the emulator, and say nothing about a GPU.
absl::StatusOr<BenchmarkResult> Benchmark(Executable& executable, const TensorMap& inputs,
                                          const BenchmarkOptions& options = {});

}  // namespace graphopt
