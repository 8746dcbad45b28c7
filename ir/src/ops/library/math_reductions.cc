// Type inference for the library's reductions, scans and sorts.
#include <algorithm>
#include <cmath>

#include "ir/src/ops/library/math_checks.h"

namespace graphopt::infer {
namespace {

// The first argument, reduced.
absl::StatusOr<TensorType> Reduced(const Call& call, const Arg& dims, bool keep) {
  GO_RETURN_IF_ERROR(CheckArithmetic(call.type(0).dtype));
  GO_ASSIGN_OR_RETURN(Ints shape, ReducedShape(call.type(0).shape, dims, keep));
  return TensorType{call.type(0).dtype, std::move(shape)};
}

// The size of the first argument's dim. A 0-D tensor counts as one element.
absl::StatusOr<int64_t> LengthAlong(const Call& call, const Arg& given) {
  const TensorType& x = call.type(0);
  GO_RETURN_IF_ERROR(CheckArithmetic(x.dtype));
  GO_ASSIGN_OR_RETURN(const int dim, WrapDim(given.integer(), x.rank()));
  return x.rank() == 0 ? 1 : x.shape[dim];
}

// A sum or a product, whose last argument may name its dtype.
Result Total(const Call& call, Ints shape) {
  const DType own = IsFloat(call.type(0).dtype) ? call.type(0).dtype : DType::kI64;
  const DType dtype = DTypeOr(call[call.size() - 1], own);
  GO_RETURN_IF_ERROR(CheckArithmetic(dtype));
  return One(dtype, std::move(shape));
}

ResultTypes WithPositions(const TensorType& values) {
  return {values, {DType::kI64, values.shape}};
}

// The k-th smallest along a dim, counted from 1.
Result Selected(const Call& call, int64_t k, const Arg& dim, bool keep) {
  GO_ASSIGN_OR_RETURN(const int64_t length, LengthAlong(call, dim));
  if (k < 1 || k > length) return Invalid("dim ", dim, " of ", call.type(0), " has no value ", k);
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, dim, keep));
  return WithPositions(type);
}

}  // namespace

// Here alone, an empty list of dims reduces nothing.
Result Quantifier(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[1], call[2].flag()));
  return One(type.dtype == DType::kU8 ? DType::kU8 : DType::kBool,
             call[1] == Ints{} ? call.type(0).shape : type.shape);
}

Result WholeProduct(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckArithmetic(call.type(0).dtype));
  return Total(call, {});
}

Result Accumulation(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[1], call[2].flag()));
  return Total(call, type.shape);
}

Result NanMean(Op op, const Call& call) {
  GO_RETURN_IF_ERROR(CheckFloat(call.type(0).dtype));
  if (!call[3].is_none()) GO_RETURN_IF_ERROR(CheckFloat(call[3].dtype()));
  return Accumulation(op, call);
}

Result PowerSum(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[2], call[3].flag()));
  GO_RETURN_IF_ERROR(CheckFloat(type.dtype));
  GO_RETURN_IF_ERROR(CheckFloat(DTypeOr(call[4], type.dtype)));
  return Total(call, type.shape);
}

Result CountNonzero(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[1], false));
  return One(DType::kI64, type.shape);
}

Result BothExtremes(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[1], call[2].flag()));
  if ((call[1].is_none() ? call.type(0).numel() : *LengthAlong(call, call[1])) == 0) {
    return Invalid("cannot take an extreme over an empty dim of ", call.type(0));
  }
  return ResultTypes(2, type);
}

Result LogSumExp(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(const TensorType type, Reduced(call, call[1], call[2].flag()));
  return One(IsFloat(type.dtype) ? type.dtype : DType::kF32, type.shape);
}

Result Deviation(Op /*op*/, const Call& call) {
  GO_ASSIGN_OR_RETURN(TensorType type, Reduced(call, call[1], call[3].flag()));
  GO_RETURN_IF_ERROR(CheckFloat(type.dtype));
  return ResultTypes{std::move(type)};
}

Result DeviationAndMean(Op op, const Call& call) {
  GO_ASSIGN_OR_RETURN(const ResultTypes one, Deviation(op, call));
  return ResultTypes(2, one[0]);
}

