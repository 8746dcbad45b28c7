#include "runtime/src/prove/terms/machine.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"

namespace graphopt::prove {
namespace {

bool RoundsToItself(DType dtype, double value) {
  const double rounded = RoundToFloat(dtype, value);
  return std::isnan(value) || (rounded == value && std::signbit(rounded) == std::signbit(value));
}

// Rules lean on HoldsEveryValue(), so their proofs do not. This tries every value.
bool Holds(DType wide, DType narrow) {
  const DTypeInfo& from = Info(narrow);
  const DTypeInfo& to = Info(wide);
  if (wide == narrow) return true;
  // A u64 is its bits, which wrapping to 64 bits keeps.
  if (!IsFloat(narrow))
    return to.size_bytes == 8 || (to.digits >= from.digits && (to.is_signed || !from.is_signed));
  if (from.size_bytes > 2) return wide == DType::kF64;
  static const auto* const kTable = [] {
    auto* table = new std::set<std::pair<DType, DType>>;
    for (const DTypeInfo& a : AllDTypes()) {
      for (const DTypeInfo& b : AllDTypes()) {
        if (!IsFloat(a.dtype) || !IsFloat(b.dtype) || b.size_bytes > 2) continue;
        uint32_t bits = 0;
        const uint32_t end = 1U << 8 * b.size_bytes;
        while (bits < end && RoundsToItself(a.dtype, DecodeNarrowFloat(b.dtype, bits))) ++bits;
        if (bits == end) table->emplace(a.dtype, b.dtype);
      }
    }
    return table;
  }();
  return kTable->contains({wide, narrow});
}

Term Folded(Node node) {
  if (!std::ranges::all_of(node.args, [](Term arg) { return arg->is_constant(); }))
    return Make(std::move(node));
  const Cell a = CellOf(node.args[0]);
  const Cell b = CellOf(node.args.back());
  Cell result{};
  Evaluate(node, std::array{&a, &b}, &result, 1);
  return ConstantOf(node.sort, result);
}

// Gives the sort that they then share.
Sort Unify(Terms& operands) {
  const bool integers =
      std::ranges::any_of(operands, [](Term one) { return one->sort == Sort::kBits; });
  for (Term& operand : operands) {
    if (operand->sort != Sort::kInt) continue;
    operand = integers ? BitsConstant(static_cast<int64_t>(operand->number)) : ValueOfSize(operand);
  }
  return integers ? Sort::kBits : Sort::kFloat;
}

bool IsMachine(Term term, Op op) {
  return term->is(Kind::kMachine) && static_cast<Op>(term->tag) == op;
}

// Whether an f64 holds the integer. A variable is a constant of the graph, which the scope bounds.
bool IsExactInF64(Term integer) {
  if (integer->is(Kind::kIf))
    return IsExactInF64(integer->args[1]) && IsExactInF64(integer->args[2]);
  return integer->is(Kind::kTruncate) || integer->is(Kind::kVariable) ||
         Fits(integer, DType::kI32) || Fits(integer, DType::kU32);
}

// The integer of which a float is an exact copy, or a default term.
Term CopiedInteger(Term value) {
  const bool copies = value->is(Kind::kToFloat) && static_cast<DType>(value->tag) == DType::kF64 &&
                      value->number == 0;
  return copies && IsExactInF64(value->args[0]) ? value->args[0] : Term();
}

}  // namespace

Term FloatConstant(double value) { return Make({Kind::kConstant, Sort::kFloat, 0, {}, value}); }

Term BitsConstant(int64_t value) {
  return Make({Kind::kConstant, Sort::kBits, 0, {}, static_cast<long double>(value)});
}

Term Machine(Op op, Terms operands) {
  const Sort sort = Unify(operands);
  const auto is_one = [](Term term) { return term->is_constant() && term->number == 1; };
  const Term a = operands[0];
  const Term b = operands.back();
  if (op == Op::kMul && is_one(a)) return b;
  if ((op == Op::kMul || op == Op::kDiv) && is_one(b)) return a;
  // IEEE 754 gives these their sign apart from their magnitude, and rounding keeps the sign.
  if (sort == Sort::kFloat) {
    if (op == Op::kNeg && IsMachine(a, Op::kNeg)) return a->args[0];
    if (op == Op::kSub) return a + -b;
    if (op == Op::kMul || op == Op::kDiv) {
      if (IsMachine(a, Op::kNeg)) return -Machine(op, {a->args[0], b});
      if (IsMachine(b, Op::kNeg)) return -Machine(op, {a, b->args[0]});
    }
    const int parity = ParityOf(op);
    if (parity != 0 && (IsMachine(a, Op::kNeg) || (parity > 0 && IsMachine(a, Op::kAbs))))
      return parity > 0 ? Machine(op, {a->args[0]}) : -Machine(op, {a->args[0]});
  }
  for (const Op commutes : {Op::kAdd, Op::kMul, Op::kMaximum, Op::kMinimum, Op::kBitwiseAnd,
                            Op::kBitwiseOr, Op::kBitwiseXor}) {
    if (op == commutes) std::ranges::sort(operands);
  }
  return Folded({Kind::kMachine, sort, static_cast<int>(op), std::move(operands)});
}

Term Compare(Comparison comparison, Term a, Term b) {
  Terms operands = {a, b};
  if (Unify(operands) == Sort::kBits && comparison == Comparison::kIdentical)
    comparison = Comparison::kEqual;
  if (a == b && (comparison != Comparison::kEqual || a->sort == Sort::kBits))
    return Bool(comparison != Comparison::kLess);
  if (comparison != Comparison::kLess) std::ranges::sort(operands);
  // A bool is a choice between two constants.
  for (const int side : {0, 1}) {
    const Term choice = operands[side];
    if (!choice->is(Kind::kIf) || !choice->args[1]->is_constant() ||
        !choice->args[2]->is_constant() || !operands[1 - side]->is_constant())
      continue;
    const auto with = [&](Term value) {
      return side == 0 ? Compare(comparison, value, operands[1])
                       : Compare(comparison, operands[0], value);
    };
    return If(choice->args[0], with(choice->args[1]), with(choice->args[2]));
  }
  return Folded({Kind::kCompare, Sort::kBool, static_cast<int>(comparison), std::move(operands)});
}

Term Conversion(Kind kind, DType dtype, Term value, bool is_unsigned) {
  if ((kind == Kind::kRound || kind == Kind::kWrap) && Fits(value, dtype)) return value;
  if (kind == Kind::kRound && dtype != DType::kF32 && !Fits(value, DType::kF32))
    return Conversion(kind, dtype, Conversion(kind, DType::kF32, value));
  if (kind == Kind::kRound && IsMachine(value, Op::kNeg) && Info(dtype).has_negative_zero)
    return -Conversion(kind, dtype, value->args[0]);
  if (value->is(Kind::kIf) && value->args[1]->is_constant() && value->args[2]->is_constant()) {
    return If(value->args[0], Conversion(kind, dtype, value->args[1], is_unsigned),
              Conversion(kind, dtype, value->args[2], is_unsigned));
  }
  if (kind == Kind::kToFloat && dtype == DType::kF32 && !is_unsigned && IsExactInF64(value))
    return Conversion(Kind::kRound, dtype, Conversion(kind, DType::kF64, value));
  if (kind == Kind::kTruncate && (dtype == DType::kI64 || dtype == DType::kBool) &&
      CopiedInteger(value))
    return Conversion(Kind::kWrap, dtype, value->args[0]);
  if (dtype == DType::kBool) return If(Equal(value, 0), BitsConstant(0), BitsConstant(1));
  const Sort sort = kind == Kind::kTruncate || kind == Kind::kWrap ? Sort::kBits : Sort::kFloat;
  return Folded({kind, sort, static_cast<int>(dtype), {value}, is_unsigned ? 1.0L : 0.0L});
}

bool Fits(Term value, DType dtype) {
  if (SizeBytes(dtype) == 8) return true;
  const auto all_fit = [&](int first, int end) {
    return std::all_of(value->args.begin() + first, value->args.begin() + end,
                       [&](Term arg) { return Fits(arg, dtype); });
  };
  const auto op = static_cast<Op>(value->tag);
  switch (value->kind) {
    case Kind::kConstant:
      return value->sort == Sort::kFloat
                 ? RoundsToItself(dtype, CellOf(value).real)
                 : WrapToInteger(dtype, CellOf(value).integer) == CellOf(value).integer;
    case Kind::kVariable:
    case Kind::kRead:
    case Kind::kOpaque:
      return value->args[0]->is_constant() && Holds(dtype, DTypeOf(value->args[0]));
    case Kind::kRound:
    case Kind::kToFloat:
    case Kind::kTruncate:
    case Kind::kWrap:
    case Kind::kDecode: return Holds(dtype, static_cast<DType>(value->tag));
    case Kind::kIf: return all_fit(1, 3);
    case Kind::kReduce: return op != Op::kAdd && all_fit(0, 1);
    case Kind::kMachine:
      if (op == Op::kMaximum || op == Op::kMinimum) return all_fit(0, 2);
      return value->sort == Sort::kFloat &&
             (op == Op::kAbs || (op == Op::kNeg && Info(dtype).has_negative_zero)) && all_fit(0, 1);
    default: return false;
  }
}

}  // namespace graphopt::prove
