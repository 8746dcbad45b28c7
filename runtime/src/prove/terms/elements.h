// Elements of tensors, and what casts and pointwise ops make of them: bit for bit, or over the
// reals, as the context says. Over the reals these may split the case on a dtype.
#pragma once

#include "ir/internal/ops/ops.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// A kOpaque term's first argument is its dtype.
enum class Opaque : uint8_t { kSize, kAnyOp, kCast, kWrapped, kIntegerOp, kOutsideDomain };

Term Element(int place, Term dtype);
Term Read(int place, Term dtype, const Terms& coordinates);
Term OpaqueElement(Opaque what, const Terms& args);
// As an f64, or as a real.
Term ValueOfSize(Term size);

Term Cast(Term from, Term to, Term value);
Term Bitcast(Term from, Term to, Term value);
// A Python number as an element. `kind` is bool, i64, or f32 for a float.
Term CastNumber(Term kind, Term value, Term to);
// The result of arithmetic in f64, or in i64, as an element.
Term Stored(Term dtype, bool is_float, Term value);

// A function of floats, such as exp or maximum.
Term Math(Op op, const Terms& args);
Term TanhGelu(Term x);

// Bits of `variant`, for the ops that have them.
enum Variant : uint8_t { kHasLow = 1, kHasHigh = 2, kByTanh = 1, kSquares = 1, kTakesRoots = 2 };

inline bool GivesBool(Op op) {
  return (op >= Op::kEq && op <= Op::kLogicalOr) || (op >= Op::kIsNan && op <= Op::kLogicalNot);
}

// A pointwise op on operands that were cast to `common`. A number that the op takes as it is
// follows them as an f64.
Term Apply(Op op, int variant, Term common, const Terms& operands);

}  // namespace graphopt::prove
