#include "ir/internal/ops/products.h"

namespace graphopt {
namespace {

// Of an operand or of its scales.
int64_t LinesOf(const TensorType& type, int side) { return type.shape[type.rank() - 2 + side]; }
int64_t TermsOf(const TensorType& type, int side) { return type.shape[type.rank() - 1 - side]; }

}  // namespace

ScaleKind ProductTypes::Kind() const {
  if (scales[0].dtype == DType::kE8M0) return ScaleKind::kMx;
  // Where the sum is cut, scales that are constant along it come for each group.
  if (grouped && CutOf(operands[0].rank(), operands[1].rank()) == GroupCut::kSum)
    return scales[0].rank() == 3 ? ScaleKind::kOuter : ScaleKind::kBlockwise;
  const auto is_outer = [&](int side) {
    const TensorType& scale = scales[side];
    if (!grouped && scale.numel() == 1) return true;
    return scale.rank() >= 2 && TermsOf(scale, side) == 1 &&
           LinesOf(scale, side) == LinesOf(operands[side], side);
  };
  return is_outer(0) && is_outer(1) ? ScaleKind::kOuter : ScaleKind::kBlockwise;
}

std::array<int64_t, 2> ProductTypes::Block(int side) const {
  const TensorType& operand = operands[side];
  const ScaleKind kind = Kind();
  const bool outer = kind == ScaleKind::kOuter;
  const bool for_each =
      scales[side].rank() >= 2 && LinesOf(scales[side], side) == LinesOf(operand, side);
  const int64_t lines = for_each ? 1 : outer ? LinesOf(operand, side) : kBlockwiseSide;
  const int64_t terms = outer                    ? TermsOf(operand, side)
                        : kind == ScaleKind::kMx ? kMxBlockSize
                                                 : kBlockwiseSide;
  return side == 0 ? std::array{lines, terms} : std::array{terms, lines};
}

ProductTypes TypesOfProduct(Op op, const Call& call) {
  return {{call.type(gemm_arg::kA), call.type(gemm_arg::kB)},
          {call.type(gemm_arg::kScaleA), call.type(gemm_arg::kScaleB)},
          op == Op::kGroupedGemm};
}

ScaleKind ScaleKindOf(Op op, const Call& call) {
  return call[gemm_arg::kScaleA].is_value() ? TypesOfProduct(op, call).Kind() : ScaleKind::kNone;
}

// There are few groups, so running totals and look-ups are masked reductions, which fuse.
AlignedGroups AlignGroups(const std::function<ValueId(Op, Args)>& add, ValueId offs,
                          const Chunking& chunking) {
  const auto column = [&](ValueId vector) { return add(Op::kUnsqueeze, {vector, 1}); };
  const auto masked = [&](Op reduction, ValueId mask, ValueId values) {
    return add(reduction, {add(Op::kWhere, {mask, values, 0}), Ints{1}});
  };
  const int64_t chunk = chunking.chunk;
  const ValueId groups = add(Op::kArange, {0, chunking.groups});
  const ValueId old_ends = add(Op::kCast, {offs, DType::kI64});
  const ValueId old_starts = masked(Op::kAmax, add(Op::kLt, {groups, column(groups)}), old_ends);
  const ValueId sizes = add(Op::kSub, {old_ends, old_starts});
  const ValueId rounded = add(Op::kBitwiseAnd, {add(Op::kAdd, {sizes, chunk - 1}), -chunk});
  const ValueId room = add(Op::kClamp, {rounded, chunking.fills_empty ? chunk : 0});

  AlignedGroups aligned;
  aligned.ends = masked(Op::kSum, add(Op::kLe, {groups, column(groups)}), room);
  aligned.shifts = add(Op::kSub, {add(Op::kSub, {aligned.ends, room}), old_starts});
  const ValueId firsts = column(add(Op::kMul, {add(Op::kArange, {0, chunking.chunks}), chunk}));
  const ValueId passed = add(Op::kCast, {add(Op::kLe, {aligned.ends, firsts}), DType::kI64});
  aligned.owners = add(Op::kClamp, {add(Op::kSum, {passed, Ints{1}}), 0, chunking.groups - 1});
  const ValueId owns = add(Op::kEq, {groups, column(aligned.owners)});
  const ValueId starts = add(Op::kSub, {firsts, column(masked(Op::kSum, owns, aligned.shifts))});
  const ValueId sources = add(Op::kAdd, {starts, add(Op::kArange, {0, chunk})});
  aligned.filled = add(Op::kLt, {sources, column(masked(Op::kSum, owns, old_ends))});
  aligned.sources = add(Op::kWhere, {aligned.filled, sources, 0});
  return aligned;
}

}  // namespace graphopt
