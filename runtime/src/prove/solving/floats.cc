#include "runtime/src/prove/solving/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

std::string_view Format(bool single) { return single ? "8 24" : "11 53"; }
std::string BitsText(uint64_t bits, int width = 64) { return Cat("(_ bv", bits, " ", width, ")"); }

std::string FloatText(double value, bool single = true) {
  return Cat("((_ to_fp ", Format(single), ") ",
             single ? BitsText(std::bit_cast<uint32_t>(static_cast<float>(value)), 32)
                    : BitsText(std::bit_cast<uint64_t>(value)),
             ")");
}

std::string PlaceText(double value) {
  const auto magnitude = std::bit_cast<int64_t>(std::fabs(value));
  if (std::isnan(value)) return Cat(std::bit_cast<int64_t>(HUGE_VAL) + 1);
  return std::signbit(value) ? Cat("(- ", magnitude + 1, ")") : Cat(magnitude);
}

std::string Rounded(std::string_view format, const std::string& x) {
  return Cat("((_ to_fp ", format, ") RNE ", x, ")");
}

// From Float32 to Float32.
std::string Narrowed(DType dtype, const std::string& x) {
  const DTypeInfo& info = Info(dtype);
  const auto through = [&](int exponent_bits, const std::string& value) {
    return Rounded(Format(true), Rounded(Cat(exponent_bits, " ", info.digits), value));
  };
  if (info.has_infinity) return through(8 * info.size_bytes - info.digits, x);
  const std::string nan = FloatText(NAN);
  const std::string magnitude = Cat("(fp.abs ", x, ")");
  if (dtype == DType::kE8M0) {
    return Cat("(ite (not (fp.lt ", magnitude, " ", FloatText(0x1.8p127), ")) ", nan,
               " (ite (fp.leq ", magnitude, " ", FloatText(0x1p-127), ") ", FloatText(0x1p-127),
               " ((_ to_fp 8 24) (bvand #x7f800000 (bvadd #x00400000 (fp.to_ieee_bv ", magnitude,
               "))))))");
  }
  // Adding this number rounds to a multiple of the least subnormal.
  const std::string magic = FloatText(std::ldexp(1.0, 25 - info.bias - info.digits));
  const std::string most = FloatText(info.max_finite);
  return Cat("(let ((r (ite (fp.lt ", magnitude, " ", FloatText(std::ldexp(1.0, 1 - info.bias)),
             ") (fp.sub RNE (fp.add RNE ", magnitude, " ", magic, ") ", magic, ") ",
             through(8, magnitude), "))) (let ((s (ite (fp.gt r ", most, ") ",
             info.has_negative_zero ? most : nan, " r))) (ite (and (fp.isNegative ", x, ")",
             info.has_negative_zero ? "" : " (not (fp.isZero s))", ") (fp.neg s) s)))");
}

std::string WrappedText(DType dtype, const std::string& x) {
  const int bits = dtype == DType::kBool ? 1 : 8 * SizeBytes(dtype);
  return Cat("((_ ", Info(dtype).is_signed ? "sign" : "zero", "_extend ", 64 - bits,
             ") ((_ extract ", bits - 1, " 0) ", x, "))");
}

std::string TruncatedText(DType dtype, const std::string& x, bool single) {
  const int bits = Info(dtype).is_signed && dtype != DType::kI64 ? 31 : 63;
  const std::string limit = FloatText(std::ldexp(1.0, bits), single);
  const std::string as_signed =
      Cat("(ite (fp.lt (fp.abs ", x, ") ", limit, ") ((_ fp.to_sbv 64) RTZ ", x, ") ",
          BitsText(-(uint64_t{1} << bits)), ")");
  if (dtype != DType::kU64) return WrappedText(dtype, as_signed);
  return Cat("(ite (and (fp.geq ", x, " ", limit, ") (fp.lt ", x, " ", FloatText(0x1p64, single),
             ")) ((_ fp.to_ubv 64) RTZ ", x, ") ", as_signed, ")");
}

// Null unless IEEE 754 rounds it correctly.
const char* RoundedOperation(Term term) {
  if (!term->is(Kind::kMachine)) return nullptr;
  switch (static_cast<Op>(term->tag)) {
    case Op::kAdd: return "fp.add RNE";
    case Op::kMul: return "fp.mul RNE";
    case Op::kDiv: return "fp.div RNE";
    case Op::kSqrt: return "fp.sqrt RNE";
    case Op::kFloor: return "fp.roundToIntegral RTN";
    case Op::kCeil: return "fp.roundToIntegral RTP";
    case Op::kRound: return "fp.roundToIntegral RNE";
    case Op::kTrunc: return "fp.roundToIntegral RTZ";
    default: return nullptr;
  }
}

}  // namespace

std::string MachineText::InFormat(Term value, bool single) const {
  return IsSingle(value) == single ? name(value) : Rounded(Format(single), name(value));
}

