// The one form in which the CPU takes gemms and convolutions, and how its work is cut up.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/internal/kernel.h"
#include "runtime/src/backends/cpu/operand_matrix.h"
#include "runtime/src/plan/block_scales.h"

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
  // kRow kernel of all the result's rows and n columns, without reductions.
  Kernel finish;
  // As in a Gemm.
  GroupCut cut = GroupCut::kNone;
  int offsets_buffer = -1;
  // Those of a and b, if the finishing kernel cannot apply them. They are in a Gemm's buffers.
  std::vector<ScaleLayout> scales = {};

  bool ScalesBlocks() const { return !scales.empty() && scales[0].block_stride > 0; }
};

// A task takes some rows and columns of one item, and one part of the sum. It goes through that a
// block of depth at a time, and through its rows a strip at a time.
//
// The sizes of groups are not known yet, so they are cut as a typical one would be.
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

  Blocking(const Multiplication& whole, Isa isa, int most_threads);

  // oneDNN's blocks are compiled ahead, so a group's last strip is padded to one of a few heights.
  static constexpr int64_t kGroupRowStep = 32;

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
  bool revisits;     // whether a task may have several blocks of depth
};

}  // namespace graphopt::cpu
