// Which back end a graph runs on.
#pragma once

#include <memory>
#include <string>

#include "runtime/src/backends/cuda/cuda_backend.h"

namespace graphopt {

struct ChosenDevice {
  Device device;  // never kAuto
  std::shared_ptr<Backend> backend;
  std::string name;
};

// Unless it `will_run`, kCuda needs no GPU. `for_cuda` gets its TF32 flags from `options`.
absl::StatusOr<ChosenDevice> ChooseDevice(const RunOptions& options, bool will_run,
                                          cuda::BackendOptions for_cuda = {});

}  // namespace graphopt