std::string MachineText::Operation(std::string_view operation, Term term, bool single) const {
  std::string text = Cat("(", operation);
  for (const Term arg : term->args) Append(text, " ", InFormat(arg, single));
  return text + ")";
}

std::optional<std::string> MachineText::FloatOp(Term term) const {
  const auto op = static_cast<Op>(term->tag);
  const bool single = IsSingle(term);
  if (op == Op::kNeg || op == Op::kAbs)
    return Operation(op == Op::kNeg ? "fp.neg" : "fp.abs", term, single);
  if (op == Op::kMaximum || op == Op::kMinimum) {
    const std::string a = InFormat(term->args[0], single);
    const std::string b = InFormat(term->args[1], single);
    return Cat("(ite (fp.isNaN ", a, ") ", a, " (ite (fp.isNaN ", b, ") ", b, " (ite (ite (fp.eq ",
               a, " ", b, ") (fp.isNegative ", a, ") (fp.lt ", a, " ", b, ")) ",
               op == Op::kMaximum ? b : a, " ", op == Op::kMaximum ? a : b, ")))");
  }
  if (const char* operation = RoundedOperation(term); operation != nullptr)
    return Operation(operation, term, false);
  return std::nullopt;
}

std::optional<std::string> MachineText::IntegerOp(Term term) const {
  const auto op = static_cast<Op>(term->tag);
  if (!arithmetic && (op == Op::kMul || op == Op::kFmod || op == Op::kQuotient))
    return std::nullopt;
  const std::string a = name(term->args[0]);
  const std::string b = name(term->args.back());
  const auto both = [&](std::string_view function) {
    return Cat("(", function, " ", a, " ", b, ")");
  };
  switch (op) {
    case Op::kNeg: return Cat("(bvneg ", a, ")");
    case Op::kAdd: return both("bvadd");
    case Op::kSub: return both("bvsub");
    case Op::kMul: return both("bvmul");
    case Op::kMaximum: return Cat("(ite ", both("bvslt"), " ", b, " ", a, ")");
    case Op::kMinimum: return Cat("(ite ", both("bvslt"), " ", a, " ", b, ")");
    case Op::kFmod:
    case Op::kQuotient:
      return Cat("(ite (= ", b, " ", BitsText(0), ") ", BitsText(0), " ",
                 both(op == Op::kFmod ? "bvsrem" : "bvsdiv"), ")");
    case Op::kBitwiseAnd: return both("bvand");
    case Op::kBitwiseOr: return both("bvor");
    case Op::kBitwiseXor: return both("bvxor");
    case Op::kShiftLeft: return both("bvshl");
    default: return both("bvashr");
  }
}

std::optional<std::string> MachineText::Converted(Term term) const {
  const auto dtype = static_cast<DType>(term->tag);
  const Term value = term->args[0];
  if (term->is(Kind::kToFloat))
    return Cat("((_ to_fp", term->number != 0 ? "_unsigned " : " ", Format(dtype == DType::kF32),
               ") RNE ", name(value), ")");
  if (term->is(Kind::kTruncate)) return TruncatedText(dtype, name(value), IsSingle(value));
  if (term->is(Kind::kDecode)) {
    if (!Info(dtype).has_infinity) return std::nullopt;
    const int bits = 8 * SizeBytes(dtype);
    return Rounded(Format(dtype != DType::kF64),
                   Cat("((_ to_fp ", bits - Info(dtype).digits, " ", Info(dtype).digits,
                       ") ((_ extract ", bits - 1, " 0) ", name(value), "))"));
  }
  if (dtype != DType::kF32) return Narrowed(dtype, name(value));
  // With more than twice the digits, rounding through f64 changes nothing (Figueroa, 1995).
  if (const char* operation = RoundedOperation(value);
      operation != nullptr && IsSingle(value->args[0]) && IsSingle(value->args.back()))
    return Operation(operation, value, true);
  return Rounded(Format(true), name(value));
}

std::string MachineText::Compared(Term term) const {
  const auto comparison = static_cast<Comparison>(term->tag);
  const Term a = term->args[0];
  const Term b = term->args[1];
  if (comparison == Comparison::kIdentical ||
      (a->sort == Sort::kBits && comparison == Comparison::kEqual))
    return Identical(a, b);
  if (a->sort == Sort::kFloat)
    return Operation(comparison == Comparison::kLess ? "fp.lt" : "fp.eq", term,
                     IsSingle(a) && IsSingle(b));
  const std::string left = name(a);
  return Cat("(bvslt ", left, " ", name(b), ")");
}

bool MachineText::IsSingle(Term value) const { return arithmetic && Fits(value, DType::kF32); }

DType NarrowestType(Term value) {
  DType best = value->sort == Sort::kFloat ? DType::kF64 : DType::kI64;
  for (const DTypeInfo& info : AllDTypes()) {
    const bool is_narrower =
        info.size_bytes < SizeBytes(best) ||
        (info.size_bytes == SizeBytes(best) && info.digits < Info(best).digits);
    if (IsFloat(info.dtype) == IsFloat(best) && is_narrower && Fits(value, info.dtype))
      best = info.dtype;
  }
  return best;
}

