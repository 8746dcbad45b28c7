// Matrix products, with their scales and epilogues.
#include <array>

#include "ir/internal/ops/products.h"
#include "runtime/src/prove/meanings/meanings.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/polynomials.h"
#include "runtime/src/prove/terms/reductions.h"

namespace graphopt::prove {
namespace {

// By matmul's rules: vectors gain a dim and lose it again, and leading dims broadcast.
struct Factors {
  Factors(const Array& left, const Array& right) : a(left), b(right) {
    const Terms rows = a->shape.Items();
    const Terms columns = b->shape.Items();
    if (rows.empty() || columns.empty()) throw Impossible{};
    has_rows = rows.size() > 1;
    has_columns = columns.size() > 1;
    length = rows.back();
    Require(Equal(length, columns[has_columns ? columns.size() - 2 : 0]));
    batch = Broadcast(Shape::Of({rows.begin(), rows.end() - 1 - has_rows}),
                      Shape::Of({columns.begin(), columns.end() - 1 - has_columns}));
    sizes = batch.sizes;
    if (has_rows) sizes.push_back(rows[rows.size() - 2]);
    if (has_columns) sizes.push_back(columns.back());
  }

  // The element of an operand, on side 0 or 1, in a term of the sum at `index`.
  Term Factor(int side, const Terms& index, Term term) const {
    const Array& operand = side == 0 ? a : b;
    Terms at(index.begin(), index.begin() + std::ssize(batch.sizes));
    Shape spread = batch;
    const auto add = [&](Term coordinate, size_t from_end) {
      at.push_back(coordinate);
      spread.sizes.push_back(operand->shape.FromEnd(from_end));
    };
    if (side == 0 && has_rows) add(index[batch.sizes.size()], 1);
    add(term, side == 1 && has_columns ? 1 : 0);
    if (side == 1 && has_columns) add(index.back(), 0);
    return AtBroadcast(operand, spread, at);
  }

