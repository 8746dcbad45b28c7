// Hands each node to the file for its family of ops.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/src/backends/reference/reference.h"

namespace graphopt::reference {
namespace {

void EvaluateBuiltin(const Frame& frame) {
  // An empty tensor's other dims may be far too long to walk.
  if (std::ranges::all_of(frame.results, [](const Tensor& one) { return one.numel() == 0; }))
    return;
  switch (frame.op) {
    case Op::kDequantize: return EvaluateDequantize(frame);
    case Op::kQuantize:
    case Op::kQuantizeAmax: return EvaluateQuantize(frame);
    case Op::kMm:
    case Op::kBmm:
    case Op::kMatmul:
    case Op::kLinear:
    case Op::kAddmm:
    case Op::kScaledMm:
    case Op::kGemm: return EvaluateMatmul(frame);
    case Op::kBatchNorm:
    case Op::kBatchNormBackward:
    case Op::kLayerNorm:
    case Op::kLayerNormBackward:
    case Op::kRmsNorm:
    case Op::kSoftmax: return EvaluateNorm(frame);
    case Op::kTake:
    case Op::kPut:
    case Op::kScan:
    case Op::kArgsort: return EvaluateIndexing(frame);
    case Op::kConv:
    case Op::kConvInputGrad:
    case Op::kConvWeightGrad: return EvaluateConvolution(frame);
    case Op::kAttend:
    case Op::kAttendBackward: return EvaluateAttention(frame);
    default: break;
  }
  if (IsReduction(frame.op)) return EvaluateReduction(frame);
  if (frame.call.graph().ops()[IdOf(frame.op)].pointwise) return EvaluatePointwise(frame);
  EvaluateMovement(frame);
}

}  // namespace

bool CanEvaluate(const Graph& graph, NodeId node) {
  const OpDef& def = graph.op_def(node);
  return (IsPrimaryOp(OpOf(graph, node)) && def.pure) || def.evaluate;
}

absl::Status EvaluateNode(const Graph& graph, NodeId node, std::span<Tensor> values,
                          bool narrow_fp8_sums) {
  const int count = graph.num_results(node);
  const std::span<Tensor> results = values.subspan(graph.result(node).index, count);
  for (int i = 0; i < count; ++i) results[i] = Tensor(graph.type(graph.result(node, i)));
  const Args args = graph.args(node);
  const Call call(graph, args);
  if (OpOf(graph, node) == Op::kCheck) {
    results[0] = values[args[0].value().index];
    const bool fails = std::ranges::count(values[args[1].value().index].bytes(), std::byte{0}) > 0;
    return fails ? Invalid(args[2].text()) : absl::OkStatus();
  }
  if (OpOf(graph, node) == Op::kGroupedGemm)
    return EvaluateGroupedGemm({Op::kGroupedGemm, call, values, results, narrow_fp8_sums});
  if (OpOf(graph, node) != Op::kCustom) {
    EvaluateBuiltin({OpOf(graph, node), call, values, results, narrow_fp8_sums});
    return absl::OkStatus();
  }
  // A user's function may keep what it gets.
  std::vector<Tensor> operands(graph.num_operands(node));
  for (int i = 0; i < std::ssize(operands); ++i)
    operands[i] = values[graph.operand(node, i).index].Clone();
  const OpDef& def = graph.op_def(node);
  GO_RETURN_IF_ERROR(At(def.evaluate(call, operands, results), def.name));
  for (int i = 0; i < count; ++i) {
    if (!results[i] || results[i].type() != graph.type(graph.result(node, i)))
      return Invalid(def.name, ": 'evaluate' changed the type of result ", i);
  }
  return absl::OkStatus();
}

void CastElement(const Tensor& from, int64_t from_index, Tensor& to, int64_t to_index) {
  if (from.dtype() == to.dtype()) {
    const int size = SizeBytes(to.dtype());
    std::memcpy(to.data() + to_index * size, from.data() + from_index * size, size);
  } else if (IsFloat(from.dtype())) {
    to.SetFloat(to_index, from.GetFloat(from_index));
  } else if (from.dtype() == DType::kU64 && IsFloat(to.dtype())) {
    const auto value = static_cast<uint64_t>(from.GetInt(from_index));
    to.SetFloat(to_index,
                to.dtype() == DType::kF64 ? static_cast<double>(value) : static_cast<float>(value));
  } else {
    to.SetInt(to_index, from.GetInt(from_index));
  }
}

Tensor Cast(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor cast({dtype, tensor.shape()});
  for (int64_t i = 0, count = cast.numel(); i < count; ++i) CastElement(tensor, i, cast, i);
  return cast;
}

void Fill(const Arg& number, Tensor& result) {
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    number.kind() == Arg::Kind::kFloat ? result.SetFloat(i, number.number())
                                       : result.SetInt(i, number.integer());
  }
}

double Extreme(bool largest, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  const bool b_is_larger = a == b ? std::signbit(a) : a < b;
  return b_is_larger == largest ? b : a;
}

}  // namespace graphopt::reference
