// One vector loop for each primitive, compiled for several instruction sets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/internal/kernel.h"

namespace graphopt::cpu {

// Every set gives the same bits in a kernel, except in transcendental functions and NaNs' payloads.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };
Isa BestIsa();

// Loops have no scalar tail, so that an element's result does not depend on its place.
inline constexpr int64_t kLoopStep = 16;
inline constexpr int64_t kLineBytes = 64;

// Rows of elements. A uniform row is one number, repeated kLoopStep times.
struct Operand {
  std::byte* data = nullptr;
  int64_t row_step = 0;  // in bytes
  bool uniform = false;
};

// The first operand is the result, which is one of the others or overlaps none. The loop may change
// the array. `columns` is a multiple of kLoopStep, and neither count is 0.
using MapLoop = void (*)(Operand* operands, int64_t rows, int64_t columns);
// `operand` is the type of the last operand. After its index, a take has its buffer and a pointer
// to its last index.
MapLoop FindMapLoop(Primitive primitive, DType operand, DType result, Isa isa);
// Its operands are 16-bit codes, and a table with a result for each.
MapLoop FindLookupLoop(DType result);
// Writes first + row * row_stride + column * column_stride. It takes any counts.
using IndexLoop = void (*)(Operand result, int64_t first, int64_t row_stride, int64_t column_stride,
                           int64_t rows, int64_t columns);
IndexLoop FindIndexLoop(Isa isa);

// A reduction of some elements. Floats accumulate in f64.
struct Partial {
  int64_t count = 0;
  int64_t value = 0;  // the bits of an f64, or an i64
  double squares = 0;
};

// Dense rows of any length above zero.
struct Rows {
  const std::byte* data;
  int64_t step;  // in bytes
  int64_t rows;
  int64_t columns;

  template <typename T>
  [[gnu::always_inline]] const T* Row(int64_t row) const {
    return reinterpret_cast<const T*>(data + row * step);
  }
};

struct ReduceLoops {
  // These two merge into one result, and into one for each row.
  void (*add_all)(Partial& into, const Rows& elements);
  void (*add_rows)(Partial* into, const Rows& elements);
  // Each column has its own result, of `seen` rows so far. Rows are padded to kLoopStep.
  void (*add_columns)(void* values, double* squares, int64_t seen, const Rows& elements);
  void (*merge)(Partial& into, const Partial& other);
  // Writes one result, in the type of the elements.
  void (*finish)(const Partial& partial, int result, double correction, void* out);
};
ReduceLoops FindReduceLoops(Reduction::Kind kind, DType dtype, Isa isa);
// For the greatest absolute value of f32, bf16 or f16 elements. The result is an f32.
ReduceLoops FindAmaxLoops(DType dtype, Isa isa);

// For the maximum of a block with that side. Its operand is not uniform.
MapLoop FindBlockMaxLoop(Primitive primitive, int side, Isa isa);

// Some rows of bytes to fetch into the cache.
struct Stripes {
  const std::byte* data = nullptr;
  int64_t rows = 0;
  int64_t size_bytes = 0;  // of each
  int64_t step = 0;
};

// Strides are in elements.
struct Grid {
  int64_t row_stride;
  int64_t column_stride;
};
using CopyLoop = void (*)(void* to, Grid to_grid, const void* from, Grid from_grid, int64_t rows,
                          int64_t columns);
// Neither count is 0. A streaming copy writes whole cache lines straight to memory, without reading
// them first. Other threads may read them only after FinishStreaming().
CopyLoop FindCopyLoop(DType dtype, Isa isa, bool streaming = false);
void FinishStreaming();

}  // namespace graphopt::cpu
