// Turns work into launches, and decides which of its numbers their code holds.
#pragma once

#include "kernels/internal/bundle.h"
#include "kernels/internal/cuda/history.h"
#include "kernels/internal/cuda/launches.h"
#include "kernels/internal/kernel.h"
#include "kernels/internal/routine.h"

namespace graphopt::cuda {

// One serves all the plans of a graph. With static sizes, the code holds every number. If
// `sizes_vary`, it does so for the first plan, and then takes those that have varied as arguments.
// The bits of a result depend on `sizes_vary`, and never on which plans came before.
class Specializer {
 public:
  explicit Specializer(bool sizes_vary) : sizes_vary_(sizes_vary) {}

  Launches Of(const Kernel& kernel);
  Launches Of(const Bundle& bundle);
  Launches Of(const Routine& routine);
  void EndPlan() { history_.EndPlan(); }

 private:
  History::Lesson Observe(std::vector<int64_t> structure, const std::vector<int64_t>& numbers);

  bool sizes_vary_;
  History history_;
};

}  // namespace graphopt::cuda
