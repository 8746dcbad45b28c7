// Arithmetic on f64 and i64, and the conversions that every dtype's casts are made of. An element
// of a narrower dtype is the f64 or the i64 that has its value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "ir/internal/ops/ops.h"
#include "runtime/src/prove/terms/term.h"

namespace graphopt::prove {

// kIdentical tells the two zeros apart, and takes all NaNs for one.
enum class Comparison : uint8_t { kEqual, kLess, kIdentical };

Term FloatConstant(double value);
Term BitsConstant(int64_t value);

// An integer among the operands becomes a float, unless another is an i64.
Term Machine(Op op, Terms operands);
Term Compare(Comparison comparison, Term a, Term b);
// Of the kinds from kRound to kDecode.
Term Conversion(Kind kind, DType dtype, Term value, bool is_unsigned = false);
// Whether the term's form shows that `dtype` holds its value.
bool Fits(Term value, DType dtype);

// evaluation.cc

// 1 for an even function, -1 for an odd one, and else 0.
int ParityOf(Op op);
double EvaluateFloatOp(Op op, double a, double b);

// The bits of an f64 or an i64. A condition is the i64 0 or 1.
union Cell {
  double real;
  int64_t integer;
};
Cell CellOf(Term constant);
Term ConstantOf(Sort sort, Cell cell);
// Computes `count` results of a node of this file, or of a kNot, kAnd or kIf, from its operands'.
void Evaluate(const Node& node, std::span<const Cell* const> operands, Cell* results, size_t count);

}  // namespace graphopt::prove
