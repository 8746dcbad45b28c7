// Ops that work element by element: how they promote and broadcast, and what they hand to Apply().
#include <algorithm>

#include "runtime/src/prove/meanings/meanings.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

// Gives a result's element from those of the tensors among the arguments, by position.
using Formula = std::function<Term(const Terms&)>;

Array Mapped(Term dtype, const Objects& args, const Formula& formula) {
  Shape shape = Shape::Of({});
  Arrays tensors;
  for (const Object& arg : args) {
    if (!arg.is_array()) continue;
    shape = Broadcast(shape, arg.array()->shape);
    tensors.push_back(arg.array());
  }
  const auto reading = [&](const Shape& whole, const Array& only) {
    return [=](const Terms& index) {
      Terms elements;
      for (const Object& arg : args)
        elements.push_back(arg.is_array() ? AtBroadcast(only ? only : arg.array(), whole, index)
                                          : Term());
      return formula(elements);
    };
  };
  ArrayData result{dtype, shape, reading(shape, nullptr)};
  if (const Array source = tensors.size() == 1 ? tensors[0]->shuffled : nullptr)
    result.shuffled = MakeArray({dtype, source->shape, reading(source->shape, source)});
  return MakeArray(std::move(result));
}

Term OperandAs(const Object& arg, Term element, Term dtype) {
  if (arg.is_array()) return Cast(arg.array()->dtype, dtype, element);
  return (arg.is_number() ? arg : Object::Of(Term(0))).CastTo(dtype);
}

Term ComputeType(Term dtype) { return Ask(Trait::kComputeType, {dtype}); }
Term HasOneElement(const Object& arg) {
  return arg.is_array() ? Equal(arg.array()->shape.Numel(), 1) : Bool(true);
}

bool IsMask(Op op, size_t index) {
  return (op == Op::kWhere && index == 0) || (op == Op::kMaskedFill && index == 1);
}

// Tensors with dims outrank 0-D tensors, which outrank numbers.
Term PromotedType(const OpDef& def, Op op, const Objects& args) {
  Term with_dims = NoDType();
  Term without = NoDType();
  Term numbers = NoDType();
  Terms dtypes;
  for (size_t i = 0; i < args.size(); ++i) {
    if (IsMask(op, i) || (op == Op::kMaskedFill && i > 0)) continue;
    if (args[i].is_number() && def.params[i].kind == Param::Kind::kOperand)
      numbers = Ask(Trait::kOutranked, {numbers, args[i].number_kind});
    if (!args[i].is_array()) continue;
    const Term dtype = dtypes.emplace_back(args[i].array()->dtype);
    const Term is_scalar = Equal(args[i].array()->shape.rank, 0);
    with_dims = Ask(Trait::kPromoted, {with_dims, If(is_scalar, NoDType(), dtype)});
    without = Ask(Trait::kPromoted, {without, If(is_scalar, dtype, NoDType())});
  }
  const bool alike = !dtypes.empty() && std::ranges::count(dtypes, dtypes[0]) == std::ssize(dtypes);
  const Term tensors = alike ? dtypes[0] : Ask(Trait::kOutranked, {with_dims, without});
  if (!alike) Require(Not(Equal(tensors, InvalidDType())));
  const Term promoted = Ask(Trait::kOutranked, {tensors, numbers});
  Require(Not(Is(promoted, DType::kU64)));
  return promoted;
}

int BoundsGiven(const Object& low, const Object& high) {
  return (low.is_none() ? 0 : kHasLow) | (high.is_none() ? 0 : kHasHigh);
}

int VariantOf(Op op, const Objects& args) {
  if (op == Op::kClamp || op == Op::kHardtanh) return BoundsGiven(args[1], args[2]);
  if (op == Op::kPow)
    return args[1].is_array() ? 0 : kSquares | (args[0].is_array() ? kTakesRoots : 0);
  if (op != Op::kGelu && op != Op::kGeluBackward) return 0;
  if (args.back().text != "none" && args.back().text != "tanh") throw Impossible{};
  return args.back().text == "tanh" ? kByTanh : 0;
}

// Quantize and dequantize, which scale in `compute` and then cast.
Array Scaled(Op op, const Objects& args) {
  const bool quantizes = op == Op::kQuantize;
  const Term from = args[0].array()->dtype;
  const Term to = args[2].term;
  const Term compute = args[quantizes ? 5 : 3].term;
  Require(And({Ask(Trait::kIsFp8, {quantizes ? to : from}), IsFloat(quantizes ? from : to),
               Ask(Trait::kIsReal, {compute})}));
  if (args[1].is_array()) {
    const Term scale = args[1].array()->dtype;
    Require(Or({Equal(scale, compute), Equal(scale, ComputeType(compute))}));
  }
  return Mapped(to, args, [=](const Terms& x) {
    const Terms operands = {OperandAs(args[0], x[0], compute),
                            OperandAs(args[1], x[1], ComputeType(compute))};
    Term value = Apply(args.back().flag() ? Op::kDiv : Op::kMul, 0, compute, operands);
    if (const int bounds = quantizes ? BoundsGiven(args[3], args[4]) : 0; bounds != 0) {
      value = Apply(Op::kClamp, bounds, compute,
                    {value, OperandAs(args[3], {}, compute), OperandAs(args[4], {}, compute)});
    }
    return Cast(compute, to, value);
  });
}

}  // namespace

