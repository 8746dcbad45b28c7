#include "runtime/src/plan/gemms.h"

#include <algorithm>
#include <array>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/plan/block_scales.h"

namespace graphopt {
namespace {

void ReadScaling(Op op, const Call& call, Gemm& gemm) {
  using enum Gemm::Scaling;
  if (call[gemm_arg::kScaleA].is_none()) return;
  const ProductTypes types = TypesOfProduct(op, call);
  if (types.Kind() == ScaleKind::kOuter) {
    const bool single = types.scales[0].numel() == 1 && types.scales[1].numel() == 1;
    gemm.scaling = single && !types.grouped ? kTensor : kRow;
    return;
  }
  gemm.scaling = types.Kind() == ScaleKind::kMx ? kMx : kBlockwise;
  gemm.tiled = {types.Block(0)[0] > 1, types.Block(1)[1] > 1};
}

int64_t ScaleBytes(const Gemm& gemm, int side) {
  switch (gemm.scaling) {
    case Gemm::Scaling::kNone: return 0;
    case Gemm::Scaling::kTensor: return SizeBytes(DType::kF32);
    case Gemm::Scaling::kMx:
      return BlockScales{side == 0 ? gemm.m : gemm.n, gemm.k / kMxBlockSize}.size_bytes();
    default: return ScaleLayout(gemm, side).needed_bytes;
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
  ReadScaling(OpOf(graph, node), call, gemm);
  gemm.fast_accum = args[gemm_arg::kFastAccum].flag() && IsFp8(a.dtype);
  if (OpOf(graph, node) == Op::kGroupedGemm) {
    gemm.cut = CutOf(a.rank(), b.rank());
    if (gemm.cut != GroupCut::kNone) gemm.batch = call.type(kOffsArg).numel();
    if (a.rank() == 2) gemm.a.batch_stride = 0;
    if (b.rank() == 2) gemm.b.batch_stride = 0;
    return gemm;
  }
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
  const auto bytes = [&](const Gemm::Operand& operand, int side) {
    return (operand.batch_stride == 0 ? 1 : gemm.batch) * (side == 0 ? gemm.m : gemm.n) * gemm.k *
               SizeBytes(operand.dtype) +
           ScaleBytes(gemm, side);
  };
  const int64_t results = gemm.result_rows() * gemm.n;
  return {bytes(gemm.a, 0) + bytes(gemm.b, 1) +
              (gemm.cut == GroupCut::kNone ? 0 : gemm.batch * SizeBytes(DType::kI32)) +
              (gemm.bias ? gemm.n * SizeBytes(*gemm.bias) : 0) +
              (gemm.addend ? results * SizeBytes(*gemm.addend) : 0),
          results * SizeBytes(gemm.result)};
}

std::string ToString(const Gemm& gemm) {
  constexpr std::array kScalings = {"", "", " by rows", " by blocks", " by blocks of 128"};
  constexpr std::array kActivations = {"", ", relu", ", gelu"};
  const auto operand = [&](const Gemm::Operand& one, int64_t rows, int64_t columns) {
    const bool is_batch = gemm.cut == GroupCut::kNone
                              ? gemm.batch > 1
                              : gemm.cut == GroupCut::kRows && &one == &gemm.b;
    const Ints shape = is_batch ? Ints{gemm.batch, rows, columns} : Ints{rows, columns};
    return Cat(TensorType{one.dtype, shape}, one.column_major ? "'" : "");
  };
  return Cat(operand(gemm.a, gemm.m, gemm.k), " x ", operand(gemm.b, gemm.k, gemm.n),
             gemm.cut == GroupCut::kNone ? "" : Cat(" in ", gemm.batch, " groups"),
             kScalings[static_cast<size_t>(gemm.scaling)],
             gemm.alpha == 1 ? "" : Cat(" * ", Arg(gemm.alpha)), gemm.bias ? " + bias" : "",
             gemm.addend ? " + addend" : "", kActivations[static_cast<size_t>(gemm.activation)]);
}

bool CanOverwrite(const Gemm& gemm, const std::vector<int>& buffers, int buffer) {
  return gemm.addend == gemm.result && buffers[gemm.addend_buffer()] == buffer &&
         std::ranges::count(buffers, buffer) == 1;
}

}  // namespace graphopt
