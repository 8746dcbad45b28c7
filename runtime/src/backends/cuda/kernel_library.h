// The kernels of one back end. Each source is compiled once, whichever plans use it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/src/backends/cuda/seam.h"
#include "runtime/src/plan/plan.h"

namespace graphopt::cuda {

// Some kernels, without a platform's text. Equal kernels are there once.
struct Source {
  std::string text;
  std::vector<std::string> names;
};

class KernelLibrary {
 public:
  // Their launchers work after the next Compile(), and while the library lives.
  Selection Select(const Kernel& kernel);
  Selection Select(const Routine& routine);
  // A device assert.
  Selection Select(const Verdict& verdict);

  // Of the kernels that are not compiled yet.
  Source PendingSource() const;
  // Compiles those together, or finds them in the cache on disk, whose faults go to `warn`.
  absl::Status Compile(Seam& seam, const std::function<void(const absl::Status&)>& warn);

 private:
  using Entry = std::pair<const std::string, KernelCall>;  // by its source, which has no name

  Launcher Add(std::string source, LaunchShape shape, int num_buffers, bool has_counters);

  std::map<std::string, KernelCall> kernels_;
  std::vector<Entry*> pending_;
};

// What a library would compile for these steps.
Source GenerateSource(std::span<const Step* const> steps);

}  // namespace graphopt::cuda
