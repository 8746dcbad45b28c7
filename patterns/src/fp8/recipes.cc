#include "patterns/src/fp8/recipes.h"

#include <algorithm>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/fp8/delayed.h"

namespace graphopt::fp8 {
namespace {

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

ValueId RowwiseScale(Builder& add, ValueId amax, DType dtype) {
  return add(Op::kExp2, {add(Op::kFloor, {add(Op::kLog2, {CurrentScale(add, amax, dtype)})})});
}

Quantized Rowwise(Builder& add, ValueId x, int dim, DType dtype) {
  const ValueId scale = RowwiseScale(add, Amax(add, x, {dim}), dtype);
  return {Saturated(add, x, scale, dtype), add(Op::kReciprocal, {scale})};
}

// A tensor with some of its dims cut into blocks.
struct Blocks {
  Blocks(const Ints& shape, const Ints& dims, int64_t side) : counts(shape) {
    for (int dim = 0; dim < std::ssize(shape); ++dim) {
      const bool is_cut = std::ranges::count(dims, dim) > 0;
      if (is_cut) counts[dim] = Combine(SizeOp::kFloorDiv, shape[dim], side);
      split.push_back(counts[dim]);
      if (!is_cut) continue;
      within.push_back(std::ssize(split));
      split.push_back(side);
    }
  }

