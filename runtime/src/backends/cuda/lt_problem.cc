// Products as cuBLASLt sees them, and the rules of its manual ("cublasLtMatmul").
#include <algorithm>
#include <bit>
#include <initializer_list>
#include <tuple>

#include "ir/internal/ops/ops.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt::cuda {
namespace {

using ScaleMode = LtProblem::ScaleMode;

// A row-major [rows, columns] matrix is cuBLASLt's [columns, rows], and that is what it is to use.
LtProblem::Matrix Swapped(const Gemm::Operand& operand, int64_t rows, int64_t columns,
                          int64_t batch, bool tiled = false) {
  LtProblem::Matrix matrix{operand.dtype, columns, rows, operand.leading_stride,
                           batch > 1 ? operand.batch_stride : 0};
  matrix.tile_scales = tiled;
  if (operand.column_major) {
    std::swap(matrix.rows, matrix.columns);
    matrix.transposed = true;
  }
  const uint64_t steps =
      (operand.offset | matrix.batch_stride) * SizeBytes(operand.dtype) | kLentAlignment;
  matrix.alignment = 1U << std::countr_zero(steps);
  return matrix;
}

bool IsOneOf(DType dtype, std::initializer_list<DType> choices) {
  return std::ranges::count(choices, dtype) > 0;
}

std::string BrokenFp8Rule(const LtProblem& problem, int compute_capability) {
  using enum DType;
  const auto& [a, b, d] = std::tie(problem.a, problem.b, problem.d);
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

std::string BrokenProductRule(const LtProblem& problem, int compute_capability) {
  using enum DType;
  const auto& [a, b, d] = std::tie(problem.a, problem.b, problem.d);
  if ((a.transposed ? a.columns : a.rows) != d.rows ||
      (b.transposed ? b.rows : b.columns) != d.columns ||
      (a.transposed ? a.rows : a.columns) != (b.transposed ? b.columns : b.rows) || d.transposed) {
    return "the shapes do not fit together";
  }
  for (const LtProblem::Matrix* matrix : {&a, &b, &d}) {
    if (matrix->leading < matrix->rows) return "a leading dimension is too small";
    if (std::max({matrix->leading, matrix->columns, problem.batch}) > INT32_MAX)
      return "a size is above 2^31";
  }
  if (IsFp8(a.dtype) || IsFp8(b.dtype)) return BrokenFp8Rule(problem, compute_capability);
  if (problem.scale_mode != ScaleMode::kNone || problem.fast_accum)
    return "only FP8 takes scales or fast accumulation";
  const bool narrow = IsOneOf(a.dtype, {kF16, kBF16});
  if (a.dtype != b.dtype || !(narrow || IsOneOf(a.dtype, {kF32, kF64})) ||
      !(d.dtype == a.dtype || (narrow && d.dtype == kF32))) {
    return Cat("cuBLASLt does not multiply ", a.dtype, " into ", d.dtype);
  }
  return a.dtype == kBF16 && compute_capability < 80
             ? Cat("sm_", compute_capability, " has no bf16 matmul")
             : "";
}

std::string BrokenScaleRule(const LtProblem& problem, int compute_capability) {
  if (problem.scale_mode == ScaleMode::kOuterVector && compute_capability != 90)
    return Cat("sm_", compute_capability, " has no rowwise scales");
  if (problem.scale_mode == ScaleMode::kBlocksOf32 && compute_capability < 100)
    return Cat("sm_", compute_capability, " has no block scales");
  if (problem.scale_mode == ScaleMode::kBlocksOf32 && problem.a.rows % kMxBlockSize != 0)
    return "block scales need whole blocks";
  if (problem.scale_mode == ScaleMode::kBlocksOf128) {
    if (compute_capability != 90)
      return Cat("sm_", compute_capability, " has no scales for blocks of 128");
    if (problem.a.tile_scales && problem.b.tile_scales)
      return "only one operand may have a scale for each tile";
    // The manual asks for multiples of 4. Transformer Engine has found that it takes 8.
    if (problem.d.rows % 8 != 0 || problem.d.columns % (problem.b.tile_scales ? 4 : 8) != 0)
      return "blocks of 128 need a result whose sizes are multiples of 8";
  }
  return problem.scale_mode > ScaleMode::kScalar && problem.batch > 1
             ? "a batch takes only one scale for each operand"
             : "";
}

std::string BrokenEpilogueRule(const LtProblem& problem) {
  const DType result = problem.d.dtype;
  const bool fp8_to_f32 = IsFp8(problem.a.dtype) && result == DType::kF32;
  if (!IsUsableAlpha(problem.alpha)) return "an alpha of zero would hide the operands' NaNs";
  if (problem.c && problem.c != result)
    return Cat("cuBLASLt does not add ", *problem.c, " to a result of ", result);
  if (const DType bias = fp8_to_f32 ? DType::kBF16 : result; problem.bias && problem.bias != bias)
    return Cat("cuBLASLt takes a bias of ", bias, " here, not ", *problem.bias);
  // The manual is silent, but NVIDIA's own tests do not count on it.
  return fp8_to_f32 && problem.activation == LtProblem::Activation::kGelu
             ? "cuBLASLt has no GELU from FP8 to f32"
             : "";
}

ScaleMode ModeOf(Gemm::Scaling scaling) {
  switch (scaling) {
    case Gemm::Scaling::kTensor: return ScaleMode::kScalar;
    case Gemm::Scaling::kRow: return ScaleMode::kOuterVector;
    case Gemm::Scaling::kMx: return ScaleMode::kBlocksOf32;
    case Gemm::Scaling::kBlockwise: return ScaleMode::kBlocksOf128;
    default: return ScaleMode::kNone;
  }
}

LtProblem::Activation EpilogueOf(Gemm::Activation activation) {
  switch (activation) {
    case Gemm::Activation::kRelu: return LtProblem::Activation::kRelu;
    case Gemm::Activation::kGeluTanh: return LtProblem::Activation::kGelu;
    default: return LtProblem::Activation::kNone;
  }
}

}  // namespace

// cuBLASLt is column-major, so it computes the transposed result from the swapped operands.
LtProblem DescribeForLt(const Gemm& gemm) {
  return {.a = Swapped(gemm.b, gemm.k, gemm.n, gemm.batch, gemm.tiled[1]),
          .b = Swapped(gemm.a, gemm.m, gemm.k, gemm.batch, gemm.tiled[0]),
          .d = Swapped({gemm.result, false, gemm.n, gemm.m * gemm.n}, gemm.m, gemm.n, gemm.batch),
          .batch = gemm.batch,
          .scale_mode = ModeOf(gemm.scaling),
          // The block-scaled kernels have no such mode.
          .fast_accum = gemm.fast_accum && !gemm.ScalesInsideSum(),
          .alpha = gemm.alpha,
          .bias = gemm.bias,
          .c = gemm.addend,
          .activation = EpilogueOf(gemm.activation)};
}

LtOperands OperandsForLt(const Gemm& gemm, std::span<void* const> buffers) {
  const auto start = [&](const Gemm::Operand& operand, Gemm::Buffer buffer) {
    return static_cast<std::byte*>(buffers[buffer]) + operand.offset * SizeBytes(operand.dtype);
  };
  const bool scaled = gemm.scaling != Gemm::Scaling::kNone;
  return {.a = start(gemm.b, Gemm::kB),
          .b = start(gemm.a, Gemm::kA),
          .d = buffers[Gemm::kResult],
          .scale_a = scaled ? buffers[Gemm::kScaleB] : nullptr,
          .scale_b = scaled ? buffers[Gemm::kScaleA] : nullptr,
          .bias = gemm.bias ? buffers[gemm.bias_buffer()] : nullptr,
          .c = gemm.addend ? buffers[gemm.addend_buffer()] : nullptr};
}

std::string ProblemText(const LtProblem& problem) {
  constexpr std::array kScales = {"", ", scalar scales", ", vector scales", ", block scales",
                                  ", scales for blocks of 128"};
  constexpr std::array kActivations = {"", ", relu", ", gelu"};
  const auto matrix = [&](const LtProblem::Matrix& one) {
    return Cat(TensorType{one.dtype, {one.rows, one.columns}}, one.transposed ? "'" : "", " ld ",
               one.leading, " align ", one.alignment, one.tile_scales ? " in tiles" : "",
               problem.batch > 1 ? Cat(" stride ", one.batch_stride) : "");
  };
  return Cat("cuBLASLt A ", matrix(problem.a), ", B ", matrix(problem.b), ", D ", matrix(problem.d),
             problem.batch > 1 ? Cat(", batch ", problem.batch) : "",
             kScales[static_cast<size_t>(problem.scale_mode)], problem.tf32 ? ", TF32" : "",
             problem.fast_accum ? ", fast accumulation" : "",
             problem.bias ? Cat(", bias ", *problem.bias) : "",
             kActivations[static_cast<size_t>(problem.activation)]);
}

std::string BrokenRule(const LtProblem& problem, int compute_capability) {
  std::string rule = BrokenProductRule(problem, compute_capability);
  if (rule.empty()) rule = BrokenScaleRule(problem, compute_capability);
  return rule.empty() ? BrokenEpilogueRule(problem) : rule;
}

}  // namespace graphopt::cuda
