// Type inference for pointwise ops, which broadcast and promote as PyTorch defines it.
#include <algorithm>
#include <array>
#include <optional>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

namespace graphopt {
namespace {

// Which arguments take part in promotion.
bool IsPromoted(Op op, const Call& call, int index) {
  if (op == Op::kWhere) return index > 0;
  if (op == Op::kMaskedFill) return index == 0;
  const Param::Kind kind = call.graph().ops()[IdOf(op)].params[index].kind;
  return call[index].is_value() || (kind == Param::Kind::kOperand && call[index].is_number());
}

// Tensors with dimensions outrank 0-D tensors, which outrank numbers. A lower rank counts only if
// it is of a higher category.
absl::StatusOr<DType> PromoteOperands(Op op, const Call& call) {
  std::array<std::optional<DType>, 3> ranks;
  for (int i = 0; i < call.size(); ++i) {
    if (!IsPromoted(op, call, i)) continue;
    const bool tensor = call[i].is_value();
    const DType dtype = tensor ? call.type(i).dtype : infer::DefaultDType(call[i]);
    std::optional<DType>& rank = ranks[!tensor ? 2 : call.type(i).rank() == 0 ? 1 : 0];
    GO_ASSIGN_OR_RETURN(rank, infer::Promote(rank.value_or(dtype), dtype));
  }
  std::optional<DType> common;
  for (const std::optional<DType>& rank : ranks) {
    if (rank && (!common || Info(*rank).category > Info(*common).category)) common = rank;
  }
  return common.value_or(DType::kF32);
}

absl::StatusOr<Ints> BroadcastOperands(const Call& call) {
  Ints shape;
  for (int i = 0; i < call.size(); ++i) {
    if (!call[i].is_value()) continue;
    const Ints& other = call.type(i).shape;
    if (shape.empty()) {
      shape = other;
    } else if (!other.empty() && other != shape) {
      GO_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, other));
    }
  }
  return shape;
}

absl::StatusOr<TensorType> PromoteAndBroadcast(Op op, const Call& call) {
  TensorType type;
  GO_ASSIGN_OR_RETURN(type.dtype, PromoteOperands(op, call));
  GO_ASSIGN_OR_RETURN(type.shape, BroadcastOperands(call));
  GO_RETURN_IF_ERROR(infer::CheckNotU64(type.dtype));
  return type;
}

absl::Status CheckMask(const TensorType& mask) {
  return mask.dtype == DType::kBool ? absl::OkStatus()
                                    : Invalid("expected a bool mask, found ", mask);
}

bool IsNarrowFloat(DType dtype) { return IsFloat(dtype) && ComputeDType(dtype) != dtype; }

// For an op that multiplies its first argument by its second, in `compute`.
absl::Status CheckScaling(const Call& call, DType compute) {
  if (!IsFloat(compute) || SizeBytes(compute) == 1) return Invalid("cannot compute in ", compute);
  if (call[1].is_value() && call.type(1).dtype != compute &&
      call.type(1).dtype != ComputeDType(compute)) {
    return Invalid("expected a scale in ", compute, ", found ", call.type(1));
  }
  return absl::OkStatus();
}

}  // namespace

DType CommonDType(Op op, const Call& call) {
  const DType common = PromoteOperands(op, call).value_or(DType::kF32);
  // Whether an op turns integers into floats shows in its result.
  const DType result = call.graph().ops()[IdOf(op)].infer(call)->front().dtype;
  return IsFloat(result) ? result : common;
}

bool SkipsCommonDType(Op op, const Call& call, int index) {
  return (op == Op::kMul || op == Op::kDiv) && index == 1 &&
         (!call[1].is_value() || call.type(1).numel() == 1) && IsFloat(CommonDType(op, call));
}

