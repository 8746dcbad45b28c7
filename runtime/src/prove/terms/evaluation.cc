// Computes the terms of machine.h, many values at a time.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <type_traits>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/support/status.h"
#include "runtime/src/prove/terms/machine.h"

namespace graphopt::prove {
namespace {

using Operands = std::span<const Cell* const>;

template <typename T>
T Read(Cell cell) {
  return std::bit_cast<T>(cell);
}

// `f` takes two operands of type T, and gives a float, an integer or a bool.
template <typename T, typename F>
void Map(Operands operands, Cell* results, size_t count, const F& f) {
  const Cell* a = operands[0];
  const Cell* b = operands[operands.size() > 1 ? 1 : 0];
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    const auto result = f(Read<T>(a[i]), Read<T>(b[i]));
    if constexpr (std::is_floating_point_v<decltype(result)>) {
      results[i].real = result;
    } else {
      results[i].integer = static_cast<int64_t>(result);
    }
  }
}

double Extreme(bool largest, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return (a == b ? std::signbit(a) : a < b) == largest ? b : a;
}

uint64_t EvaluateIntegerOp(Op op, uint64_t a, uint64_t b) {
  const auto x = static_cast<int64_t>(a);
  const auto y = static_cast<int64_t>(b);
  switch (op) {
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kNeg: return -a;
    case Op::kMaximum: return std::max(x, y);
    case Op::kMinimum: return std::min(x, y);
    case Op::kFmod: return y == 0 || y == -1 ? 0 : x % y;
    case Op::kQuotient: return y == 0 ? 0 : y == -1 ? -a : x / y;
    case Op::kBitwiseAnd: return a & b;
    case Op::kBitwiseOr: return a | b;
    case Op::kBitwiseXor: return a ^ b;
    case Op::kShiftLeft: return b < 64 ? a << b : 0;
    case Op::kShiftRight: return x >> std::min<uint64_t>(b, 63);
    default: CheckFailed(__FILE__, __LINE__, "the op takes integers");
  }
}

void EvaluateRound(DType dtype, Operands operands, Cell* results, size_t count) {
  if (dtype == DType::kF32) {
    return Map<double>(operands, results, count,
                       [](double x, double) -> double { return static_cast<float>(x); });
  }
  const DTypeInfo& info = Info(dtype);
  const double least_normal = std::ldexp(1.0, 1 - info.bias);
  const uint64_t unit = uint64_t{1} << (53 - info.digits);
  Map<double>(operands, results, count, [&](double x, double) {
    if (!(std::fabs(x) >= least_normal && std::fabs(x) <= info.max_finite) || !info.is_signed)
      return RoundToFloat(dtype, x);
    const auto bits = std::bit_cast<uint64_t>(x);
    return std::bit_cast<double>((bits + unit / 2 - ((bits & unit) == 0 ? 1 : 0)) & -unit);
  });
}

void EvaluateMachine(const Node& node, Operands operands, Cell* results, size_t count) {
  const auto op = static_cast<Op>(node.tag);
  if (node.sort == Sort::kBits) {
    return Map<uint64_t>(operands, results, count,
                         [&](uint64_t a, uint64_t b) { return EvaluateIntegerOp(op, a, b); });
  }
  const auto map = [&](const auto& f) { Map<double>(operands, results, count, f); };
  switch (op) {
    case Op::kAdd: return map([](double a, double b) { return a + b; });
    case Op::kMul: return map([](double a, double b) { return a * b; });
    case Op::kDiv: return map([](double a, double b) { return a / b; });
    case Op::kNeg: return map([](double a, double) { return -a; });
    case Op::kAbs: return map([](double a, double) { return std::fabs(a); });
    default: return map([&](double a, double b) { return EvaluateFloatOp(op, a, b); });
  }
}

void EvaluateComparison(const Node& node, Operands operands, Cell* results, size_t count) {
  const auto comparison = static_cast<Comparison>(node.tag);
  const auto compare = [&]<typename T>(T /*sample*/) {
    if (comparison == Comparison::kLess)
      return Map<T>(operands, results, count, [](T a, T b) { return a < b; });
    Map<T>(operands, results, count, [](T a, T b) { return a == b; });
  };
  if (comparison != Comparison::kIdentical)
    return node.args[0]->sort == Sort::kFloat ? compare(0.0) : compare(int64_t{0});
  Map<double>(operands, results, count, [](double a, double b) {
    return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b) ||
           (std::isnan(a) && std::isnan(b));
  });
}

double Decoded(DType dtype, uint64_t bits) {
  if (dtype == DType::kF64) return std::bit_cast<double>(bits);
  if (dtype == DType::kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == DType::kBF16) return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
  return DecodeNarrowFloat(dtype, bits % (1U << 8 * SizeBytes(dtype)));
}

}  // namespace