Result SumToSize(Op /*op*/, const Call& call) {
  const TensorType& x = call.type(0);
  const Ints& size = call[1].ints();
  GO_RETURN_IF_ERROR(CheckArithmetic(x.dtype));
  GO_RETURN_IF_ERROR(CheckBroadcastsTo(size, x.shape));
  const bool sums = size != x.shape || size.empty();
  return One(sums && !IsFloat(x.dtype) ? DType::kI64 : x.dtype, size);
}

Result RunningTotal(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(LengthAlong(call, call[1]).status());
  return Total(call, call.type(0).shape);
}

Result LogCumSumExp(Op op, const Call& call) {
  GO_RETURN_IF_ERROR(LengthAlong(call, call[1]).status());
  return OfFloats(op, call);
}

Result Differences(Op /*op*/, const Call& call) {
  TensorType type = call.type(0);
  const int64_t n = call[1].integer();
  if (type.rank() == 0 || n < 0) return Invalid("no differences of order ", n, " in ", type);
  GO_RETURN_IF_ERROR(CheckArithmetic(type.dtype));
  GO_ASSIGN_OR_RETURN(const int dim, WrapDim(call[2].integer(), type.rank()));
  for (const int i : {3, 4}) {
    if (call[i].is_none()) continue;
    Ints rest = call.type(i).shape;
    if (rest.size() == type.shape.size()) rest[dim] = type.shape[dim];
    if (rest != type.shape) return Invalid("cannot join ", call.type(i), " to ", call.type(0));
    if (n == 0) continue;
    type.shape[dim] += call.type(i).shape[dim];
    GO_ASSIGN_OR_RETURN(type.dtype, Promote(type.dtype, call.type(i).dtype));
  }
  type.shape[dim] = std::max<int64_t>(type.shape[dim] - n, 0);
  return ResultTypes{std::move(type)};
}

template <int Dim>
Result Ordered(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(LengthAlong(call, call[Dim]).status());
  return WithPositions(call.type(0));
}
template Result Ordered<1>(Op, const Call&);
template Result Ordered<2>(Op, const Call&);

template <int Dim>
Result Order(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(LengthAlong(call, call[Dim]).status());
  return One(DType::kI64, call.type(0).shape);
}
template Result Order<1>(Op, const Call&);
template Result Order<2>(Op, const Call&);

Result TopK(Op /*op*/, const Call& call) {
  TensorType type = call.type(0);
  const int64_t k = call[1].integer();
  GO_ASSIGN_OR_RETURN(const int64_t length, LengthAlong(call, call[2]));
  if (k < 0 || k > length) return Invalid("dim ", call[2], " of ", type, " has no ", k, " values");
  if (type.rank() > 0) type.shape[*WrapDim(call[2].integer(), type.rank())] = k;
  return WithPositions(type);
}

Result KthValue(Op /*op*/, const Call& call) {
  return Selected(call, call[1].integer(), call[2], call[3].flag());
}

Result Median(Op /*op*/, const Call& call) { return Selected(call, 1, call[1], call[2].flag()); }

Result WholeMedian(Op /*op*/, const Call& call) {
  GO_RETURN_IF_ERROR(CheckArithmetic(call.type(0).dtype));
  if (call.type(0).numel() == 0) return Unimplemented("an empty tensor has no median");
  return One(call.type(0).dtype, {});
}

Result Histogram(Op /*op*/, const Call& call) {
  const DType dtype = call.type(0).dtype;
  GO_RETURN_IF_ERROR(CheckArithmetic(dtype));
  if (dtype == DType::kBool) return Invalid("expected numbers, found ", call.type(0));
  if (call[1].integer() < 1) return Invalid("expected at least one bin, found ", call[1]);
  const double least = call[2].number();
  const double most = call[3].number();
  if (!std::isfinite(least) || !std::isfinite(most) || least > most)
    return Invalid("expected a finite range, found ", call[2], " to ", call[3]);
  return One(dtype, {call[1].integer()});
}

}  // namespace graphopt::infer
