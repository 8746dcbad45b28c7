// A cuBLASLt call by its definition. It reads its buffers as the manual says that the library does,
// and shares no code with what lays them out.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <tuple>
#include <vector>

#include "ir/internal/ops/ops.h"
#include "runtime/src/backends/emulator/device.h"
#include "runtime/src/backends/fp8_sums.h"

namespace graphopt::cuda {
namespace {

using Matrix = LtProblem::Matrix;
using ScaleMode = LtProblem::ScaleMode;

enum Site : uint8_t { kA, kB, kD, kScaleA, kScaleB, kBias, kC };

double Activate(LtProblem::Activation activation, double x, bool relu_drops_nan) {
  if (activation == LtProblem::Activation::kRelu)
    return x < 0 || (relu_drops_nan && std::isnan(x)) ? 0 : x;
  if (activation == LtProblem::Activation::kNone) return x;
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

class Evaluation {
 public:
  Evaluation(const LtProblem& problem, const LtOperands& operands, const EmulatorOptions& options,
             const AccessCheck& may_access)
      : problem_(problem),
        operands_(operands),
        options_(options),
        may_access_(may_access),
        inner_(problem.a.transposed ? problem.a.rows : problem.a.columns) {}

  absl::Status Run() {
    const auto& [a, b, d] = std::tie(problem_.a, problem_.b, problem_.d);
    for (const auto& [start, alignment] : {std::pair(operands_.a, a.alignment),
                                           {operands_.b, b.alignment},
                                           {operands_.c, d.alignment},
                                           {operands_.d, d.alignment},
                                           {operands_.scale_a, 16},
                                           {operands_.scale_b, 16},
                                           {operands_.bias, 16}}) {
      if (reinterpret_cast<uintptr_t>(start) % alignment != 0)
        return Internal("a buffer of a matmul is less aligned than declared");
    }
    if (operands_.d == operands_.a || operands_.d == operands_.b)
      return Internal("a matmul writes over its operand");
    GO_ASSIGN_OR_RETURN(const auto scales_a, ReadScales(operands_.scale_a, d.rows, kScaleA));
    GO_ASSIGN_OR_RETURN(const auto scales_b, ReadScales(operands_.scale_b, d.columns, kScaleB));
    for (int64_t item = 0; item < problem_.batch; ++item) {
      const std::vector<double> left = ReadLines(a, operands_.a, item, !a.transposed, kA);
      const std::vector<double> right = ReadLines(b, operands_.b, item, b.transposed, kB);
      for (int64_t column = 0; column < d.columns; ++column) {
        for (int64_t row = 0; row < d.rows; ++row) {
          double total = 0;
          for (int64_t first = 0, run = 0; first < inner_; first += RunLength(), ++run) {
            const int64_t length = std::min(RunLength(), inner_ - first);
            const double part = Sum(std::span(left).subspan(row * inner_ + first, length),
                                    std::span(right).subspan(column * inner_ + first, length));
            total += part * scales_a[row * Runs() + run] * scales_b[column * Runs() + run];
          }
          Finish(total, row, Index(d, item, row, column));
        }
      }
    }
    return absl::OkStatus();
  }

 private:
  // The terms of a sum fall into runs that share their scales.
  int64_t RunLength() const {
    if (problem_.scale_mode == ScaleMode::kBlocksOf128) return 128;
    return problem_.scale_mode == ScaleMode::kBlocksOf32 ? 32 : inner_;
  }
  int64_t Runs() const { return CeilDiv(inner_, RunLength()); }

  double Sum(std::span<const double> a, std::span<const double> b) const {
    return options_.narrow_fp8_sums && IsFp8(problem_.a.dtype)
               ? NarrowFp8Sum(a, b, problem_.fast_accum)
               : std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  static int64_t Index(const Matrix& matrix, int64_t item, int64_t row, int64_t column) {
    return item * matrix.batch_stride + column * matrix.leading + row;
  }

  double Read(DType dtype, const void* start, int64_t index, Site site) {
    const std::byte* address = static_cast<const std::byte*>(start) + index * SizeBytes(dtype);
    Tensor& element = elements_[site];
    if (!element) element = Tensor({dtype, {}});
    if (may_access_(address, SizeBytes(dtype), 1, site, false))
      std::memcpy(element.data(), address, SizeBytes(dtype));
    return element.GetFloat(0);
  }

  // One matrix of the batch, row after row or else column after column.
  std::vector<double> ReadLines(const Matrix& matrix, const void* start, int64_t item, bool by_rows,
                                Site site) {
    std::vector<double> values(matrix.rows * matrix.columns);
    for (int64_t column = 0; column < matrix.columns; ++column) {
      for (int64_t row = 0; row < matrix.rows; ++row) {
        values[by_rows ? row * matrix.columns + column : column * matrix.rows + row] =
            Read(matrix.dtype, start, Index(matrix, item, row, column), site);
      }
    }
    return values;
  }

  // For each line, the scale of each run.
  absl::StatusOr<std::vector<double>> ReadScales(const void* start, int64_t lines, Site site) {
    std::vector<double> scales(lines * Runs(), 1);
    if (problem_.scale_mode == ScaleMode::kNone) return scales;
    if (problem_.scale_mode == ScaleMode::kBlocksOf128) {
      // Lines are neighbours. Tiles run along the sum, in columns of a multiple of 4.
      const bool tiles = (site == kScaleA ? problem_.a : problem_.b).tile_scales;
      for (int64_t run = 0; run < Runs(); ++run) {
        double scale = 0;
        for (int64_t line = 0; line < lines; ++line) {
          const int64_t index = tiles ? line / 128 * RoundUp(Runs(), 4) + run : run * lines + line;
          if (!tiles || line % 128 == 0) scale = Read(DType::kF32, start, index, site);
          scales[line * Runs() + run] = scale;
        }
      }
      return scales;
    }
    if (problem_.scale_mode != ScaleMode::kBlocksOf32) {
      const int64_t step = problem_.scale_mode == ScaleMode::kOuterVector ? 1 : 0;
      for (int64_t line = 0; line < lines; ++line)
        scales[line] = Read(DType::kF32, start, line * step, site);
      return scales;
    }
    // Tiles of 128 lines by 4 runs, which are read whole.
    const int64_t tiles_across = CeilDiv(Runs(), 4);
    for (int64_t line = 0; line < RoundUp(lines, 128); ++line) {
      for (int64_t run = 0; run < tiles_across * 4; ++run) {
        const int64_t tile = line / 128 * tiles_across + run / 4;
        const int64_t within = line % 32 * 16 + line % 128 / 32 * 4 + run % 4;
        const double scale = Read(DType::kE8M0, start, tile * 512 + within, site);
        if (line < lines && run < Runs()) {
          scales[line * Runs() + run] = scale;
        } else if (scale != 0x1p-127) {
          return Internal("block scales are not padded with zero bytes");
        }
      }
    }
    return scales;
  }

  void Finish(double product, int64_t row, int64_t index) {
    double value = problem_.alpha * product;
    if (problem_.c) value += Read(*problem_.c, operands_.c, index, kC);
    if (problem_.bias) value += Read(*problem_.bias, operands_.bias, row, kBias);
    result_.SetFloat(0, Activate(problem_.activation, value, options_.relu_drops_nan));
    const size_t size = result_.bytes().size();
    std::byte* address = static_cast<std::byte*>(operands_.d) + index * size;
    if (may_access_(address, size, 1, kD, true)) std::memcpy(address, result_.data(), size);
  }

  const LtProblem& problem_;
  const LtOperands& operands_;
  const EmulatorOptions& options_;
  const AccessCheck& may_access_;
  const int64_t inner_;
  std::array<Tensor, kC + 1> elements_;  // by site, to decode in
  Tensor result_{{problem_.d.dtype, {}}};
};

}  // namespace

absl::Status EvaluateByDefinition(const LtProblem& problem, const LtOperands& operands,
                                  const EmulatorOptions& options, const AccessCheck& may_access) {
  return Evaluation(problem, operands, options, may_access).Run();
}

}  // namespace graphopt::cuda
