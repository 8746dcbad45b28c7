// Matrix products, with their scales and epilogues.
#include <functional>
#include <numeric>
#include <type_traits>
#include <vector>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/views.h"
#include "ir/internal/ops/products.h"
#include "runtime/src/backends/fp8_sums.h"
#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

// In f64, or in integers that wrap around.
template <typename T>
T Element(const Tensor& tensor, int64_t index) {
  if constexpr (std::is_integral_v<T>) {
    return tensor.GetInt(index);
  } else {
    return tensor.GetFloat(index);
  }
}

template <typename T>
T Number(const Arg& number) {
  if constexpr (std::is_integral_v<T>) {
    return number.kind() == Arg::Kind::kFloat ? TruncateToInteger(DType::kI64, number.number())
                                              : number.integer();
  } else {
    return number.number();
  }
}

// By matmul's rules, in the order of the result's elements. With `transposed`, b is [n, k].
// `sum` adds up the products of a row and a column.
template <typename T, typename Sum>
std::vector<T> Multiply(const Tensor& a, const Tensor& b, bool transposed, const Sum& sum) {
  Ints left = a.shape();
  Ints right = b.shape();
  if (left.size() == 1) left.insert(left.begin(), 1);
  if (right.size() == 1) right.push_back(1);
  const int64_t m = left[left.size() - 2];
  const int64_t k = left.back();
  const int64_t n = transposed && b.shape().size() > 1 ? right[0] : right.back();
  left.resize(left.size() - 2);
  right.resize(right.size() - 2);
  const Ints batch = *BroadcastShapes(left, right);

  std::vector<T> x(a.numel());
  std::vector<T> y(b.numel());
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = Element<T>(a, i);
  // Column after column.
  for (int64_t i = 0; i < std::ssize(y); ++i)
    y[i] = Element<T>(b, transposed ? i : i - i % (k * n) + i % k * n + i / k % n);
  std::vector<T> product(Product(batch) * m * n);
  for (int64_t item = 0; !product.empty() && item < Product(batch); ++item) {
    const int64_t x_start = StridedView::Broadcast(left, batch).SourceIndex(item) * m * k;
    const int64_t y_start = StridedView::Broadcast(right, batch).SourceIndex(item) * k * n;
    for (int64_t i = 0; i < m * n; ++i) {
      product[item * m * n + i] = sum(std::span(x).subspan(x_start + i / n * k, k),
                                      std::span(y).subspan(y_start + i % n * k, k));
    }
  }
  return product;
}

// The scale that _scaled_mm keeps for one term of a row of its first operand, on side 0, or of a
// column of its second.
double BlockScale(const Tensor& scales, int side, const Ints& sizes, int64_t line, int64_t term) {
  constexpr int64_t kTile = 128;
  if (scales.dtype() == DType::kE8M0) {
    const int64_t block = term / kMxBlockSize;
    const int64_t tile = line / kTile * ((sizes[1 - side] + kTile - 1) / kTile) + block / 4;
    return scales.GetFloat(tile * 512 + line % 32 * 16 + line % kTile / 32 * 4 + block % 4);
  }
  const int64_t outer = scales.shape()[side] == sizes[side] ? line : line / kTile;
  return scales.GetFloat(side == 0 ? outer * scales.shape()[1] + term / kTile
                                   : term / kTile * scales.shape()[1] + outer);
}

// That operand of a _scaled_mm in f64, with its block scales applied.
Tensor ScaledOperand(const Frame& frame, int side) {
  const Tensor& data = frame.tensor(side);
  Tensor scaled({DType::kF64, data.shape()});
  for (int64_t i = 0; i < data.numel(); ++i) {
    const Ints at = {i / data.shape()[1], i % data.shape()[1]};
    scaled.SetFloat(i, data.GetFloat(i) * BlockScale(frame.tensor(2 + side), side, data.shape(),
                                                     at[side], at[1 - side]));
  }
  return scaled;
}