  Array a;
  Array b;
  bool has_rows;
  bool has_columns;
  Term length;
  Shape batch;
  Terms sizes;
};

// Whether the scale is the same for all terms of a sum.
Term IsOuter(const Array& scale, int side, const Terms& sizes) {
  const Term one = Equal(scale->shape.Numel(), 1);
  const Term fits =
      sizes.size() != 2
          ? one
          : Or({one, SameShape(scale->shape,
                               Shape::Of(side == 0 ? Terms{sizes[0], 1} : Terms{1, sizes[1]}))});
  return And({Is(scale->dtype, DType::kF32), AtMost(scale->shape.rank, 2), fits});
}

// The scale of an operand's element. Its terms lie along dim 1 - side.
Term BlockScale(Op op, int side, const Array& scale, const Array& data, Terms at) {
  if (op != Op::kGemm)
    throw OutOfReach{"the prover does not follow the block scales of _scaled_mm"};
  const bool is_mx = Decide(Is(scale->dtype, DType::kE8M0));
  at[1 - side] = Quotient(at[1 - side], is_mx ? kMxBlockSize : kBlockwiseSide);
  if (!is_mx && !Decide(Equal(scale->shape.FromEnd(1 - side), data->shape.FromEnd(1 - side))))
    at[side] = Quotient(at[side], kBlockwiseSide);
  return Wide(scale, at);
}

// The positions of the arguments that a product has, or -1.
struct Roles {
  int first = 0;
  int scales = -1;
  int bias = -1;
  int dtype = -1;
};

Roles RolesOf(Op op) {
  switch (op) {
    case Op::kLinear: return {.bias = 2};
    case Op::kAddmm: return {.first = 1, .bias = 0};
    case Op::kScaledMm: return {.scales = 2, .bias = 4, .dtype = 6};
    case Op::kGemm:
      return {.scales = gemm_arg::kScaleA, .bias = gemm_arg::kBias, .dtype = gemm_arg::kOutDType};
    default: return {};
  }
}

void RequireTypes(Op op, const Objects& args, const Array& a, const Array& b, Term dtype) {
  const Term both_fp8 = And({Ask(Trait::kIsFp8, {a->dtype}), Ask(Trait::kIsFp8, {b->dtype})});
  const Term alike = And({Equal(a->dtype, b->dtype), Not(Is(a->dtype, DType::kU64))});
  Require(op == Op::kScaledMm ? both_fp8 : op == Op::kGemm ? Or({both_fp8, alike}) : alike);
  Require(Equal(IsFloat(a->dtype), IsFloat(dtype)));
  if (op == Op::kLinear) Require(AtMost(b->shape.rank, 2));
  if (op == Op::kLinear || op == Op::kMatmul) return;
  const Term rank = op == Op::kBmm ? 3 : op == Op::kGemm && Decide(Equal(a->shape.rank, 3)) ? 3 : 2;
  Require(And({Equal(a->shape.rank, rank), Equal(b->shape.rank, rank),
               Equal(a->shape.FromEnd(2), b->shape.FromEnd(2))}));
  if (op != Op::kGemm) return;
  if (args[gemm_arg::kScaleA].is_none() != args[gemm_arg::kScaleB].is_none()) throw Impossible{};
  if (!args[gemm_arg::kScaleA].is_none()) Require(Ask(Trait::kIsFp8, {a->dtype}));
  const std::string& activation = args[gemm_arg::kActivation].text;
  if (activation != "none" && activation != "relu" && activation != "gelu_tanh") throw Impossible{};
}

}  // namespace

Array ProductMeaning(Op op, const Objects& args) {
  const Roles roles = RolesOf(op);
  const auto given = [&](int index) {
    return index >= 0 && !args[index].is_none() ? args[index].array() : nullptr;
  };
  const Array a = given(roles.first);
  Array b = given(roles.first + 1);
  const Term dtype =
      roles.dtype < 0 || args[roles.dtype].is_none() ? a->dtype : args[roles.dtype].term;
  RequireTypes(op, args, a, b, dtype);
  if (op == Op::kLinear && b->shape.Items().size() == 2) b = Permuted(b, {1, 0});
  const Factors factors(a, b);
  const Shape shape = Shape::Of(factors.sizes);
  const Array bias = given(roles.bias);
  const Array addend = op == Op::kGemm ? given(gemm_arg::kAddend) : nullptr;
  if (bias && roles.scales < 0) {
    Require(Equal(bias->dtype, dtype));
    RequireBroadcastsTo(bias->shape, shape);
  } else if (bias) {
    Require(And({IsFloat(dtype), IsFloat(bias->dtype),
                 SameShape(bias->shape, Shape::Of({shape.FromEnd(0)}))}));
  }
  if (addend)
    Require(And({IsFloat(dtype), IsFloat(addend->dtype), SameShape(addend->shape, shape)}));
  const std::array scales = {given(roles.scales), given(roles.scales < 0 ? -1 : roles.scales + 1)};
  const bool blocks =
      scales[0] &&
      !Decide(And({IsOuter(scales[0], 0, shape.sizes), IsOuter(scales[1], 1, shape.sizes)}));
  if (blocks) Require(Equal(shape.rank, 2));
  if (blocks && op == Op::kGemm)
    Require(And({Equal(scales[0]->dtype, scales[1]->dtype), Equal(scales[0]->shape.rank, 2),
                 Equal(scales[1]->shape.rank, 2)}));

  return MakeArray({dtype, shape, [=](const Terms& index) {
                      const bool is_float = Decide(IsFloat(dtype));
                      const Term wide = TypeTerm(is_float ? DType::kF64 : DType::kI64);
                      const auto spread = [&](const Array& array) {
                        return Cast(array->dtype, wide, AtBroadcast(array, shape, index));
                      };
                      Term value = Reduce(Op::kAdd, {factors.length}, [&](const Terms& term) {
                        Term left = Cast(a->dtype, wide, factors.Factor(0, index, term[0]));
                        Term right = Cast(b->dtype, wide, factors.Factor(1, index, term[0]));
                        if (blocks)
                          left = left * BlockScale(op, 0, scales[0], a, {index[0], term[0]});
                        if (blocks)
                          right = right * BlockScale(op, 1, scales[1], b, {term[0], index[1]});
                        return left * right;
                      });
                      if (scales[0] && !blocks)
                        value = value * spread(scales[0]) * spread(scales[1]);
                      if (op == Op::kAddmm) {
                        const Term beta = args[3].CastTo(wide);
                        value = args[4].CastTo(wide) * value;
                        return Stored(dtype, is_float,
                                      Decide(Equal(beta, 0)) ? value : value + beta * spread(bias));
                      }
                      if (op == Op::kGemm && is_float) value = value * Wide(args[gemm_arg::kAlpha]);
                      if (bias) value = value + spread(bias);
                      if (addend) value = value + spread(addend);
                      const std::string activation =
                          op == Op::kGemm && is_float ? args[gemm_arg::kActivation].text : "";
                      if (activation == "relu") value = If(Less(value, 0), 0.0, value);
                      return Stored(dtype, is_float,
                                    activation == "gelu_tanh" ? TanhGelu(value) : value);
                    }});
}

}  // namespace graphopt::prove
