// Type inference for the built-in ops, by the names in ops.def.
#pragma once

#include <initializer_list>
#include <utility>

#include "graphopt/ir/op_table.h"
#include "ir/internal/ops/ops.h"

namespace graphopt::infer {

using Result = absl::StatusOr<ResultTypes>;
using Function = Result(Op, const Call&);

// infer_pointwise.cc
Function Arithmetic, RealValued, Activation, Comparison, Bitwise, Where, MaskedFill, Cast, Bitcast,
    Quantize, Dequantize, RandomBits;
bool Commutes(const Graph& graph, NodeId node);
absl::StatusOr<DType> Promote(DType a, DType b);

// infer_shapes.cc
Function View, Full, Arange, Copy, Cat, Stack, Roll, Scatter, Reduction;

// infer_products.cc
Function Matmul, Linear, Addmm, Gemm, GroupedGemm, GroupedMm, ScaledGroupedMm;

// infer_scaled_products.cc
Function ScaledMm, ScaledMmV2;

// infer_norms.cc
Function BatchNorm, BatchNormBackward, LayerNorm, LayerNormBackward, RmsNorm, Softmax;
// The type of a statistic taken over the trailing dims `normalized`.
absl::StatusOr<TensorType> RowStatistic(const TensorType& input, const Ints& normalized);

// infer_primitives.cc
Function Check, Take, Put, AlongRows, Conv, Opaque, Nothing;
// The shape of graphopt.conv's result.
absl::StatusOr<Ints> ConvolvedShape(const Ints& input, const Ints& weight, const Ints& stride,
                                    const Ints& padding, const Ints& dilation, int64_t groups);

// infer_attention.cc
Function Attend;

// A lone result.
inline Result One(DType dtype, Ints shape) { return ResultTypes{{dtype, std::move(shape)}}; }
inline Result One(absl::StatusOr<TensorType> type) {
  if (!type.ok()) return type.status();
  return ResultTypes{*std::move(type)};
}

// For an argument of the kind `dtype?`.
inline DType DTypeOr(const Arg& given, DType otherwise) {
  return given.is_none() ? otherwise : given.dtype();
}
// FP8 or e8m0.
inline bool IsByteFloat(DType dtype) { return IsFloat(dtype) && SizeBytes(dtype) == 1; }

// infer_checks.cc
absl::Status CheckBroadcastsTo(const Ints& shape, const Ints& target);
absl::Status CheckFloat(DType dtype);
absl::Status CheckNotU64(DType dtype);
// Each of these arguments must be absent, or a float tensor of `shape` that is f64 only if the
// op's input is.
absl::Status CheckFloats(Op op, const Call& call, std::initializer_list<int> indices,
                         const Ints& shape);
absl::Status CheckPresent(Op op, const Call& call, std::initializer_list<int> indices);
// The dtype of a tensor that is made of a Python number.
DType DefaultDType(const Arg& number);

}  // namespace graphopt::infer