bool HasBlockScales(const Frame& frame) {
  const Call& call = frame.call;
  if (frame.op == Op::kGemm) return ScaleKindOf(frame.op, call) > ScaleKind::kOuter;
  if (frame.op != Op::kScaledMm) return false;
  const Ints& shape = frame.results[0].shape();
  return call.type(2).dtype == DType::kE8M0 ||
         (call.type(2).numel() != 1 && call.type(2).shape != Ints{shape[0], 1}) ||
         (call.type(3).numel() != 1 && call.type(3).shape != Ints{1, shape[1]});
}

template <typename T>
void Evaluate(const Frame& frame) {
  const Call& call = frame.call;
  const int first = frame.op == Op::kAddmm ? 1 : 0;
  const bool blocks = HasBlockScales(frame);
  const bool narrow = frame.narrow_fp8_sums && frame.op == Op::kGemm && IsFp8(call.type(0).dtype);
  const auto sum = [&](std::span<const T> row, std::span<const T> column) {
    if constexpr (std::is_floating_point_v<T>) {
      if (narrow) return NarrowFp8Sum(row, column, call[gemm_arg::kFastAccum].flag());
    }
    return std::inner_product(row.begin(), row.end(), column.begin(), T{0});
  };
  std::vector<T> values;
  if (!blocks) {
    values =
        Multiply<T>(frame.tensor(first), frame.tensor(first + 1), frame.op == Op::kLinear, sum);
  } else if constexpr (std::is_floating_point_v<T>) {
    values = frame.op == Op::kGemm
                 ? SumsByBlocks(frame)
                 : Multiply<T>(ScaledOperand(frame, 0), ScaledOperand(frame, 1), false, sum);
  }
  Tensor& result = frame.results[0];
  // Combines each value with an optional argument, broadcast.
  const auto apply = [&](int index, const auto& combine) {
    if (call[index].is_none()) return;
    const StridedView view = StridedView::Broadcast(
        call.type(index).numel() == 1 ? Ints{} : call.type(index).shape, result.shape());
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = combine(values[i], Element<T>(frame.tensor(index), view.SourceIndex(i)));
  };
  if (frame.op == Op::kLinear) apply(2, std::plus<T>());
  if (frame.op == Op::kAddmm) {
    const T beta = Number<T>(call[3]);
    const T alpha = Number<T>(call[4]);
    apply(0, [&](T product, T bias) {
      return beta == 0 ? alpha * product : alpha * product + beta * bias;
    });
  }
  if ((frame.op == Op::kScaledMm || frame.op == Op::kGemm) && !blocks) {
    const int scales = frame.op == Op::kGemm ? gemm_arg::kScaleA : 2;
    apply(scales, std::multiplies<T>());
    apply(scales + 1, std::multiplies<T>());
  }
  if (frame.op == Op::kScaledMm) apply(4, std::plus<T>());
  if constexpr (std::is_floating_point_v<T>) {
    if (frame.op == Op::kGemm) {
      for (T& value : values) value *= call[gemm_arg::kAlpha].number();
      apply(gemm_arg::kBias, std::plus<T>());
      apply(gemm_arg::kAddend, std::plus<T>());
      const std::string& activation = call[gemm_arg::kActivation].text();
      for (T& value : values) {
        if (activation == "relu" && value < 0) value = 0;
        if (activation == "gelu_tanh") value = TanhGelu(value);
      }
    }
  }
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if constexpr (std::is_integral_v<T>) {
      result.SetInt(i, static_cast<int64_t>(values[i]));
    } else {
      result.SetFloat(i, values[i]);
    }
  }
}

}  // namespace

void EvaluateMatmul(const Frame& frame) {
  IsFloat(frame.results[0].dtype()) ? Evaluate<double>(frame) : Evaluate<uint64_t>(frame);
}

}  // namespace graphopt::reference
