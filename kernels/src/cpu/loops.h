// One vector loop for each primitive, compiled for several instruction sets.
#pragma once

#include <cstdint>

#include "kernels/src/kernel.h"

namespace graphopt::cpu {

// Every set gives the same bits, except in the C library's transcendental functions.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };
Isa BestIsa();

// Loops have no scalar tail, so that an element's result does not depend on its place.
inline constexpr int64_t kLoopStep = 64;

// `count` is a multiple of kLoopStep, and `out` overlaps no operand.
using MapLoop = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);
// `operand` is the type of the last operand. A take's `b` is its buffer, and `c` its last index.
MapLoop FindMapLoop(Primitive primitive, DType operand, DType result, Isa isa);

// A reduction of some elements. Floats accumulate in f64.
struct Partial {
  int64_t count = 0;
  int64_t value = 0;  // the bits of an f64, or an i64
  double squares = 0;
};

struct ReduceLoops {
  // These two take any count above zero.
  Partial (*reduce)(const void* elements, int64_t count);
  // Adds one row to a separate reduction for each column, which have seen `rows` rows so far.
  void (*add_row)(void* values, double* squares, int64_t rows, const void* elements, int64_t count);
  void (*merge)(Partial& into, const Partial& other);
  // Writes one result, in the type of the elements.
  void (*finish)(const Partial& partial, int result, double correction, void* out);
};
ReduceLoops FindReduceLoops(Reduction::Kind kind, DType dtype, Isa isa);

// For kMaxAcross and kMaxDown, on dense rows of at most kLoopStep columns.
using BlockMaxLoop = void (*)(void* out, const void* elements, int64_t rows, int64_t columns);
BlockMaxLoop FindBlockMaxLoop(Primitive primitive, Isa isa);

// Strides are in elements.
struct Grid {
  int64_t row_stride;
  int64_t column_stride;
};
using CopyLoop = void (*)(void* to, Grid to_grid, const void* from, Grid from_grid, int64_t rows,
                          int64_t columns);
CopyLoop FindCopyLoop(DType dtype, Isa isa);

}  // namespace graphopt::cpu
