// Products as cuBLASLt sees them, and the rules of its manual ("cublasLtMatmul").
#include <algorithm>
#include <bit>
#include <initializer_list>

#include "runtime/src/cuda/cuda_backend.h"

namespace graphopt::cuda {
namespace {

// A row-major [rows, columns] matrix is cuBLASLt's [columns, rows], and that is what it is to use.
LtProblem::Matrix Swapped(const Gemm::Operand& operand, int64_t rows, int64_t columns,
                          int64_t batch) {
  LtProblem::Matrix matrix{operand.dtype, columns, rows, operand.leading_stride,
                           batch > 1 ? operand.batch_stride : 0};
  if (operand.column_major) {
    std::swap(matrix.rows, matrix.columns);
    matrix.transposed = true;
  }
  const uint64_t steps =
      (operand.offset | matrix.batch_stride) * SizeBytes(operand.dtype) | kBufferAlignment;
  matrix.alignment = 1U << std::countr_zero(steps);
  return matrix;
}

bool IsOneOf(DType dtype, std::initializer_list<DType> choices) {
  return std::ranges::count(choices, dtype) > 0;
}

std::string BrokenFp8Rule(const LtProblem& problem, int compute_capability) {
  using enum DType;
  const auto& [a, b, d, batch, scaled, fast_accum] = problem;
  if (compute_capability < 89) return Cat("sm_", compute_capability, " has no FP8 matmul");
  if (!IsOneOf(a.dtype, {kE4M3FN, kE5M2}) || !IsOneOf(b.dtype, {kE4M3FN, kE5M2}))
    return "cuBLASLt has no fnuz types";
  if (a.dtype == kE5M2 && b.dtype == kE5M2) return "cuBLASLt does not multiply e5m2 by e5m2";
  if (!IsOneOf(d.dtype, {kF32, kBF16, kF16}))
    return Cat("an FP8 matmul is not asked for ", d.dtype);
  if (!a.transposed || b.transposed) return "FP8 operands must be dense along the contraction";
  if (a.rows % 16 != 0)
    return Cat("FP8 needs an inner size that is a multiple of 16, not ", a.rows);
  if (d.rows * SizeBytes(d.dtype) % 16 != 0)
    return Cat("FP8 needs result rows of a multiple of 16 bytes, not ",
               d.rows * SizeBytes(d.dtype));
  for (const LtProblem::Matrix* matrix : {&a, &b, &d}) {
    if (matrix->alignment < 16 || matrix->leading * SizeBytes(matrix->dtype) % 16 != 0)
      return "FP8 needs rows aligned to 16 bytes";
  }
  return "";
}

}  // namespace

// cuBLASLt is column-major, so it computes the transposed result from the swapped operands.
LtProblem DescribeForLt(const Gemm& gemm) {
  return {Swapped(gemm.b, gemm.k, gemm.n, gemm.batch),
          Swapped(gemm.a, gemm.m, gemm.k, gemm.batch),
          Swapped({gemm.result, false, gemm.n, gemm.m * gemm.n}, gemm.m, gemm.n, gemm.batch),
          gemm.batch,
          gemm.scaling != Gemm::Scaling::kNone,
          gemm.fast_accum};
}

std::string BrokenRule(const LtProblem& problem, int compute_capability) {
  using enum DType;
  const auto& [a, b, d, batch, scaled, fast_accum] = problem;
  if ((a.transposed ? a.columns : a.rows) != d.rows ||
      (b.transposed ? b.rows : b.columns) != d.columns ||
      (a.transposed ? a.rows : a.columns) != (b.transposed ? b.columns : b.rows) || d.transposed) {
    return "the shapes do not fit together";
  }
  for (const LtProblem::Matrix* matrix : {&a, &b, &d}) {
    if (matrix->leading < matrix->rows) return "a leading dimension is too small";
    if (std::max({matrix->leading, matrix->columns, batch}) > INT32_MAX)
      return "a size is above 2^31";
  }
  if (IsFp8(a.dtype) || IsFp8(b.dtype)) return BrokenFp8Rule(problem, compute_capability);
  if (scaled || fast_accum) return "only FP8 takes scales or fast accumulation";
  const bool narrow = IsOneOf(a.dtype, {kF16, kBF16});
  if (a.dtype != b.dtype || !(narrow || IsOneOf(a.dtype, {kF32, kF64})) ||
      !(d.dtype == a.dtype || (narrow && d.dtype == kF32))) {
    return Cat("cuBLASLt does not multiply ", a.dtype, " into ", d.dtype);
  }
  return a.dtype == kBF16 && compute_capability < 80
             ? Cat("sm_", compute_capability, " has no bf16 matmul")
             : "";
}

}  // namespace graphopt::cuda