namespace infer {

absl::StatusOr<DType> Promote(DType a, DType b) {
  if (a == b) return a;
  if (!IsByteFloat(a) && !IsByteFloat(b)) {
    if (Info(a).category != Info(b).category) return Info(a).category > Info(b).category ? a : b;
    using enum DType;
    for (const DType both : {a, b, kI16, kI32, kI64, kF32}) {
      if (IsFloat(both) == IsFloat(a) && HoldsEveryValue(both, a) && HoldsEveryValue(both, b)) {
        return both;
      }
    }
  }
  return Invalid("no common dtype for ", a, " and ", b, "; cast one of them");
}

Result Arithmetic(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  if (op == Op::kAdd || op == Op::kSub || op == Op::kRsub) {
    if (call[2].kind() == Arg::Kind::kFloat && !IsFloat(type.dtype)) {
      return Invalid("alpha must be an integer for ", type.dtype, " operands");
    }
  }
  if (type.dtype == DType::kBool) {
    if (op == Op::kSquare) type.dtype = DType::kI64;
    if (op == Op::kNeg || op == Op::kSub || op == Op::kRsub) return Invalid("not defined for bool");
  }
  return ResultTypes{std::move(type)};
}

Result RealValued(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  return One(IsFloat(type.dtype) ? type.dtype : DType::kF32, std::move(type.shape));
}

Result Activation(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  if (op != Op::kHardtanh || type.dtype == DType::kBool) GO_RETURN_IF_ERROR(CheckFloat(type.dtype));
  if (op == Op::kGelu || op == Op::kGeluBackward) {
    const Arg& form = call[call.size() - 1];
    if (form.text() != "none" && form.text() != "tanh") {
      return Invalid("expected 'none' or 'tanh' for 'approximate', found ", form);
    }
  }
  return ResultTypes{std::move(type)};
}

Result Comparison(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  return One(DType::kBool, std::move(type.shape));
}

Result Bitwise(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  if (IsFloat(type.dtype)) return Invalid("expected integers, found ", type.dtype);
  return ResultTypes{std::move(type)};
}

Result Where(Op op, const Call& call) {
  GO_RETURN_IF_ERROR(CheckMask(call.type(0)));
  return Arithmetic(op, call);
}

Result MaskedFill(Op op, const Call& call) {
  GO_RETURN_IF_ERROR(CheckMask(call.type(1)));
  return Arithmetic(op, call);
}

Result Cast(Op /*op*/, const Call& call) {
  return One(DTypeOr(call[1], call.type(0).dtype), call.type(0).shape);
}

Result Bitcast(Op /*op*/, const Call& call) {
  const DType from = call.type(0).dtype;
  const DType to = call[1].dtype();
  if (SizeBytes(from) != SizeBytes(to) || (to == DType::kBool && from != to)) {
    return Unimplemented("cannot reinterpret ", from, " as ", to);
  }
  return One(to, call.type(0).shape);
}

Result Quantize(Op op, const Call& call) {
  const TensorType& x = call.type(0);
  const DType compute = call[5].dtype();
  GO_RETURN_IF_ERROR(CheckFloat(x.dtype));
  if (!IsFp8(call[2].dtype())) return Invalid("expected an FP8 dtype, found ", call[2]);
  GO_RETURN_IF_ERROR(CheckScaling(call, compute));
  GO_ASSIGN_OR_RETURN(Ints shape, BroadcastOperands(call));
  ResultTypes types = {{call[2].dtype(), std::move(shape)}};
  if (op == Op::kQuantizeAmax) {
    if (x.numel() == 0) return Invalid("an empty tensor has no maximum");
    types.push_back({x.dtype, {}});
  }
  return types;
}

Result Dequantize(Op /*op*/, const Call& call) {
  if (!IsFp8(call.type(0).dtype)) return Invalid("expected FP8, found ", call.type(0));
  GO_RETURN_IF_ERROR(CheckFloat(call[2].dtype()));
  GO_RETURN_IF_ERROR(CheckScaling(call, call[3].dtype()));
  GO_ASSIGN_OR_RETURN(Ints shape, BroadcastOperands(call));
  return One(call[2].dtype(), std::move(shape));
}

Result RandomBits(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, PromoteAndBroadcast(op, call));
  if (type.dtype != DType::kI64) return Invalid("expected i64, found ", type.dtype);
  return ResultTypes{std::move(type)};
}

bool Commutes(const Graph& graph, NodeId node) {
  const ValueId a = graph.value_arg(node, 0);
  const ValueId b = graph.value_arg(node, 1);
  if (!a || !b) return false;
  switch (OpOf(graph, node)) {
    case Op::kAdd: return graph.constant_arg(node, 2)->number() == 1;
    case Op::kMul: {
      // See SkipsCommonDType: an operand of another dtype is rounded on one side only.
      const DType result = graph.type(graph.result(node)).dtype;
      const auto rounds_alike = [&](ValueId operand) {
        return graph.type(operand).numel() != 1 ||
               HoldsEveryValue(result, graph.type(operand).dtype);
      };
      return !IsNarrowFloat(result) || (rounds_alike(a) && rounds_alike(b));
    }
    case Op::kQuantize: {
      // With as many elements each, nothing tells the tensor from its scale.
      const DType compute = graph.constant_arg(node, 5)->dtype();
      return graph.type(a).numel() == graph.type(b).numel() && graph.type(a).dtype == compute &&
             graph.type(b).dtype == compute && !graph.constant_arg(node, 6)->flag();
    }
    default: return true;
  }
}

}  // namespace infer
}  // namespace graphopt
