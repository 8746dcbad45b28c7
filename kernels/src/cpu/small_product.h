// Matrix products that are too small for oneDNN, whose first call spends over 10 ms on generating
// its kernels.
#pragma once

#include <cstdint>

#include "kernels/src/cpu/loops.h"

namespace graphopt::cpu {

// result[m, n] = alpha * a[m, k] @ b[k, n], plus the old result if it `accumulates`.
struct SmallProduct {
  struct Matrix {
    const float* data;
    int64_t row_stride;
    int64_t column_stride;
  };

  int64_t m;
  int64_t n;
  int64_t k;  // at least 1
  float alpha;
  bool accumulates;
  Matrix a;
  Matrix b;
  float* result;  // dense
};

// Whether all these products take only some microseconds.
bool IsSmallProduct(int64_t batch, int64_t m, int64_t n, int64_t k);

// On one thread. Every instruction set gives the same bits.
void Multiply(const SmallProduct& product, Isa isa);

}  // namespace graphopt::cpu
