// The loops between the products of the CPU's attention. Each runs on one thread, within the cache.
#pragma once

#include <cstdint>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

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

// `Real` is float or double. Every `count` is a multiple of kLoopStep.
template <typename Real>
struct AttentionLoops {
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
