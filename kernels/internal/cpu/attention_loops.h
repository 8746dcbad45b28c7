// The vector loops of which the CPU's attention is made. Each runs on one thread, on tiles that are
// in the cache, so that none packs its operands or allocates.
#pragma once

#include <cstdint>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

// Rows are padded to a multiple of this, and so is every `count` below.
inline constexpr int64_t kTileStep = 16;

// result[m, n] = a[m, k] @ b[k, n], plus the old result if it `accumulates`.
template <typename Real>
struct TileProduct {
  int64_t m;
  int64_t n;
  int64_t k;
  const Real* a;
  Grid a_grid;
  const Real* b;
  int64_t b_stride;
  Real* result;
  int64_t result_stride;
  bool accumulates;
};

struct Columns {
  int64_t first;
  int64_t end;
};

// Draws for consecutive counters, as graphopt.random_bits gives them.
struct Draws {
  int64_t counter;
  int64_t key;
  int64_t bits;   // the mask of those that count
  int64_t bound;  // below which a weight is kept
};

// `Real` is float or double.
template <typename Real>
struct AttentionLoops {
  // `n` is a multiple of kTileStep.
  void (*multiply)(const TileProduct<Real>& product);
  // For few rows, with b as [n, k]. `k` is a multiple of kTileStep, and the rows of a are dense.
  void (*multiply_by_rows)(const TileProduct<Real>& product);

  // Writes 0 for true and -inf for false. This takes any count.
  void (*bias_of_flags)(Real* bias, const uint8_t* flags, int64_t count);
  // Widens `columns`, by whole steps, until only -inf lies outside them.
  Columns (*include_visible)(const Real* bias, int64_t count, Columns columns);
  // This passes over NaNs.
  Real (*largest)(const Real* row, int64_t count);
  // Replaces x with exp(x - shift), and gives their sum. What would be subnormal becomes 0.
  Real (*exponentiate)(Real* row, int64_t count, Real shift);
  // Writes `kept` or 0 for each draw.
  void (*draw)(Real* factors, int64_t count, const Draws& draws, Real kept);
  void (*scale)(Real* row, int64_t count, Real factor);
  // Replaces x with (x - shift) * factor.
  void (*weigh)(Real* row, int64_t count, Real shift, const Real* factors);
};

template <typename Real>
AttentionLoops<Real> FindAttentionLoops(Isa isa);

}  // namespace graphopt::cpu
