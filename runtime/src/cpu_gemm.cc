#include "runtime/src/cpu_gemm.h"

#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <functional>

#include "kernels/src/cpu/small_product.h"
#include "runtime/src/cpu_convolution.h"
#include "runtime/src/gemms.h"

namespace graphopt {
namespace {

// Below this, waking threads takes longer than the work.
constexpr int64_t kLeastParallelElements = int64_t{1} << 15;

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

void RunSmall(const Gemm& gemm, std::span<void* const> buffers) {
  for (int64_t item = 0; item < gemm.batch; ++item) {
    const auto matrix = [&](const Gemm::Operand& operand, Gemm::Buffer buffer) {
      return cpu::SmallProduct::Matrix{
          static_cast<const float*>(buffers[buffer]) + operand.offset + item * operand.batch_stride,
          operand.column_major ? 1 : operand.leading_stride,
          operand.column_major ? operand.leading_stride : 1};
    };
    cpu::Multiply({gemm.m, gemm.n, gemm.k, static_cast<float>(gemm.alpha), gemm.bias || gemm.addend,
                   matrix(gemm.a, Gemm::kA), matrix(gemm.b, Gemm::kB),
                   static_cast<float*>(buffers[Gemm::kResult]) + item * gemm.m * gemm.n},
                  cpu::BestIsa());
  }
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
Traffic CpuTraffic(const Gemm& gemm) {
  Traffic traffic = LeastTraffic(gemm);
  if (gemm.bias || gemm.addend) {
    traffic.bytes_read += traffic.bytes_written;
    traffic.bytes_written *= 2;
  }
  return traffic;
}

absl::Status RunOnCpu(const Gemm& gemm, std::span<void* const> buffers, int threads) {
  StartResult(gemm, buffers, threads);
  if (cpu::IsSmallProduct(gemm.batch, gemm.m, gemm.n, gemm.k)) {
    RunSmall(gemm, buffers);
    return absl::OkStatus();
  }
  const LibraryThreads scope(threads);
  for (int64_t item = 0; item < gemm.batch; ++item) {
    const auto start = [&](const Gemm::Operand& operand, Gemm::Buffer buffer) {
      return static_cast<const float*>(buffers[buffer]) + operand.offset +
             item * operand.batch_stride;
    };
    const dnnl_status_t status = dnnl_sgemm(
        gemm.a.column_major ? 'T' : 'N', gemm.b.column_major ? 'T' : 'N', gemm.m, gemm.n, gemm.k,
        static_cast<float>(gemm.alpha), start(gemm.a, Gemm::kA), gemm.a.leading_stride,
        start(gemm.b, Gemm::kB), gemm.b.leading_stride, gemm.bias || gemm.addend ? 1 : 0,
        static_cast<float*>(buffers[Gemm::kResult]) + item * gemm.m * gemm.n, gemm.n);
    if (status != dnnl_success)
      return Internal("oneDNN's sgemm failed with status ", static_cast<int>(status));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
