#include "runtime/src/backends/cpu/cpu_gemm.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "ir/internal/support/out_of_memory.h"
#include "kernels/internal/cpu/small_product.h"
#include "kernels/internal/cpu/wide_product.h"
#include "runtime/src/backends/cpu/library_threads.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

// Below this, waking threads takes longer than the work.
constexpr int64_t kLeastParallelElements = int64_t{1} << 15;
// An f32 sum of this many terms is still good to about 1e-6.
constexpr int64_t kTermsOfRun = 4096;

// Sets the result to the bias plus the addend, for the library to add the product to.
void StartResult(const Gemm& gemm, std::span<void* const> buffers, int threads) {
  auto* result = static_cast<float*>(buffers[Gemm::kResult]);
  const auto* bias = static_cast<const float*>(gemm.bias ? buffers[gemm.bias_buffer()] : nullptr);
  const auto* addend =
      static_cast<const float*>(gemm.addend ? buffers[gemm.addend_buffer()] : nullptr);
  if (bias == nullptr && (addend == nullptr || addend == result)) return;
  const int64_t rows = gemm.batch * gemm.m;
#pragma omp parallel for num_threads(threads) if (rows * gemm.n >= kLeastParallelElements)
  for (int64_t row = 0; row < rows; ++row) {
    const float* first = addend != nullptr ? addend + row * gemm.n : bias;
    if (addend != nullptr && bias != nullptr) {
      std::transform(first, first + gemm.n, bias, result + row * gemm.n, std::plus());
    } else {
      std::copy_n(first, gemm.n, result + row * gemm.n);
    }
  }
}

cpu::MatrixProduct ProductOf(const Gemm& gemm, std::span<void* const> buffers, int64_t item) {
  const auto matrix = [&](const Gemm::Operand& operand, Gemm::Buffer buffer) {
    return cpu::MatrixProduct::Matrix{
        static_cast<const float*>(buffers[buffer]) + operand.offset + item * operand.batch_stride,
        operand.column_major ? 1 : operand.leading_stride,
        operand.column_major ? operand.leading_stride : 1};
  };
  return {gemm.m,
          gemm.n,
          gemm.k,
          static_cast<float>(gemm.alpha),
          gemm.bias || gemm.addend,
          matrix(gemm.a, Gemm::kA),
          matrix(gemm.b, Gemm::kB),
          static_cast<float*>(buffers[Gemm::kResult]) + item * gemm.m * gemm.n};
}

bool IsSmall(const Gemm& gemm) { return cpu::IsSmallProduct(gemm.batch, gemm.m, gemm.n, gemm.k); }

bool IsWide(const Gemm& gemm) {
  return !IsSmall(gemm) && cpu::IsWideProduct(gemm.m, gemm.n, gemm.k, cpu::BestIsa());
}

absl::Status RunInLibrary(const Gemm& gemm, const cpu::MatrixProduct& product) {
  const dnnl_status_t status =
      dnnl_sgemm(gemm.a.column_major ? 'T' : 'N', gemm.b.column_major ? 'T' : 'N', gemm.m, gemm.n,
                 product.k, product.alpha, product.a.data, gemm.a.leading_stride, product.b.data,
                 gemm.b.leading_stride, product.accumulates ? 1 : 0, product.result, gemm.n);
  if (status == dnnl_success) return absl::OkStatus();
  if (status == dnnl_out_of_memory) return OutOfMemory();
  return Internal("oneDNN's sgemm failed with status ", static_cast<int>(status));
}

// With one row or column, oneDNN adds all the terms of a sum one after another in f32, and applies
// alpha to an operand, which may overflow. Such a product is taken in runs, and finished in f64.
bool IsTakenInRuns(const Gemm& gemm) {
  return !IsSmall(gemm) && (gemm.m == 1 || gemm.n == 1) &&
         (gemm.k > 4 * kTermsOfRun || gemm.alpha != 1);
}

absl::Status RunInRuns(const Gemm& gemm, const cpu::MatrixProduct& product, void* scratch) {
  const std::span totals(static_cast<double*>(scratch), gemm.m * gemm.n);
  std::ranges::fill(totals, 0);
  cpu::MatrixProduct run = product;
  run.alpha = 1;
  run.accumulates = false;
  run.result = reinterpret_cast<float*>(totals.data() + totals.size());
  for (int64_t first = 0; first < product.k; first += kTermsOfRun) {
    run.k = std::min(kTermsOfRun, product.k - first);
    run.a.data = product.a.data + first * product.a.column_stride;
    run.b.data = product.b.data + first * product.b.row_stride;
    GO_RETURN_IF_ERROR(RunInLibrary(gemm, run));
    std::transform(totals.begin(), totals.end(), run.result, totals.begin(), std::plus());
  }
  for (size_t i = 0; i < totals.size(); ++i) {
    const double term = gemm.alpha * totals[i];
    product.result[i] = static_cast<float>(product.accumulates ? product.result[i] + term : term);
  }
  return absl::OkStatus();
}

int64_t ScratchBytes(const Gemm& gemm, int threads) {
  if (IsWide(gemm)) return cpu::WideScratchBytes(gemm.m, gemm.k, threads);
  return IsTakenInRuns(gemm) ? gemm.m * gemm.n * int64_t{sizeof(double) + sizeof(float)} : 0;
}

}  // namespace

std::string CpuRefusal(const Gemm& gemm) {
  constexpr DType kF32 = DType::kF32;
  if (gemm.a.dtype != kF32 || gemm.result != kF32) return "the CPU's library multiplies only f32";
  if (gemm.bias.value_or(kF32) != kF32 || gemm.addend.value_or(kF32) != kF32)
    return "the CPU's library adds only f32";
  if (!IsUsableAlpha(gemm.alpha)) return "an alpha of zero would hide the operands' NaNs";
  return gemm.activation != Gemm::Activation::kNone ? "the CPU's sgemm has no activation" : "";
}

// The result's start is written and read again. That is an upper bound for a sum in place.
Cost CpuCost(const Gemm& gemm, int threads) {
  Traffic traffic = LeastTraffic(gemm);
  if (gemm.bias || gemm.addend) {
    traffic.bytes_read += traffic.bytes_written;
    traffic.bytes_written *= 2;
  }
  return {traffic, ScratchBytes(gemm, threads)};
}

absl::Status RunOnCpu(const Gemm& gemm, std::span<void* const> buffers, int threads) {
  StartResult(gemm, buffers, threads);
  std::optional<LibraryRun> scope;
  if (!IsSmall(gemm) && !IsWide(gemm)) scope.emplace(threads);
  for (int64_t item = 0; item < gemm.batch; ++item) {
    const cpu::MatrixProduct product = ProductOf(gemm, buffers, item);
    if (IsSmall(gemm)) {
      cpu::Multiply(product, cpu::BestIsa());
    } else if (IsWide(gemm)) {
      cpu::MultiplyWide(product, cpu::BestIsa(), buffers.back(), threads);
    } else if (IsTakenInRuns(gemm)) {
      GO_RETURN_IF_ERROR(RunInRuns(gemm, product, buffers.back()));
    } else {
      GO_RETURN_IF_ERROR(RunInLibrary(gemm, product));
    }
  }
  return absl::OkStatus();
}

}  // namespace graphopt