  Ints counts;  // the shape of the scales
  Ints split;   // the tensor's, with one more dim for each that is cut
  Ints within;  // those dims
};

Quantized Blockwise(Builder& add, ValueId x, const Ints& shape, const Ints& dims, DType dtype) {
  const Blocks blocks(shape, dims, kBlockwiseSide);
  x = add.Reshape(x, blocks.split);
  const ValueId scale = CurrentScale(add, Amax(add, x, blocks.within), dtype);
  return {add.Reshape(Saturated(add, x, scale, dtype), shape),
          add.Reshape(add(Op::kReciprocal, {scale}), blocks.counts)};
}

// A scale for each group of each column, as [groups, 1, columns]. Each chunk's amax is found first.
Quantized RowwiseInGroups(Builder& add, ValueId x, const Ints& shape, const Regrouping& regrouping,
                          DType dtype) {
  const auto [groups, chunk, chunks, fills_empty] = regrouping.chunking;
  const ValueId owners = regrouping.aligned.owners;
  x = add.Reshape(x, {chunks, chunk, shape[1]});
  const ValueId of_chunks = Amax(add, x, {1});
  const ValueId zeros = add.Reshape(add(Op::kFull, {Ints{groups, shape[1]}, 0.0, DType::kF32}),
                                    {groups, 1, shape[1]});
  const ValueId scale =
      RowwiseScale(add, add("index_reduce", {zeros, 0, owners, of_chunks, "amax"}), dtype);
  return {add.Reshape(Saturated(add, x, add("index_select", {scale, 0, owners}), dtype), shape),
          add(Op::kReciprocal, {scale})};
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

Quantized Mxfp8(Builder& add, ValueId x, const Ints& shape, int dim, DType dtype,
                Fp8Options::MxRounding rounding) {
  const auto [scales, split, within] = Blocks(shape, {dim}, kMxBlockSize);
  const ValueId blocks = add.Reshape(x, split);
  const ValueId exponent = BlockExponent(add, Amax(add, blocks, within), dtype, rounding);
  const ValueId opposite = add(Op::kRsub, {exponent, 2 * kExponentBias});
  const ValueId factor =
      add(Op::kBitcast, {add(Op::kShiftLeft, {opposite, kMantissaBits}), DType::kF32});
  return {add.Reshape(Saturated(add, blocks, factor, dtype), shape),
          add.Reshape(add(Op::kBitcast, {add.Cast(exponent, DType::kU8), DType::kE8M0}), scales)};
}

}  // namespace

int64_t SumMultiple(Recipe recipe) {
  if (recipe == Recipe::kBlockwise) return kBlockwiseSide;
  return recipe == Recipe::kMxfp8 ? kMxBlockSize : kFp8Multiple;
}

int64_t RoundedUp(int64_t size, int64_t multiple) {
  const int64_t groups =
      Combine(SizeOp::kFloorDiv, Combine(SizeOp::kAdd, size, multiple - 1), multiple);
  return Combine(SizeOp::kMul, groups, multiple);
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

// `x` is to be padded to `shape`, and is summed along `dim`.
Quantized Quantizer::InParts(Builder& add, const CastRequest& request, ValueId x, const Ints& shape,
                             int dim) const {
  if (request.recipe == Recipe::kBlockwise && request.tiles) {
    // Padded both ways, it is the same cast for the forward product and for the input's gradient.
    const auto rank = static_cast<int64_t>(shape.size());
    Ints whole = shape;
    for (const int64_t cut : {rank - 2, rank - 1}) {
      if (cut != dim) whole[cut] = RoundedUp(shape[cut], kBlockwiseSide);
    }
    const Quantized tiles =
        Blockwise(add, add.Pad(x, whole), whole, {rank - 2, rank - 1}, request.dtype);
    return {add.Crop(tiles.data, shape), tiles.scale};
  }
  x = add.Pad(x, shape);
  if (request.recipe == Recipe::kBlockwise) return Blockwise(add, x, shape, {dim}, request.dtype);
  if (request.recipe == Recipe::kMxfp8)
    return Mxfp8(add, x, shape, dim, request.dtype, options_.mx_rounding);
  return request.regrouping == nullptr
             ? Rowwise(add, x, dim, request.dtype)
             : RowwiseInGroups(add, x, shape, *request.regrouping, request.dtype);
}

// It works on the terms as rows, which is how tokens lie.
Quantized Quantizer::Regrouped(Builder& add, const CastRequest& request) const {
  const Matrix& matrix = request.matrix;
  const AlignedGroups& aligned = request.regrouping->aligned;
  const bool on_left = request.summed_dim == 1;
  Ints shape = request.padded_shape;
  if (on_left) std::swap(shape[0], shape[1]);
  ValueId x = add.Reshape(matrix.root, {matrix.rows, matrix.columns});
  if (matrix.transposed != on_left) x = add.Transpose(x);
  x = add("index_select", {x, 0, add.Reshape(aligned.sources, {shape[0]})});
  x = add(Op::kWhere, {add.Reshape(aligned.filled, {shape[0], 1}), x, 0.0});
  const Quantized parts = InParts(add, request, x, shape, 0);
  return on_left ? Quantized{add.Transpose(parts.data), add.Transpose(parts.scale)} : parts;
}

// A tensor is cast as it lies and transposed afterwards, so that one pass can serve all its uses.
Quantized Quantizer::Cast(Builder& add, const CastRequest& request) {
  if (request.regrouping != nullptr) return Regrouped(add, request);
  const Matrix& matrix = request.matrix;
  Ints shape = request.padded_shape;
  if (matrix.transposed) std::swap(shape[0], shape[1]);
  shape = matrix.Stacked(shape);
  const auto as_it_lies = [&](ValueId value) {
    return add.Reshape(value, matrix.Stacked({matrix.rows, matrix.columns}));
  };
  const auto oriented = [&](ValueId value) {
    return matrix.transposed ? add.Transpose(value) : value;
  };
  if (request.recipe == Recipe::kDelayed || request.recipe == Recipe::kCurrent) {
    const Quantized whole = Tensorwise(add, request);
    return {oriented(add.Pad(as_it_lies(whole.data), shape)), whole.scale};
  }
  const int dim =
      (matrix.groups ? 1 : 0) + (matrix.transposed ? 1 - request.summed_dim : request.summed_dim);
  const Quantized parts = InParts(add, request, as_it_lies(matrix.root), shape, dim);
  return {oriented(parts.data), oriented(parts.scale)};
}

}  // namespace graphopt::fp8
