// Delayed scaling, in which the scale that earlier steps left is a hint.
#pragma once

#include "graphopt/patterns/fp8.h"
#include "patterns/src/fp8/builder.h"

namespace graphopt::fp8 {

// The largest power of two that takes `amax` no further than the format's `limit`.
// It is NaN unless the amax is finite.
ValueId FittedScale(Builder& add, ValueId amax, ValueId limit);

struct HintedScale {
  ValueId scale;
  // The same number, spelled so that a plan casts by the hint in the pass that finds the amax.
  ValueId guessed;
};

// The hint if it suits the amax, and else the fitted scale.
HintedScale CheckHint(Builder& add, ValueId hint, ValueId amax, DType dtype);

// The hint and the amaxes, newest first, that one step leaves for the next.
struct History {
  ValueId hint;
  ValueId amaxes;
};

// The amaxes lie along the last dim of `shape`. There `amax`, `limit` and the hint have a size
// of 1.
History Advanced(Builder& add, const History& old, const Ints& shape, ValueId amax, ValueId limit,
                 const Fp8Options& options);

}  // namespace graphopt::fp8
