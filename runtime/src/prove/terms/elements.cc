#include "runtime/src/prove/terms/elements.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/prove/terms/case.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

Sort SortOf(Term dtype) {
  if (Current().real) return Sort::kReal;
  if (!dtype->is_constant()) return Sort::kOpen;
  return IsFloat(DTypeOf(dtype)) ? Sort::kFloat : Sort::kBits;
}

Term Constant(bool is_float, int value) {
  return is_float || Current().real ? Term(static_cast<double>(value)) : BitsConstant(value);
}

Term Truth(Term condition) { return If(condition, Constant(false, 1), Constant(false, 0)); }
Term IsNan(Term x) { return Not(Equal(x, x)); }
Term IsInfinite(Term x) {
  return x->sort == Sort::kFloat ? Equal(Math(Op::kAbs, {x}), HUGE_VAL) : Bool(false);
}

Term Logistic(Term x) { return 1 / (1 + Math(Op::kExp, {-x})); }

// gelu(x) is x times this probability. Gives it, or its derivative.
Term GeluWeight(Term x, bool by_tanh, bool derivative) {
  const double root = std::sqrt(2 / std::numbers::pi);
  if (!by_tanh) {
    return derivative ? root / 2 * Math(Op::kExp, {-x * x / 2})
                      : (1 + Math(Op::kErf, {x / std::numbers::sqrt2})) / 2;
  }
  constexpr double kCubic = 0.044715;
  const Term t = Math(Op::kTanh, {root * (x + kCubic * x * x * x)});
  return derivative ? (1 - t * t) / 2 * root * (1 + 3 * kCubic * x * x) : (1 + t) / 2;
}

Term Clamped(Term x, Term low, Term high, int variant) {
  if ((variant & kHasLow) != 0) x = If(Or({Less(x, low), IsNan(low)}), low, x);
  return (variant & kHasHigh) != 0 ? If(Or({Less(high, x), IsNan(high)}), high, x) : x;
}

// A default term unless the op gives a bool.
Term Condition(Op op, Term a, Term b) {
  switch (op) {
    case Op::kEq: return Equal(a, b);
    case Op::kNe: return Not(Equal(a, b));
    case Op::kLt: return Less(a, b);
    case Op::kLe: return AtMost(a, b);
    case Op::kGt: return Less(b, a);
    case Op::kGe: return AtMost(b, a);
    case Op::kIsNan: return IsNan(a);
    case Op::kIsInf: return IsInfinite(a);
    case Op::kIsFinite: return Not(Or({IsNan(a), IsInfinite(a)}));
    case Op::kLogicalNot: return Equal(a, 0);
    case Op::kLogicalAnd: return Not(Or({Equal(a, 0), Equal(b, 0)}));
    case Op::kLogicalOr: return Not(And({Equal(a, 0), Equal(b, 0)}));
    default: return {};
  }
}

// The ops that are spelled alike for floats and integers, or a default term.
Term Shared(Op op, int variant, bool is_float, const Terms& x) {
  const Term zero = Constant(is_float, 0);
  switch (op) {
    case Op::kSign:
      return If(Less(0, x[0]), Constant(is_float, 1),
                If(Less(x[0], 0), Constant(is_float, -1), zero));
    case Op::kRelu: return If(Less(x[0], 0), zero, x[0]);
    case Op::kClamp:
    case Op::kHardtanh: return Clamped(x[0], x[1], x[2], variant);
    case Op::kClampMin: return Clamped(x[0], x[1], x[1], kHasLow);
    case Op::kClampMax: return Clamped(x[0], x[1], x[1], kHasHigh);
    case Op::kWhere: return If(Equal(x[0], 0), x[2], x[1]);
    case Op::kMaskedFill: return If(Equal(x[1], 0), x[0], x[2]);
    case Op::kMaximum:
    case Op::kMinimum: return Math(op, {x[0], x[1]});
    case Op::kNeg: return -x[0];
    case Op::kSquare: return x[0] * x[0];
    case Op::kAdd: return x[0] + x[2] * x[1];
    case Op::kSub: return x[0] - x[2] * x[1];
    case Op::kRsub: return x[1] - x[2] * x[0];
    case Op::kMul: return x[0] * x[1];
    default: return {};
  }
}

Term FloatPower(int variant, const Terms& x) {
  Term power = Current().real && x[2]->is_constant() && std::fabs(x[2]->number) == 0.5
                   ? x[0]
                   : Math(Op::kPow, {x[0], x[1]});
  const auto shortcut = [&](int needs, double exponent, const auto& value) {
    const Term taken = (variant & needs) != 0 ? Equal(x[2], exponent) : Bool(false);
    if (taken != Bool(false)) power = If(taken, value(), power);
  };
  const int roots = Current().real ? kSquares | kTakesRoots : kTakesRoots;
  shortcut(kSquares, 2, [&] { return x[0] * x[0]; });
  shortcut(roots, 0.5, [&] { return Math(Op::kSqrt, {x[0]}); });
  shortcut(roots, -0.5, [&] { return 1 / Math(Op::kSqrt, {x[0]}); });
  return power;
}

