#include "patterns/src/fp8/recipes.h"

#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/fp8/delayed.h"

namespace graphopt::fp8 {
namespace {

using Recipe = Fp8Options::Recipe;

// The layout of an f32.
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;
constexpr int kNanExponent = 255;

ValueId Saturated(Builder& add, ValueId x, ValueId scale, DType dtype) {
  const double limit = Info(dtype).max_finite;
  const ValueId scaled = add(Op::kMul, {add.Cast(x, DType::kF32), scale});
  return add(Op::kCast, {add(Op::kClamp, {scaled, -limit, limit}), dtype});
}

// Without a dim, of the whole tensor.
ValueId Amax(Builder& add, ValueId x, const Ints& dims = {}) {
  return add.Cast(add(Op::kAmax, {add(Op::kAbs, {x}), dims, !dims.empty()}), DType::kF32);
}

// One division, correctly rounded, where PyTorch would take a number over a tensor in two steps.
// torchao's least amax keeps the scale of a tensor of zeros finite.
ValueId CurrentScale(Builder& add, ValueId amax, DType dtype) {
  constexpr double kLeastAmax = 1e-12;
  const ValueId limit = add.Number(Info(dtype).max_finite);
  return add(Op::kDiv, {limit, add(Op::kClamp, {amax, kLeastAmax})});
}

Quantized Rowwise(Builder& add, ValueId x, int dim, DType dtype) {
  const ValueId fitted = CurrentScale(add, Amax(add, x, {dim}), dtype);
  const ValueId scale = add(Op::kExp2, {add(Op::kFloor, {add(Op::kLog2, {fitted})})});
  return {Saturated(add, x, scale, dtype), add(Op::kReciprocal, {scale})};
}

// The biased exponent of a block's scale, as an i32.
ValueId BlockExponent(Builder& add, ValueId amax, DType dtype, Fp8Options::MxRounding rounding) {
  const double limit = Info(dtype).max_finite;
  ValueId exponent;
  if (rounding == Fp8Options::MxRounding::kFloor) {
    const ValueId own =
        add(Op::kShiftRight, {add(Op::kBitcast, {amax, DType::kI32}), kMantissaBits});
    exponent = add(Op::kClamp, {add(Op::kSub, {own, std::ilogb(limit)}), 0});
  } else {
    // Adding a full mantissa rounds up. The least scale is the subnormal with only its top bit.
    constexpr int kLeastScaleBits = 1 << (kMantissaBits - 1);
    const ValueId bits = add(Op::kBitcast, {add(Op::kMul, {amax, 1 / limit}), DType::kI32});
    const ValueId up =
        add(Op::kShiftRight, {add(Op::kAdd, {bits, (1 << kMantissaBits) - 1}), kMantissaBits});
    exponent = add(Op::kWhere, {add(Op::kGt, {bits, kLeastScaleBits}), up, 0});
  }
  return add(Op::kWhere, {add(Op::kIsFinite, {amax}), exponent, kNanExponent});
}

Quantized ByBlocks(Builder& add, ValueId x, const Ints& shape, int dim, DType dtype,
                   Fp8Options::MxRounding rounding) {
  Ints scales = shape;
  scales[dim] = Combine(SizeOp::kFloorDiv, shape[dim], kMxBlockSize);
  Ints split = scales;
  split.insert(split.begin() + dim + 1, kMxBlockSize);
  const ValueId blocks = add.Reshape(x, split);
  const ValueId exponent = BlockExponent(add, Amax(add, blocks, {dim + 1}), dtype, rounding);
  const ValueId opposite = add(Op::kRsub, {exponent, 2 * kExponentBias});
  const ValueId factor =
      add(Op::kBitcast, {add(Op::kShiftLeft, {opposite, kMantissaBits}), DType::kF32});
  return {add.Reshape(Saturated(add, blocks, factor, dtype), shape),
          add.Reshape(add(Op::kBitcast, {add.Cast(exponent, DType::kU8), DType::kE8M0}), scales)};
}

}  // namespace

int64_t Quantizer::SumMultiple() const {
  return options_.recipe == Recipe::kMxfp8 ? kMxBlockSize : kFp8Multiple;
}

Quantized Quantizer::Tensorwise(Builder& add, const CastRequest& request) {
  const ValueId x = request.matrix.root;
  Quantized& known = whole_tensors_[{x, request.dtype}];
  if (known.data) return known;
  const ValueId amax = Amax(add, x);
  HintedScale chosen;
  if (options_.recipe == Recipe::kCurrent) {
    chosen.guessed = chosen.scale = CurrentScale(add, amax, request.dtype);
  } else if (request.varies && keeper_ != Keeper::kNobody) {
    chosen = CheckHint(add, HintFor(add, amax, request), amax, request.dtype);
  } else {
    const ValueId limit = add.Number(Info(request.dtype).max_finite);
    chosen.guessed = chosen.scale = FittedScale(add, amax, limit);
  }
  known.data = Saturated(add, x, chosen.guessed, request.dtype);
  known.scale = add(Op::kReciprocal, {chosen.scale});
  return known;
}

ValueId Quantizer::HintFor(Builder& add, ValueId amax, const CastRequest& request) {
  const std::string name = Cat("fp8.", request.layer, ".", request.part);
  const ValueId hint = add.AddState(name + "_scale", Ints(0), 1);
  hinted_casts_.push_back({request.layer, request.part, hint, amax});
  if (keeper_ == Keeper::kHost) return hint;
  const Ints shape = {options_.history_length};
  const History old = {hint, add.AddState(name + "_amax_history", shape, 0)};
  const ValueId newest = add.Reshape(amax, {1});
  const History next =
      Advanced(add, old, shape, newest, add.Number(Info(request.dtype).max_finite), options_);
  add.WriteState(old.amaxes, next.amaxes);
  add.WriteState(hint, add.Reshape(next.hint, {}));
  return hint;
}

// A tensor is cast as it lies and transposed afterwards, so that one pass can serve all its uses.
Quantized Quantizer::Cast(Builder& add, const CastRequest& request) {
  const Matrix& matrix = request.matrix;
  Ints shape = request.padded_shape;
  if (matrix.transposed) std::swap(shape[0], shape[1]);
  const int dim = matrix.transposed ? 1 - request.summed_dim : request.summed_dim;
  const auto padded = [&](ValueId value) {
    return add.Pad(add.Reshape(value, {matrix.rows, matrix.columns}), shape);
  };
  const auto oriented = [&](ValueId value) {
    return matrix.transposed ? add.Transpose(value) : value;
  };
  if (options_.recipe == Recipe::kDelayed || options_.recipe == Recipe::kCurrent) {
    const Quantized whole = Tensorwise(add, request);
    return {oriented(padded(whole.data)), whole.scale};
  }
  const ValueId x = padded(matrix.root);
  const Quantized parts = options_.recipe == Recipe::kRowwise
                              ? Rowwise(add, x, dim, request.dtype)
                              : ByBlocks(add, x, shape, dim, request.dtype, options_.mx_rounding);
  return {oriented(parts.data), oriented(parts.scale)};
}

}  // namespace graphopt::fp8