int ParityOf(Op op) {
  for (const Op odd : {Op::kSin, Op::kTan, Op::kAsin, Op::kAtan, Op::kSinh, Op::kTanh, Op::kAsinh,
                       Op::kAtanh, Op::kErf, Op::kRound, Op::kTrunc}) {
    if (op == odd) return -1;
  }
  return op == Op::kCos || op == Op::kCosh || op == Op::kAbs ? 1 : 0;
}

double EvaluateFloatOp(Op op, double a, double b) {
  int sign = 0;
  switch (op) {
    case Op::kMaximum: return Extreme(true, a, b);
    case Op::kMinimum: return Extreme(false, a, b);
    case Op::kFloor: return std::floor(a);
    case Op::kCeil: return std::ceil(a);
    case Op::kRound: return std::nearbyint(a);
    case Op::kTrunc: return std::trunc(a);
    case Op::kSqrt: return std::sqrt(a);
    case Op::kExp: return std::exp(a);
    case Op::kExp2: return std::exp2(a);
    case Op::kExpm1: return std::expm1(a);
    case Op::kLog: return std::log(a);
    case Op::kLog2: return std::log2(a);
    case Op::kLog10: return std::log10(a);
    case Op::kLog1p: return std::log1p(a);
    case Op::kSin: return std::sin(a);
    case Op::kCos: return std::cos(a);
    case Op::kTan: return std::tan(a);
    case Op::kAsin: return std::asin(a);
    case Op::kAcos: return std::acos(a);
    case Op::kAtan: return std::atan(a);
    case Op::kSinh: return std::sinh(a);
    case Op::kCosh: return std::cosh(a);
    case Op::kTanh: return std::tanh(a);
    case Op::kAsinh: return std::asinh(a);
    case Op::kAcosh: return std::acosh(a);
    case Op::kAtanh: return std::atanh(a);
    case Op::kErf: return std::erf(a);
    case Op::kErfc: return std::erfc(a);
    case Op::kLgamma: return lgamma_r(a, &sign);
    case Op::kAtan2: return std::atan2(a, b);
    case Op::kFmod: return std::fmod(a, b);
    case Op::kPow: return std::pow(a, b);
    default: CheckFailed(__FILE__, __LINE__, "the op is a function of floats");
  }
}

Cell CellOf(Term constant) {
  return constant->sort == Sort::kFloat ? Cell{.real = static_cast<double>(constant->number)}
                                        : Cell{.integer = static_cast<int64_t>(constant->number)};
}

Term ConstantOf(Sort sort, Cell cell) {
  if (sort == Sort::kFloat) return FloatConstant(Read<double>(cell));
  return sort == Sort::kBool ? Bool(Read<int64_t>(cell) != 0) : BitsConstant(Read<int64_t>(cell));
}

void Evaluate(const Node& node, Operands operands, Cell* results, size_t count) {
  const auto dtype = static_cast<DType>(node.tag);
  const auto of_integer = [&](const auto& f) {
    Map<int64_t>(operands, results, count, [&](int64_t a, int64_t) { return f(a); });
  };
  switch (node.kind) {
    case Kind::kNot: return of_integer([](int64_t a) { return a ^ 1; });
    case Kind::kAnd:
      std::copy_n(operands[0], count, results);
      for (const Cell* operand : operands.subspan(1)) {
        Map<int64_t>(std::array<const Cell*, 2>{results, operand}, results, count,
                     [](int64_t a, int64_t b) { return a & b; });
      }
      return;
    case Kind::kIf:
      for (size_t i = 0; i < count; ++i)
        results[i] = operands[2 - Read<int64_t>(operands[0][i])][i];
      return;
    case Kind::kRound: return EvaluateRound(dtype, operands, results, count);
    case Kind::kToFloat:
      return of_integer([&](int64_t a) -> double {
        const auto converted = [&](auto x) -> double {
          return dtype == DType::kF64 ? static_cast<double>(x) : static_cast<float>(x);
        };
        return node.number != 0 ? converted(static_cast<uint64_t>(a)) : converted(a);
      });
    case Kind::kTruncate:
      return Map<double>(operands, results, count,
                         [&](double a, double) { return TruncateToInteger(dtype, a); });
    case Kind::kWrap: return of_integer([&](int64_t a) { return WrapToInteger(dtype, a); });
    case Kind::kDecode: return of_integer([&](int64_t a) { return Decoded(dtype, a); });
    case Kind::kMachine: return EvaluateMachine(node, operands, results, count);
    case Kind::kCompare: return EvaluateComparison(node, operands, results, count);
    default: CheckFailed(__FILE__, __LINE__, "the term can be evaluated");
  }
}

}  // namespace graphopt::prove