Term FloatFormula(Op op, int variant, const Terms& x) {
  const Term a = x[0];
  const Term b = x[1];
  const Term zero = 0.0;
  switch (op) {
    case Op::kReciprocal: return 1 / a;
    case Op::kRsqrt: return 1 / Math(Op::kSqrt, {a});
    case Op::kSigmoid: return Logistic(a);
    case Op::kSilu: return a * Logistic(a);
    case Op::kGelu: return a * GeluWeight(a, variant == kByTanh, false);
    case Op::kLeakyRelu: return If(Less(0, a), a, a * b);
    case Op::kDiv: return a / b;
    case Op::kPow: return FloatPower(variant, x);
    case Op::kAtan2:
    case Op::kFmod: return Math(op, {a, b});
    case Op::kThresholdBackward: return If(AtMost(b, x[2]), zero, a);
    case Op::kHardtanhBackward: return If(Or({AtMost(b, x[2]), AtMost(x[3], b)}), zero, a);
    case Op::kLeakyReluBackward: return If(Less(0, b), a, a * x[2]);
    case Op::kGeluBackward:
      return a * (GeluWeight(b, variant == kByTanh, false) +
                  b * GeluWeight(b, variant == kByTanh, true));
    case Op::kSiluBackward: return a * Logistic(b) * (1 + b * (1 - Logistic(b)));
    case Op::kSigmoidBackward: return a * (1 - b) * b;
    case Op::kTanhBackward: return a * (1 - b * b);
    default: return Math(op, {a});
  }
}

Term IntegerFormula(Op op, Term common, const Terms& x) {
  const Term a = x[0];
  if (op == Op::kAbs) return If(Less(a, 0), -a, a);
  if (op == Op::kFloor || op == Op::kCeil || op == Op::kRound || op == Op::kTrunc) return a;
  constexpr int kHighestPower = 16;
  if (op == Op::kPow && x[1]->is_constant() && x[1]->number >= 0 && x[1]->number <= kHighestPower) {
    Term power = Constant(false, 1);
    for (int i = 0; i < x[1]->number; ++i) power = power * a;
    return power;
  }
  const Term b = op == Op::kBitwiseNot
                     ? If(Is(common, DType::kBool), Constant(false, 1), Constant(false, -1))
                     : x[1];
  if (op == Op::kBitwiseNot) op = Op::kBitwiseXor;
  if (!Current().real &&
      (op == Op::kFmod || op == Op::kQuotient || (op >= Op::kBitwiseAnd && op <= Op::kShiftRight)))
    return Machine(op, {a, b});
  return OpaqueElement(Opaque::kIntegerOp, {TypeTerm(DType::kI64), static_cast<int>(op), a, b});
}

// Over the reals, what is left of a function after the identities that define it by others.
Term RealMath(Op op, const Terms& args) {
  const Term a = args[0];
  const Term b = args.back();
  const auto exp = [](Term x) { return Function(Op::kExp, {x}); };
  const auto log = [](Term x) { return Function(Op::kLog, {x}); };
  constexpr int kHighestPower = 8;
  switch (op) {
    case Op::kAbs: return If(Less(a, 0), -a, a);
    case Op::kMaximum: return If(Less(a, b), b, a);
    case Op::kMinimum: return If(Less(b, a), b, a);
    case Op::kExp2: return exp(a * std::numbers::ln2);
    case Op::kExpm1: return exp(a) - 1;
    case Op::kLog2: return log(a) / std::numbers::ln2;
    case Op::kLog10: return log(a) / std::numbers::ln10;
    case Op::kLog1p: return log(1 + a);
    case Op::kErfc: return 1 - Function(Op::kErf, {a});
    case Op::kPow:
      if (b->is_constant() && b->sort == Sort::kInt && std::fabs(b->number) <= kHighestPower)
        return Power(a, static_cast<int>(b->number));
      break;
    default: break;
  }
  return Function(op, args);
}

// Wrapping around commutes with sums and products, so only the last one counts.
Term Wrapped(Term dtype, Term value) {
  Term unwrapped = 0;
  for (const auto& [monomial, weight] : MonomialsOf(value)) {
    Term product = Number(weight);
    for (const auto& [atom, exponent] : FactorsOf(monomial)) {
      const bool wraps = atom->is(Kind::kOpaque) &&
                         atom->tag == static_cast<int>(Opaque::kWrapped) && atom->args[0] == dtype;
      product = product * Power(wraps ? atom->args[1] : atom, static_cast<int>(exponent));
    }
    unwrapped = unwrapped + product;
  }
  return OpaqueElement(Opaque::kWrapped, {dtype, unwrapped});
}

}  // namespace

Term Element(int place, Term dtype) {
  return Make({Kind::kVariable, SortOf(dtype), static_cast<int>(Role::kElement),
               Current().real ? Terms{} : Terms{dtype}, static_cast<long double>(place)});
}

Term Read(int place, Term dtype, const Terms& coordinates) {
  Terms args = coordinates;
  args.insert(args.begin(), dtype);
  return Make({Kind::kRead, SortOf(dtype), 0, std::move(args), static_cast<long double>(place)});
}

