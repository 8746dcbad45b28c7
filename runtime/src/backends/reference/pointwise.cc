// Ops that work element by element, quantize and dequantize among them.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/views.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/backends/reference/threefry.h"

namespace graphopt::reference {
namespace {

// An argument cast to a dtype and broadcast to a shape.
class Operand {
 public:
  Operand() = default;
  Operand(const Frame& frame, int index, DType dtype, const Ints& shape) {
    const Arg& arg = frame.call[index];
    if (arg.is_value()) {
      tensor_ = Cast(frame.tensor(index), dtype);
    } else if (arg.is_number()) {
      tensor_ = Tensor({dtype, {}});
      Fill(arg, tensor_);
    }
    if (tensor_) view_ = StridedView::Broadcast(tensor_.shape(), shape);
  }

  explicit operator bool() const { return static_cast<bool>(tensor_); }
  // An absent operand reads as 0.
  double Float(int64_t index) const {
    return tensor_ ? tensor_.GetFloat(view_.SourceIndex(index)) : 0;
  }
  int64_t Int(int64_t index) const {
    return tensor_ ? tensor_.GetInt(view_.SourceIndex(index)) : 0;
  }

 private:
  Tensor tensor_;
  StridedView view_;
};

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

// gelu(x) is x times this probability. Gives it and its derivative.
std::array<double, 2> GeluWeight(double x, const Arg& approximate) {
  const double root = std::sqrt(2 / std::numbers::pi);
  if (approximate.text() == "none")
    return {(1 + std::erf(x / std::numbers::sqrt2)) / 2, root / 2 * std::exp(-x * x / 2)};
  constexpr double kCubic = 0.044715;
  const double t = std::tanh(root * (x + kCubic * x * x * x));
  return {(1 + t) / 2, (1 - t * t) / 2 * root * (1 + 3 * kCubic * x * x)};
}

template <typename T>
T Clamp(T x, T low, T high, bool has_low, bool has_high) {
  if (has_low && (x < low || std::isnan(low))) x = low;
  return has_high && (x > high || std::isnan(high)) ? high : x;
}

// The ops that are spelled alike for floats and integers. Sets `known` if `op` is one.
template <typename T>
T Shared(const Frame& frame, T a, T b, T c, bool& known) {
  known = true;
  switch (frame.op) {
    case Op::kEq: return a == b;
    case Op::kNe: return a != b;
    case Op::kLt: return a < b;
    case Op::kLe: return a <= b;
    case Op::kGt: return a > b;
    case Op::kGe: return a >= b;
    case Op::kIsNan: return std::isnan(a);
    case Op::kIsInf: return std::isinf(a);
    case Op::kIsFinite: return std::isfinite(a);
    case Op::kLogicalNot: return a == 0;
    case Op::kLogicalAnd: return a != 0 && b != 0;
    case Op::kLogicalOr: return a != 0 || b != 0;
    case Op::kSign: return (a > 0) - (a < 0);
    case Op::kRelu: return a < 0 ? 0 : a;
    case Op::kClamp:
    case Op::kHardtanh: return Clamp(a, b, c, !frame.call[1].is_none(), !frame.call[2].is_none());
    case Op::kClampMin: return Clamp(a, b, b, true, false);
    case Op::kClampMax: return Clamp(a, b, b, false, true);
    case Op::kWhere: return a != 0 ? b : c;
    case Op::kMaskedFill: return b != 0 ? c : a;
    default: known = false; return 0;
  }
}

// A number that PyTorch takes in the type that it computes in.
double WideNumber(const Frame& frame, int index) {
  return RoundToFloat(ComputeDType(frame.results[0].dtype()), frame.call[index].number());
}

double FloatOp(const Frame& frame, double a, double b, double c) {
  switch (frame.op) {
    case Op::kAbs: return std::fabs(a);
    case Op::kNeg: return -a;
    case Op::kFloor: return std::floor(a);
    case Op::kCeil: return std::ceil(a);
    case Op::kRound: return std::nearbyint(a);
    case Op::kTrunc: return std::trunc(a);
    case Op::kSquare: return a * a;
    case Op::kReciprocal: return 1 / a;
    case Op::kSqrt: return std::sqrt(a);
    case Op::kRsqrt: return 1 / std::sqrt(a);
    case Op::kExp: return std::exp(a);
    case Op::kExp2: return std::exp2(a);
    case Op::kExpm1: return std::expm1(a);
    case Op::kLog: return std::log(a);
    case Op::kLog2: return std::log2(a);
    case Op::kLog1p: return std::log1p(a);
    case Op::kSin: return std::sin(a);
    case Op::kCos: return std::cos(a);
    case Op::kTanh: return std::tanh(a);
    case Op::kErf: return std::erf(a);
    case Op::kErfc: return std::erfc(a);
    case Op::kTan: return std::tan(a);
    case Op::kAsin: return std::asin(a);
    case Op::kAcos: return std::acos(a);
    case Op::kAtan: return std::atan(a);
    case Op::kSinh: return std::sinh(a);
    case Op::kCosh: return std::cosh(a);
    case Op::kAsinh: return std::asinh(a);
    case Op::kAcosh: return std::acosh(a);
    case Op::kAtanh: return std::atanh(a);
    case Op::kLog10: return std::log10(a);
    case Op::kLgamma: {
      int sign = 0;
      return lgamma_r(a, &sign);
    }
    case Op::kAtan2: return std::atan2(a, b);
    case Op::kFmod: return std::fmod(a, b);
    case Op::kSigmoid: return Logistic(a);
    case Op::kSilu: return a * Logistic(a);
    case Op::kGelu: return a * GeluWeight(a, frame.call[1])[0];
    case Op::kLeakyRelu: return a > 0 ? a : a * WideNumber(frame, 1);
    case Op::kAdd: return a + c * b;
    case Op::kSub: return a - c * b;
    case Op::kRsub: return b - c * a;
    case Op::kMul: return a * b;
    case Op::kDiv: return a / b;
    case Op::kPow:
      // PyTorch has shortcuts for these constant exponents, which show in the last bit, and at -0
      // and -inf.
      if (frame.call[1].is_number() && frame.call[1].number() == 2) return a * a;
      if (!frame.call[0].is_value() || frame.call[1].is_value() ||
          std::fabs(frame.call[1].number()) != 0.5)
        return std::pow(a, b);
      return b > 0 ? std::sqrt(a) : 1 / std::sqrt(a);
    case Op::kMaximum: return Extreme(true, a, b);
    case Op::kMinimum: return Extreme(false, a, b);
    case Op::kThresholdBackward: return b <= c ? 0 : a;
    case Op::kHardtanhBackward:
      return b <= WideNumber(frame, 2) || b >= WideNumber(frame, 3) ? 0 : a;
    case Op::kLeakyReluBackward: return b > 0 ? a : a * WideNumber(frame, 2);
    case Op::kGeluBackward: {
      const auto [weight, slope] = GeluWeight(b, frame.call[2]);
      return a * (weight + b * slope);
    }
    case Op::kSiluBackward: return a * Logistic(b) * (1 + b * (1 - Logistic(b)));
    case Op::kSigmoidBackward: return a * (1 - b) * b;
    case Op::kTanhBackward: return a * (1 - b * b);
    default: CheckFailed(__FILE__, __LINE__, "the op takes floats");
  }
}

uint64_t IntegerPower(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1;
  for (int bit = 63; bit >= 0; --bit) power *= power * ((exponent >> bit & 1) != 0 ? base : 1);
  return power;
}

// In unsigned arithmetic, which wraps around.
uint64_t IntegerOp(const Frame& frame, uint64_t a, uint64_t b, uint64_t c) {
  const auto signed_a = static_cast<int64_t>(a);
  const auto signed_b = static_cast<int64_t>(b);
  switch (frame.op) {
    case Op::kAbs: return signed_a < 0 ? -a : a;
    case Op::kNeg: return -a;
    case Op::kFloor:
    case Op::kCeil:
    case Op::kRound:
    case Op::kTrunc: return a;
    case Op::kSquare: return a * a;
    case Op::kAdd: return a + c * b;
    case Op::kSub: return a - c * b;
    case Op::kRsub: return b - c * a;
    case Op::kMul: return a * b;
    case Op::kFmod: return b == 0 || signed_b == -1 ? 0 : signed_a % signed_b;
    case Op::kQuotient: return b == 0 ? 0 : signed_b == -1 ? -a : signed_a / signed_b;
    case Op::kRandomBits: return Threefry(a, b);
    case Op::kPow: return IntegerPower(signed_a, signed_b);
    case Op::kMaximum: return std::max(signed_a, signed_b);
    case Op::kMinimum: return std::min(signed_a, signed_b);
    case Op::kBitwiseNot: return frame.results[0].dtype() == DType::kBool ? a ^ 1 : ~a;
    case Op::kBitwiseAnd: return a & b;
    case Op::kBitwiseOr: return a | b;
    case Op::kBitwiseXor: return a ^ b;
    case Op::kShiftLeft: return b < 64 ? a << b : 0;
    case Op::kShiftRight: return signed_a >> std::min<uint64_t>(b, 63);
    default: CheckFailed(__FILE__, __LINE__, "the op takes integers");
  }
}

}  // namespace

void EvaluatePointwise(const Frame& frame) {
  Tensor& result = frame.results[0];
  if (frame.op == Op::kCast || frame.op == Op::kBitcast) {
    result = frame.op == Op::kCast ? Cast(frame.tensor(0), result.dtype())
                                   : frame.tensor(0).As(result.type());
    return;
  }
  const DType common = CommonDType(frame.op, frame.call);
  std::array<Operand, 3> operands;
  for (int i = 0; i < std::min<int>(frame.call.size(), operands.size()); ++i) {
    const bool mask = (frame.op == Op::kWhere && i == 0) || (frame.op == Op::kMaskedFill && i == 1);
    const bool wide = SkipsCommonDType(frame.op, frame.call, i);
    operands[i] = Operand(frame, i,
                          mask   ? DType::kBool
                          : wide ? ComputeDType(common)
                                 : common,
                          result.shape());
  }
  const auto& [a, b, c] = operands;
  bool known = false;
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    if (IsFloat(common)) {
      const std::array x = {a.Float(i), b.Float(i), c.Float(i)};
      const double value = Shared(frame, x[0], x[1], x[2], known);
      result.SetFloat(i, known ? value : FloatOp(frame, x[0], x[1], x[2]));
    } else {
      const std::array x = {a.Int(i), b.Int(i), c.Int(i)};
      const int64_t value = Shared(frame, x[0], x[1], x[2], known);
      result.SetInt(i, known ? value : static_cast<int64_t>(IntegerOp(frame, x[0], x[1], x[2])));
    }
  }
}