Shape Broadcast(const Shape& a, const Shape& b) {
  Shape shape{Larger(a.rank, b.rank), Terms(std::max(a.sizes.size(), b.sizes.size()))};
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim) {
    const Term left = a.FromEnd(dim);
    const Term right = b.FromEnd(dim);
    Term& size = shape.sizes[shape.sizes.size() - 1 - dim] = left == 1 ? right : left;
    if (left == right || left == 1 || right == 1) continue;
    Require(Or({Equal(left, 1), Equal(right, 1), Equal(left, right)}));
    size = If(Equal(left, 1), right, left);
  }
  return shape;
}

void RequireBroadcastsTo(const Shape& from, const Shape& to) {
  Require(AtMost(from.rank, to.rank));
  for (size_t dim = 0; dim < from.sizes.size(); ++dim)
    Require(Or({Equal(from.FromEnd(dim), 1), Equal(from.FromEnd(dim), to.FromEnd(dim))}));
}

Array Converted(const Array& array, Term dtype) {
  return Mapped(dtype, {Object::Of(array)},
                [from = array->dtype, dtype](const Terms& x) { return Cast(from, dtype, x[0]); });
}

Array Magnitudes(const Array& array) {
  const Term dtype = array->dtype;
  return Mapped(dtype, {Object::Of(array)},
                [=](const Terms& x) { return Apply(Op::kAbs, 0, dtype, x); });
}

Array AnyPointwise(int place, const Objects& operands) {
  const Term dtype = Variable(Sort::kDType, place);
  return Mapped(dtype, operands, [=](const Terms& x) {
    // All that promotion can see of its operands.
    Terms seen = {dtype};
    for (size_t i = 0; i < x.size(); ++i) {
      seen.insert(seen.end(), {x[i], operands[i].array()->dtype,
                               If(Equal(operands[i].array()->shape.rank, 0), 1, 0),
                               If(HasOneElement(operands[i]), 1, 0)});
    }
    return OpaqueElement(Opaque::kAnyOp, seen);
  });
}

Term CommonTypeOf(const OpDef& def, Op op, const Objects& args) {
  const Term promoted = PromotedType(def, op, args);
  const bool gives_floats =
      (op >= Op::kReciprocal && op <= Op::kSigmoid) || op == Op::kDiv || op == Op::kAtan2;
  return gives_floats ? If(IsFloat(promoted), promoted, TypeTerm(DType::kF32)) : promoted;
}

Arrays PointwiseMeaning(const OpDef& def, Op op, const Objects& args) {
  if (op == Op::kQuantize || op == Op::kDequantize) return {Scaled(op, args)};
  if (op == Op::kCast)
    return {Converted(args[0].array(), args[1].is_none() ? args[0].array()->dtype : args[1].term)};
  if (op == Op::kBitcast) {
    const Term from = args[0].array()->dtype;
    const Term to = args[1].term;
    Require(Equal(Ask(Trait::kBytes, {from}), Ask(Trait::kBytes, {to})));
    Require(Or({Not(Is(to, DType::kBool)), Equal(from, to)}));
    return {Mapped(to, args, [=](const Terms& x) { return Bitcast(from, to, x[0]); })};
  }
  const Term common = CommonTypeOf(def, op, args);
  const Term boolean = TypeTerm(DType::kBool);
  if ((op >= Op::kSilu && op <= Op::kLeakyRelu) ||
      (op >= Op::kThresholdBackward && op <= Op::kTanhBackward))
    Require(IsFloat(common));
  if (op == Op::kBitwiseNot || op == Op::kQuotient ||
      (op >= Op::kBitwiseAnd && op <= Op::kShiftRight))
    Require(Not(IsFloat(common)));
  if (op == Op::kNeg || op == Op::kSub || op == Op::kRsub || op == Op::kHardtanh)
    Require(Not(Equal(common, boolean)));
  if (op == Op::kWhere || op == Op::kMaskedFill)
    Require(Equal(args[op == Op::kWhere ? 0 : 1].array()->dtype, boolean));
  const Term dtype = GivesBool(op)       ? boolean
                     : op == Op::kSquare ? If(Equal(common, boolean), TypeTerm(DType::kI64), common)
                                         : common;
  const int variant = VariantOf(op, args);
  return {Mapped(dtype, args, [=](const Terms& x) {
    Terms operands;
    for (size_t i = 0; i < args.size(); ++i) {
      if (args[i].is(Object::Kind::kString)) continue;
      const bool is_slope =
          (op == Op::kLeakyRelu || op == Op::kLeakyReluBackward) && !args[i].is_array();
      const Term wide = (op == Op::kMul || op == Op::kDiv) && i == 1
                            ? And({HasOneElement(args[1]), IsFloat(common)})
                            : Bool(is_slope || (op == Op::kHardtanhBackward && i > 1));
      const auto as = [&](Term type) { return OperandAs(args[i], x[i], type); };
      operands.push_back(IsMask(op, i)         ? x[i]
                         : wide->is_constant() ? as(If(wide, ComputeType(common), common))
                                               : If(wide, as(ComputeType(common)), as(common)));
    }
    if (op == Op::kPow && variant != 0) operands.push_back(Wide(args[1]));
    return Apply(op, variant, common, operands);
  })};
}

}  // namespace graphopt::prove
