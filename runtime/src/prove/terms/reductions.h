// Sums and extremes over coordinates whose extents are not known.
#pragma once

#include "absl/functional/function_ref.h"
#include "ir/internal/ops/ops.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// New coordinates, whose numbers are free again when it ends.
class Indices {
 public:
  // The coordinate, which is 0 if the extent is 1.
  Term Add(Term extent);
  // Adds those that a kReduce binds, and gives what to substitute for them in its body.
  TermMap Open(Term reduce);

  Terms all;

 private:
  Scoped<int> scope_{Current().open_indices, Current().open_indices};
};

// `op` is kAdd, kMaximum or kMinimum. A sum of f64s starts at +0 and goes in row-major order. Over
// the reals, a sum is linear and has no order.
Term Reduce(Op op, const Terms& extents, absl::FunctionRef<Term(const Terms&)> element);
// The same for a body that already has its coordinates.
Term Close(Op op, Terms indices, Term body);

}  // namespace graphopt::prove
