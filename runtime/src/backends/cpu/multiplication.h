// The one form in which the CPU takes gemms and convolutions, and how its work is cut up.
#pragma once

#include <cstdint>

#include "kernels/internal/kernel.h"
#include "runtime/src/backends/cpu/operand_matrix.h"

namespace graphopt::cpu {

// sums[batch, m, n] = a[m, k] @ b[k, n], in f32 or f64.
struct Multiplication {
  // In the other two, a is the windows of a convolution whose n channels each keep to themselves.
  // kFilter has m pixels and k taps, and kFilterGradient m taps and k pixels.
  enum class Form : uint8_t { kMatrices, kFilter, kFilterGradient };

  Form form = Form::kMatrices;
  int64_t batch = 1;
  int64_t m = 1;
  int64_t n = 1;
  int64_t k = 1;
  OperandMatrix a;
  OperandMatrix b;
  // Whether every run has the same b.
  bool constant_b = false;
  // Runs on each block of sums while that is in the cache, and reads it as its last buffer. It is a
  // kRow kernel of batch * m rows and n columns, without reductions.
  Kernel finish;
};

// A task takes some rows and columns of one item, and one part of the sum. It goes through that a
// block of depth at a time, and through its rows a strip at a time.
//
// Only the method, the depth and the parts decide the order of a sum, and the threads change none.
struct Blocking {
  enum class Method : uint8_t {
    kByRows,   // few rows, times b's columns where they lie
    kInOrder,  // few rows, times b's rows where they lie
    kTiles,    // b is packed into panels, and widened
    kBf16,     // the same for oneDNN
    kFilter,
    kFilterGradient,
  };

  Blocking(const Multiplication& problem, Isa isa, int most_threads);

  bool PacksB() const { return method == Method::kTiles || method == Method::kBf16; }

  Method method;
  int size;       // of an element that is multiplied
  int64_t panel;  // columns come in multiples of this
  int64_t depth;
  int64_t depth_blocks;
  int64_t parts;
  int64_t strip;
  int64_t rows;
  int64_t columns;
  int64_t row_blocks;
  int64_t column_blocks;
  int64_t tasks;
  int threads;
  bool fetches;      // what comes next, while it multiplies
  bool packs_ahead;  // all of b, once
};

}  // namespace graphopt::cpu
