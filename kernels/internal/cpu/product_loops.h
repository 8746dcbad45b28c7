// The vector loops of which the CPU's products, convolutions and attention are made. Each runs on
// one thread, and none packs its operands or allocates.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

inline int64_t Padded(int64_t count) { return RoundUp(count, kLoopStep); }
// The distance between rows. An odd number of steps spreads a column over all sets of a cache.
inline int64_t Pitch(int64_t count) { return Padded(count) | kLoopStep; }

// result[m, n] = a[m, k] @ b[k, n], plus the old result if it `accumulates`.
template <typename Real>
struct TileProduct {
  int64_t m;
  int64_t n;
  int64_t k;
  const Real* a;
  Grid a_grid;
  const void* b;
  int64_t b_stride;
  Real* result;
  int64_t result_stride;
  bool accumulates;
  // multiply() fetches these in turn meanwhile, and leaves the rows that it did not get to.
  std::span<Stripes> ahead = {};
};

// A convolution in which each channel keeps to itself, along a line of pixels.
template <typename Real>
struct Filter {
  struct Tap {
    const void* first_pixel;
    Real* weights;
  };

  std::span<const Tap> taps;
  int64_t tap_stride;  // from one pixel to the next
  Real* pixels;
  int64_t pixel_stride;
  int64_t count;
  int64_t channels;
};

// `Real` is float or double. What is *stored* has the dtype that the loops were found for.
template <typename Real>
struct ProductLoops {
  // b is of Real, and `n` a multiple of kLoopStep. It is fastest with rows of `panel` elements.
  void (*multiply)(const TileProduct<Real>& product);
  int64_t panel;
  // For few rows, which read a stored b once. The rows of a are dense. In the first, b is [n, k],
  // and a's rows are padded to kLoopStep with zeros. In the second, the result's rows are padded.
  void (*multiply_by_rows)(const TileProduct<Real>& product);
  void (*multiply_in_order)(const TileProduct<Real>& product);
  // Sets each pixel to the sum of its stored taps times their weights.
  void (*filter)(const Filter<Real>& filter);
  // Adds to each weight the sum of its stored taps times their pixels.
  void (*filter_gradient)(const Filter<Real>& filter);
  // Of stored elements. The second is only for those that a bf16 holds.
  void (*widen)(void* to, const void* from, int64_t count);
  void (*widen_to_bf16)(void* to, const void* from, int64_t count);
  // Two rows of 16-bit elements become one of pairs.
  void (*interleave)(void* to, const void* even, const void* odd, int64_t count);
};

// result[i, j] = sums[i, j] * row_scales[i] * column_scales[j], plus the old result if it
// `accumulates`. `n` is a multiple of kLoopStep.
struct ScaledSums {
  int64_t m;
  int64_t n;
  const float* sums;
  const float* row_scales;
  const float* column_scales;
  float* result;
  int64_t stride;  // of both matrices
  bool accumulates;
};
using ScalingLoop = void (*)(const ScaledSums& work);
ScalingLoop FindScalingLoop(Isa isa);

// f64 for double. f32, bf16, f16, e4m3fn and e5m2 for float.
bool HasProductLoops(DType stored);
template <typename Real>
ProductLoops<Real> FindProductLoops(DType stored, Isa isa);

}  // namespace graphopt::cpu