std::optional<std::string> MachineText::OfPlaces(Term term) const {
  if (term->is_constant()) return PlaceText(CellOf(term).real);
  const auto op = static_cast<Op>(term->tag);
  const bool is_extreme = op == Op::kMaximum || op == Op::kMinimum;
  if (!term->is(Kind::kCompare) &&
      !(term->is(Kind::kMachine) && (is_extreme || op == Op::kNeg || op == Op::kAbs)))
    return std::nullopt;
  const std::string a = name(term->args[0]);
  const std::string b = name(term->args.back());
  const std::string nan = PlaceText(NAN);
  const std::string has_nan = Cat("(or (= ", a, " ", nan, ") (= ", b, " ", nan, "))");
  if (term->is(Kind::kCompare)) {
    const std::string zeros = Cat("(and (<= (- 1) ", a, " 0) (<= (- 1) ", b, " 0))");
    switch (static_cast<Comparison>(term->tag)) {
      case Comparison::kEqual:
        return Cat("(and (not ", has_nan, ") (or (= ", a, " ", b, ") ", zeros, "))");
      case Comparison::kLess:
        return Cat("(and (not ", has_nan, ") (< ", a, " ", b, ") (not ", zeros, "))");
      case Comparison::kIdentical: return Identical(term->args[0], term->args[1]);
    }
  }
  const std::string other = is_extreme ? b : Cat("(- (- 1) ", a, ")");
  return Cat("(ite ", has_nan, " ", nan, " ",
             op == Op::kNeg ? other
                            : Cat("(ite (", op == Op::kMinimum ? "< " : "> ", a, " ", other, ") ",
                                  a, " ", other, ")"),
             ")");
}

std::optional<std::string> MachineText::Definition(Term term) const {
  const Sort sort = term->is(Kind::kCompare) ? term->args[0]->sort : term->sort;
  if (!arithmetic && sort == Sort::kFloat && !term->is(Kind::kIf)) return OfPlaces(term);
  switch (term->kind) {
    case Kind::kConstant:
      return term->sort == Sort::kFloat ? FloatText(CellOf(term).real, IsSingle(term))
                                        : BitsText(CellOf(term).integer);
    case Kind::kIf: {
      std::string text = Cat("(ite ", name(term->args[0]));
      for (const Term branch : {term->args[1], term->args[2]})
        Append(text, " ",
               term->sort == Sort::kFloat ? InFormat(branch, IsSingle(term)) : name(branch));
      return text + ")";
    }
    case Kind::kCompare: return Compared(term);
    case Kind::kMachine: return term->sort == Sort::kFloat ? FloatOp(term) : IntegerOp(term);
    case Kind::kWrap: return WrappedText(static_cast<DType>(term->tag), name(term->args[0]));
    case Kind::kRound:
    case Kind::kToFloat:
    case Kind::kTruncate:
    case Kind::kDecode: return arithmetic ? Converted(term) : std::nullopt;
    default: return std::nullopt;
  }
}

std::string MachineText::Declaration(Term term, const std::string& own_name) const {
  const DType dtype = NarrowestType(term);
  if (term->sort == Sort::kBits)
    return Cat("(declare-const ", own_name, " (_ BitVec 64))\n(assert (= ", own_name, " ",
               WrappedText(dtype, own_name), "))\n");
  const bool is_exponential = term->is(Kind::kMachine) && (static_cast<Op>(term->tag) == Op::kExp ||
                                                           static_cast<Op>(term->tag) == Op::kExp2);
  if (!arithmetic) {
    return Cat("(declare-const ", own_name,
               " Int)\n(assert (<= ", PlaceText(is_exponential ? 0 : -HUGE_VAL), " ", own_name, " ",
               PlaceText(NAN), "))\n");
  }
  const bool single = IsSingle(term);
  std::string text = Cat("(declare-const ", own_name, "b (_ BitVec ", single ? 32 : 64,
                         "))\n(define-fun ", own_name, " () ", single ? "Float32" : "Float64",
                         " ((_ to_fp ", Format(single), ") ", own_name, "b))\n");
  const bool is_input =
      term->is(Kind::kVariable) || term->is(Kind::kRead) || term->is(Kind::kReduce);
  if (is_input && SizeBytes(dtype) < 4)
    Append(text, "(assert (= ", own_name, " ", Narrowed(dtype, own_name), "))\n");
  if (is_exponential) Append(text, "(assert (not (fp.isNegative ", own_name, ")))\n");
  return text;
}

std::string MachineText::Identical(Term a, Term b) const {
  const bool single = a->sort == Sort::kFloat && IsSingle(a) && IsSingle(b);
  const auto text = [&](Term one) {
    return one->sort == Sort::kFloat ? InFormat(one, single) : name(one);
  };
  const std::string left = text(a);
  return Cat("(= ", left, " ", text(b), ")");
}

}  // namespace graphopt::prove
