#include "runtime/src/plan/gemms.h"

#include <algorithm>
#include <array>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/plan/block_scales.h"

namespace graphopt {
namespace {

Gemm::Scaling ScalingOf(const Call& call) {
  using enum Gemm::Scaling;
  if (call[gemm_arg::kScaleA].is_none()) return kNone;
  const TensorType& scale_a = call.type(gemm_arg::kScaleA);
  if (scale_a.dtype == DType::kE8M0) return kBlock;
  return scale_a.numel() == 1 && call.type(gemm_arg::kScaleB).numel() == 1 ? kTensor : kRow;
}

int64_t ScaleBytes(const Gemm& gemm, int64_t lines) {
  switch (gemm.scaling) {
    case Gemm::Scaling::kTensor: return SizeBytes(DType::kF32);
    case Gemm::Scaling::kRow: return lines * SizeBytes(DType::kF32);
    case Gemm::Scaling::kBlock: return BlockScales{lines, gemm.k / kMxBlockSize}.size_bytes();
    default: return 0;
  }
}

}  // namespace

StridedView PreferredLayout(const Ints& shape, int operand) {
  if (operand == 0) return StridedView::Dense(shape);
  const Ints swap = shape.size() == 2 ? Ints{1, 0} : Ints{0, 2, 1};
  return StridedView::Dense(StridedView::Dense(shape).Permuted(swap).shape).Permuted(swap);
}

Gemm PreferredGemm(const Graph& graph, NodeId node) {
  const TensorType& a = graph.type(graph.operand(node, 0));
  const TensorType& b = graph.type(graph.operand(node, 1));
  Gemm gemm;
  gemm.batch = a.rank() == 3 ? a.shape[0] : 1;
  gemm.m = a.shape[a.rank() - 2];
  gemm.k = a.shape.back();
  gemm.n = b.shape.back();
  gemm.a = {a.dtype, false, gemm.k, gemm.m * gemm.k};
  gemm.b = {b.dtype, true, gemm.k, gemm.n * gemm.k};
  gemm.result = graph.type(graph.result(node)).dtype;
  const Args args = graph.args(node);
  const Call call(graph, args);
  gemm.scaling = ScalingOf(call);
  gemm.fast_accum = args[gemm_arg::kFastAccum].flag() && IsFp8(a.dtype);
  gemm.alpha = args[gemm_arg::kAlpha].number();
  if (args[gemm_arg::kBias].is_value()) gemm.bias = call.type(gemm_arg::kBias).dtype;
  if (args[gemm_arg::kAddend].is_value()) gemm.addend = call.type(gemm_arg::kAddend).dtype;
  if (args[gemm_arg::kActivation].text() == "relu") gemm.activation = Gemm::Activation::kRelu;
  if (args[gemm_arg::kActivation].text() == "gelu_tanh")
    gemm.activation = Gemm::Activation::kGeluTanh;
  return gemm;
}

std::optional<Gemm::Operand> AsOperand(DType dtype, const StridedView& layout) {
  const int rank = layout.rank();
  for (const bool column_major : {false, true}) {
    const int fast = column_major ? rank - 2 : rank - 1;
    const int slow = column_major ? rank - 1 : rank - 2;
    // The stride of a dim of size 1 means nothing.
    const int64_t leading = layout.shape[slow] == 1 ? layout.shape[fast] : layout.strides[slow];
    if ((layout.shape[fast] == 1 || layout.strides[fast] == 1) && leading >= layout.shape[fast]) {
      return Gemm::Operand{dtype, column_major, leading, rank == 3 ? layout.strides[0] : 0,
                           layout.offset};
    }
  }
  return std::nullopt;
}

Traffic LeastTraffic(const Gemm& gemm) {
  const auto bytes = [&](const Gemm::Operand& operand, int64_t lines) {
    return (operand.batch_stride == 0 ? 1 : gemm.batch) * lines * gemm.k *
               SizeBytes(operand.dtype) +
           ScaleBytes(gemm, lines);
  };
  const int64_t results = gemm.batch * gemm.m * gemm.n;
  return {bytes(gemm.a, gemm.m) + bytes(gemm.b, gemm.n) +
              (gemm.bias ? gemm.n * SizeBytes(*gemm.bias) : 0) +
              (gemm.addend ? results * SizeBytes(*gemm.addend) : 0),
          results * SizeBytes(gemm.result)};
}

std::string ToString(const Gemm& gemm) {
  constexpr std::array kScalings = {"", "", " by rows", " by blocks"};
  constexpr std::array kActivations = {"", ", relu", ", gelu"};
  const auto operand = [&](const Gemm::Operand& one, int64_t rows, int64_t columns) {
    const Ints shape = gemm.batch > 1 ? Ints{gemm.batch, rows, columns} : Ints{rows, columns};
    return Cat(TensorType{one.dtype, shape}, one.column_major ? "'" : "");
  };
  return Cat(operand(gemm.a, gemm.m, gemm.k), " x ", operand(gemm.b, gemm.k, gemm.n),
             kScalings[static_cast<size_t>(gemm.scaling)],
             gemm.alpha == 1 ? "" : Cat(" * ", Arg(gemm.alpha)), gemm.bias ? " + bias" : "",
             gemm.addend ? " + addend" : "", kActivations[static_cast<size_t>(gemm.activation)]);
}

bool CanOverwrite(const Gemm& gemm, const std::vector<int>& buffers, int buffer) {
  return gemm.addend == gemm.result && buffers[gemm.addend_buffer()] == buffer &&
         std::ranges::count(buffers, buffer) == 1;
}

}  // namespace graphopt
