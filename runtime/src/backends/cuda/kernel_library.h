// The kernels of one back end. Each source is compiled once, whichever plans use it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/internal/cuda/specializer.h"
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
  // `sizes_vary` is as for a Specializer.
  explicit KernelLibrary(bool sizes_vary = false) : specializer_(sizes_vary) {}

  // Their launchers work after the next Compile(), and while the library lives.
  Selection Select(const Kernel& kernel) { return Add(specializer_.Of(kernel)); }
  Selection Select(const Bundle& bundle) { return Add(specializer_.Of(bundle)); }
  Selection Select(const Routine& routine) { return Add(specializer_.Of(routine)); }
  // A device assert.
  Selection Select(const Verdict& verdict);

  // Of the kernels that are not compiled yet.
  Source PendingSource() const;
  // Ends a plan. Compiles those together, or finds them in the cache on disk, whose faults go to
  // `warn`.
  absl::Status Compile(Seam& seam, const std::function<void(const absl::Status&)>& warn);

 private:
  using Entry = std::pair<const std::string, KernelCall>;  // by its source, which has no name

  Selection Add(Launches launches);
  // It is empty until the source is compiled.
  const KernelCall& CallOf(std::string source);

  Specializer specializer_;
  std::map<std::string, KernelCall> kernels_;
  std::vector<Entry*> pending_;
};

// What a library would compile for these steps.
Source GenerateSource(std::span<const Step* const> steps);

}  // namespace graphopt::cuda