Term OpaqueElement(Opaque what, const Terms& args) {
  if (what == Opaque::kSize && args[1]->is_constant()) return ValueOfSize(args[1]);
  return Make({Kind::kOpaque, SortOf(args[0]), static_cast<int>(what), args});
}

Term ValueOfSize(Term size) {
  if (Current().real) return size;
  if (!size->is_constant()) return OpaqueElement(Opaque::kSize, {TypeTerm(DType::kF64), size});
  if (static_cast<double>(size->number) != size->number)
    throw OutOfReach{"it has an integer that no f64 holds"};
  return FloatConstant(static_cast<double>(size->number));
}

Term Cast(Term from, Term to, Term value) {
  if (from == to) return value;
  if (Current().real) {
    const bool keeps = Decide(Or({Ask(Trait::kIsReal, {to}), Ask(Trait::kHolds, {to, from})}));
    if (keeps) return value;
    if (Decide(Is(to, DType::kBool))) return Truth(Not(Equal(value, 0)));
    return Stored(to, Decide(Or({IsFloat(from), IsFloat(to)})), value);
  }
  // A constant of the graph is exact in f64, so its dtype then matters no more.
  if (const Term f64 = TypeTerm(DType::kF64);
      value->is(Kind::kVariable) && !from->is_constant() && to != f64 && IsFloat(to) == Bool(true))
    return Cast(f64, to, Cast(from, f64, value));
  if (!from->is_constant() || !to->is_constant() || value->sort != SortOf(from))
    return Make({Kind::kCast, SortOf(to), 0, {from, to, value}});
  const DType dtype = DTypeOf(to);
  if (value->sort == Sort::kFloat)
    return Conversion(IsFloat(dtype) ? Kind::kRound : Kind::kTruncate, dtype, value);
  if (!IsFloat(dtype)) return Conversion(Kind::kWrap, dtype, value);
  const bool is_unsigned = DTypeOf(from) == DType::kU64 && !Fits(value, DType::kU32);
  return Conversion(Kind::kRound, dtype,
                    Conversion(Kind::kToFloat, ComputeDType(dtype), value, is_unsigned));
}

Term Bitcast(Term from, Term to, Term value) {
  if (Decide(Equal(from, to))) return value;
  // A NaN's bits are not followed.
  if (Current().real || Decide(IsFloat(from))) throw OutOfReach{"it reads the bits of a float"};
  const DType dtype = Settled(to);
  const Term bits = Cast(TypeTerm(Settled(from)), TypeTerm(DType::kI64), Simplify(value));
  return Conversion(IsFloat(dtype) ? Kind::kDecode : Kind::kWrap, dtype, bits);
}

Term CastNumber(Term kind, Term value, Term to) {
  const Term f64 = TypeTerm(DType::kF64);
  const Term i64 = TypeTerm(DType::kI64);
  if (Current().real) {
    const bool small = value == 0 || value == 1;
    return small && Decide(Not(Is(to, DType::kE8M0))) ? value : Cast(f64, to, value);
  }
  return If(Or({IsFloat(to), IsFloat(kind)}), Cast(f64, to, value),
            Cast(i64, to, Cast(f64, i64, value)));
}

Term Stored(Term dtype, bool is_float, Term value) {
  if (!Current().real) return Cast(TypeTerm(is_float ? DType::kF64 : DType::kI64), dtype, value);
  if (Decide(Ask(Trait::kIsReal, {dtype}))) return value;
  if (Decide(Is(dtype, DType::kBool))) return Truth(Not(Equal(value, 0)));
  return is_float ? OpaqueElement(Opaque::kCast, {dtype, value}) : Wrapped(dtype, value);
}

Term Math(Op op, const Terms& args) {
  return Current().real ? RealMath(op, args) : Machine(op, args);
}

Term TanhGelu(Term x) { return x * GeluWeight(x, true, false); }

Term Apply(Op op, int variant, Term common, const Terms& operands) {
  const auto is_open = [](Term operand) { return operand->sort == Sort::kOpen; };
  if (!Current().real && (!common->is_constant() || std::ranges::any_of(operands, is_open))) {
    Terms args = operands;
    args.insert(args.begin(), common);
    return Make({Kind::kApply, GivesBool(op) ? Sort::kBits : SortOf(common), static_cast<int>(op),
                 std::move(args), static_cast<long double>(variant)});
  }
  Terms x = operands;
  x.resize(4, x.back());
  if (const Term condition = Condition(op, x[0], x[1])) return Truth(condition);
  const bool is_float = Current().real ? Decide(IsFloat(common)) : IsFloat(DTypeOf(common));
  Term value = Shared(op, variant, is_float, x);
  const bool selects = value && op != Op::kSign && op != Op::kNeg && op != Op::kSquare &&
                       (op < Op::kAdd || op > Op::kMul);
  if (!value) value = is_float ? FloatFormula(op, variant, x) : IntegerFormula(op, common, x);
  return selects && Current().real ? value : Stored(common, is_float, value);
}

}  // namespace graphopt::prove
