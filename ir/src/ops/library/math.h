// Type inference for the ops of math.def, by the names there.
#pragma once

#include "ir/src/ops/infer.h"

namespace graphopt::infer {

// math_pointwise.cc. The first five broadcast and promote their operands.
Function OfTensors, OfNumbers, OfFloats, ToFloats, ToDoubles, PairOfFloats, Predicate, IsClose,
    IsIn, RoundedDivision, Celu, Rrelu, Frexp, LogSigmoidBackward, Prelu, Glu, GluBackward;

// math_reductions.cc
Function Quantifier, WholeProduct, Accumulation, NanMean, CountNonzero, BothExtremes, LogSumExp,
    Deviation, DeviationAndMean, SumToSize, RunningTotal, LogCumSumExp, Differences, TopK, KthValue,
    WholeMedian, Median, PowerSum, Histogram;
// Values and their positions, or the positions alone, along the dim that is argument `Dim`.
template <int Dim>
Result Ordered(Op op, const Call& call);
template <int Dim>
Result Order(Op op, const Call& call);

// math_norms.cc
Function PNorm, LinalgNorm, Renorm, WholeDistance, PairwiseDistance, AlongCommonDim, Cdist,
    CdistBackward, Pdist, PdistBackward, GroupNorm, NativeGroupNorm, GroupNormBackward,
    InstanceNorm, FusedRmsNorm, RmsNormBackward, WeightNorm, WeightNormAndNorms, WeightNormBackward;

// math_attention.cc
Function SoftmaxBackward, Attention, Absorbed, SeededAttention, FlashAttention,
    FlashAttentionBackward, KernelAttention, KernelAttentionBackward, AttentionRows,
    AttentionRowsBackward;

// math_losses.cc. `Reduction` is the position of that argument.
Function BinaryLoss, NllLoss, NllLossAndWeight, NllLossBackward, CrossEntropy, CosineLoss,
    TripletLoss;
template <int Reduction>
Result Loss(Op op, const Call& call);
template <int Reduction>
Result LossBackward(Op op, const Call& call);

// math_products.cc
Function Outer, CrossAlongAnyDim, Kron, Inner, Addmv, Addr, Baddbmm, Addbmm, Tensordot, Einsum,
    Bilinear, Trilinear;
// A tensor of `Rank` dims times a vector.
template <int Rank>
Result VectorProduct(Op op, const Call& call);

// math_recurrences.cc
template <int Gates>
Result Recurrent(Op op, const Call& call);
template <int Gates>
Result RecurrentCell(Op op, const Call& call);

}  // namespace graphopt::infer
