// Dtypes that are not yet known, and conditions on them.
#pragma once

#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

enum class Trait : uint8_t {
  kSame,
  kIsFloat,
  kIsFp8,
  kIsReal,  // a float type of more than 8 bits
  kBytes,
  kComputeType,
  kHolds,      // HoldsEveryValue(), as rules call it
  kPromoted,   // NoDType() stands for no operand, and InvalidDType() for no common dtype
  kOutranked,  // the second if it is of a higher category, and else the first
};

Term TypeTerm(DType dtype);
Term NoDType();
Term InvalidDType();
// For a constant.
DType DTypeOf(Term term);
Term Ask(Trait trait, const Terms& dtypes);

inline Term Is(Term dtype, DType which) { return Equal(dtype, TypeTerm(which)); }
inline Term IsFloat(Term dtype) { return Ask(Trait::kIsFloat, {dtype}); }

// The innermost part of a term that can take only a few values: a dtype's variable, or a condition
// on sizes that is not within a coordinate. A default term if there is none.
Term FirstUnsettled(Term term);
// The constants that such a part can be.
Terms ValuesOf(Term unsettled);
// Whether some dtypes make it true, with each of its conditions on sizes taken as free.
bool Satisfiable(Term condition);

}  // namespace graphopt::prove
