// Integers and reals, as sums of products of atoms.
#pragma once

#include "ir/internal/ops/ops.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// A monomial or an atom, and its coefficient or its exponent.
using Weighted = absl::InlinedVector<std::pair<Term, long double>, 4>;

// The monomial of a constant is 1, which has no factors.
Weighted MonomialsOf(Term polynomial);
Weighted FactorsOf(Term monomial);
Term SumOf(Weighted monomials);
Term ProductOf(Weighted factors);

// OutOfReach unless it is finite.
Term Number(long double value);
// a + weight * b
Term Plus(Term a, Term b, long double weight);
Term Times(Term a, Term b);
Term Power(Term a, int exponent);
// Adds to the context's domain that `a` is not zero.
Term Inverse(Term a);
Term Quotient(Term a, Term divisor);
Term Larger(Term a, Term b);
// A function of real numbers, such as exp.
Term Function(Op op, const Terms& args);

Term Zero(Term a);
Term Positive(Term a);
// True only if its form, with what the case knows of single atoms, shows it.
bool IsNonNegative(Term a);

}  // namespace graphopt::prove
