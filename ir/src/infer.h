// Type inference for the built-in ops, by the names in ops.def.
#pragma once

#include "graphopt/ir/op_table.h"
#include "ir/src/ops.h"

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

// infer_layers.cc
Function Matmul, Linear, Addmm, ScaledMm, Gemm, BatchNorm, BatchNormBackward, LayerNorm,
    LayerNormBackward, RmsNorm, Softmax;

// infer_core.cc
Function Check, Take, Put, AlongRows, Conv, Opaque, Nothing;
// The shape of graphopt.conv's result.
absl::StatusOr<Ints> ConvolvedShape(const Ints& input, const Ints& weight, const Ints& stride,
                                    const Ints& padding, const Ints& dilation, int64_t groups);

inline Result One(DType dtype, Ints shape) { return ResultTypes{{dtype, std::move(shape)}}; }
absl::Status CheckBroadcastsTo(const Ints& shape, const Ints& target);
absl::Status CheckFloat(DType dtype);

}  // namespace graphopt::infer
