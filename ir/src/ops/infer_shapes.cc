// Type inference for ops that make, rearrange or reduce tensors.
#include <algorithm>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/views.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

namespace graphopt::infer {
namespace {

absl::StatusOr<DType> PromoteList(const Call& call) {
  if (call[0].values().empty()) return Invalid("expected at least one tensor");
  DType dtype = call.graph().type(call[0].values()[0]).dtype;
  for (const ValueId value : call[0].values()) {
    GO_ASSIGN_OR_RETURN(dtype, Promote(dtype, call.graph().type(value).dtype));
  }
  return dtype;
}

}  // namespace

Result Full(Op /*op*/, const Call& call) {
  return One(DTypeOr(call[2], DefaultDType(call[1])), call[0].ints());
}

Result Arange(Op /*op*/, const Call& call) {
  bool real = false;
  for (int i = 0; i < 3; ++i) real = real || call[i].kind() == Arg::Kind::kFloat;
  const DType dtype = DTypeOr(call[3], real ? DType::kF32 : DType::kI64);
  const double count = std::ceil((call[1].number() - call[0].number()) / call[2].number());
  // Within 2^53 the count and every integer element are exact in a double.
  if (!(count >= 0 && count < 0x1p53) || std::fabs(call[0].number()) >= 0x1p53 ||
      std::fabs(call[1].number()) >= 0x1p53) {
    return Invalid("no range from ", call[0], " to ", call[1], " in steps of ", call[2]);
  }
  return One(dtype, {static_cast<int64_t>(count)});
}

Result Copy(Op /*op*/, const Call& call) {
  if (call[1].is_value()) {
    GO_RETURN_IF_ERROR(CheckBroadcastsTo(call.type(1).shape, call.type(0).shape));
  }
  return ResultTypes{call.type(0)};
}

Result Cat(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const DType dtype, PromoteList(call));
  // PyTorch lets a tensor of shape [0] join tensors of any rank.
  const Ints skipped = {0};
  Ints joined = skipped;
  for (const ValueId value : call[0].values()) {
    const TensorType& piece = call.graph().type(value);
    if (piece.shape == skipped) continue;
    if (piece.rank() == 0) return Invalid("cannot join 0-D tensors");
    GO_ASSIGN_OR_RETURN(const int dim, WrapDim(call[1].integer(), piece.rank()));
    Ints grown = piece.shape;
    if (joined != skipped) {
      if (grown.size() == joined.size()) grown[dim] = joined[dim];
      if (grown != joined)
        return Invalid("cannot join ", piece, " to shape ", joined, " in dim ", dim);
      grown[dim] += piece.shape[dim];
    }
    GO_RETURN_IF_ERROR(CheckType({dtype, grown}));
    joined = grown;
  }
  return One(dtype, joined);
}

Result Stack(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const DType dtype, PromoteList(call));
  Ints shape = call.graph().type(call[0].values()[0]).shape;
  for (const ValueId value : call[0].values()) {
    const TensorType& piece = call.graph().type(value);
    if (piece.shape != shape) return Invalid("cannot stack ", piece, " on shape ", shape);
  }
  GO_ASSIGN_OR_RETURN(const int dim,
                      WrapDim(call[1].integer(), static_cast<int>(shape.size()) + 1));
  shape.insert(shape.begin() + dim, std::ssize(call[0].values()));
  return One(dtype, shape);
}

Result Roll(Op /*op*/, const Call& call) {
  const Ints& dims = call[2].ints();
  if (call[1].ints().size() != std::max<size_t>(dims.size(), 1)) {
    return Invalid("shifts ", call[1], " do not pair up with dims ", dims);
  }
  if (!dims.empty() && call.type(0).rank() == 0) return Invalid("a 0-D tensor has no dims");
  for (const int64_t dim : dims) GO_RETURN_IF_ERROR(WrapDim(dim, call.type(0).rank()).status());
  return ResultTypes{call.type(0)};
}

Result Scatter(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(const StridedView target, ScatterTarget(op, call));
  if (call.type(1).shape != target.shape) {
    return Invalid("expected a source of shape ", target.shape, ", found ", call.type(1));
  }
  if (target.MayOverlap()) return Invalid("the target's elements may overlap");
  return ResultTypes{call.type(0)};
}

Result Reduction(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(const ReducedDims reduced, ReducedDimsOf(op, call));
  TensorType type = call.type(0);
  GO_RETURN_IF_ERROR(CheckNotU64(type.dtype));
  bool empty = false;
  for (size_t i = reduced.dims.size(); i-- > 0;) {
    const auto size = type.shape.begin() + reduced.dims[i];
    empty = empty || *size == 0;
    *size = 1;
    if (!reduced.keep) type.shape.erase(size);
  }
  const Arg& last = call[call.size() - 1];
  const bool has_dtype = last.kind() == Arg::Kind::kDType;
  if (has_dtype) type.dtype = last.dtype();

  switch (op) {
    case Op::kSum:
      return One(has_dtype || IsFloat(type.dtype) ? type.dtype : DType::kI64, type.shape);
    case Op::kVectorNorm:
      if (empty && (call[1].number() < 0 || std::isinf(call[1].number()))) break;
      [[fallthrough]];
    case Op::kMean:
    case Op::kVar:
    case Op::kVarMean:
      GO_RETURN_IF_ERROR(CheckFloat(type.dtype));
      return ResultTypes(op == Op::kVarMean ? 2 : 1, type);
    default: break;
  }
  if (empty) return Invalid("cannot take an extreme over an empty dim of ", call.type(0));
  if (op == Op::kMaxExpSum) {
    if (type.dtype != DType::kF32 && type.dtype != DType::kF64)
      return Invalid("expected f32 or f64, found ", call.type(0));
    return ResultTypes{type, type};
  }
  const TensorType indices{DType::kI64, type.shape};
  if (op == Op::kArgmax || op == Op::kArgmin) return ResultTypes{indices};
  if (op == Op::kMaxDim || op == Op::kMinDim) return ResultTypes{type, indices};
  return ResultTypes{type};
}

}  // namespace graphopt::infer