double TanhGelu(double x) { return x * GeluWeight(x, "tanh")[0]; }

void EvaluateDequantize(const Frame& frame) {
  Tensor& result = frame.results[0];
  const DType compute = frame.call[3].dtype();
  const Operand x(frame, 0, compute, result.shape());
  const Operand scale(frame, 1, ComputeDType(compute), result.shape());
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    result.SetFloat(i, RoundToFloat(compute, frame.call[4].flag() ? x.Float(i) / scale.Float(i)
                                                                  : x.Float(i) * scale.Float(i)));
  }
}

void EvaluateQuantize(const Frame& frame) {
  Tensor& result = frame.results[0];
  const Call& call = frame.call;
  const DType compute = call[5].dtype();
  const Operand x(frame, 0, compute, result.shape());
  const Operand scale(frame, 1, ComputeDType(compute), result.shape());
  const Operand low(frame, 3, compute, {});
  const Operand high(frame, 4, compute, {});
  for (int64_t i = 0, count = result.numel(); i < count; ++i) {
    const double scaled = RoundToFloat(
        compute, call[6].flag() ? x.Float(i) / scale.Float(i) : x.Float(i) * scale.Float(i));
    result.SetFloat(i, Clamp(scaled, low.Float(0), high.Float(0), static_cast<bool>(low),
                             static_cast<bool>(high)));
  }
  if (frame.op == Op::kQuantize) return;
  double amax = 0;
  for (int64_t i = 0, count = frame.tensor(0).numel(); i < count; ++i) {
    amax = Extreme(true, amax, std::fabs(frame.tensor(0).GetFloat(i)));
  }
  frame.results[1].SetFloat(0, amax);
}

}  // namespace graphopt::reference
