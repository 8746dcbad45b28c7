// Spells each primitive in lanes. A bf16 is held as the f32 of its value, and any other narrow type
// as its bits.
#include "kernels/internal/cpu/fused_loops.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "kernels/src/cpu/exp_terms.h"
#include "kernels/src/cpu/lanes.h"
#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

using enum LaneOp;
using ops::kInfinityBits;
using ops::kMagnitudeMask;

constexpr int32_t kSignBit = INT32_MIN;

bool IsNumber(Lanes x) {
  const LaneInstr& instr = (*x.writer)[x.index];
  return instr.op == kConstant && !std::isnan(std::bit_cast<float>(instr.number));
}

// These two keep a NaN in x.
Lanes AtLeast(Lanes x, LaneArg bound) { return x.writer->Write(kGreatest, {bound, x}); }
Lanes AtMost(Lanes x, LaneArg bound) { return x.writer->Write(kLeast, {bound, x}); }

Lanes OrNaN(Lanes value, Lanes other) {
  return IsNumber(other) ? value : Where(other, Test::kUnordered, other, other, value);
}

// The highest power comes first.
Lanes Polynomial(Lanes x, std::span<const float> terms) {
  Lanes sum = Fma(x, terms[0], terms[1]);
  for (const float term : terms.subspan(2)) sum = Fma(sum, x, term);
  return sum;
}

// exp(x) = 2^n * (1 + rest).
struct Reduced {
  explicit Reduced(Lanes x) : shifted(Fma(x, kLog2E, kRounder)), n(shifted - kRounder) {
    const Lanes r = Fma(n, -kLn2Low, Fma(n, -kLn2High, x));
    rest = Fma(Polynomial(r, kExpTerms), r * r, r);
  }
  // If 2^n is a normal number.
  Lanes Power() const { return shifted << 23; }

  Lanes shifted;
  Lanes n;
  Lanes rest;
};

Lanes Exp(Lanes x, Isa isa) {
  constexpr float kLeastArgument = -104;
  const Reduced reduced(AtMost(AtLeast(x, kLeastArgument), 89.0F));
  // An underflow takes a hundred cycles on some processors, and a masked softmax is full of them.
  const Lanes fraction = Where(x, Test::kLt, kLeastArgument, 0.0F, reduced.rest + 1.0F);
  if (isa == Isa::kAvx512) return Combine(kScale, fraction, reduced.n);
  // In two steps, of which only the second can round.
  const Lanes half = Fma(reduced.n, 0.5F, kRounder);
  const Lanes other = reduced.n - (half - kRounder) + kRounder;
  return fraction * (half << 23) * (other << 23);
}

Lanes Tanh(Lanes x) {
  const Lanes magnitude = AtMost(x & kMagnitudeMask, 10.0F);
  const Reduced reduced(magnitude + magnitude);
  const Lanes expm1 = Fma(reduced.Power(), reduced.rest, reduced.Power() - 1.0F);
  return expm1 / (expm1 + 2.0F) | (x & kSignBit);
}

// The terms are minimax fits: of erf(x) / x - 1 in x^2 below the split, of log2(erfc(x)) above it,
// and of (2^r - 1) / r.
Lanes Erf(Lanes x) {
  constexpr float kSplit = 0.875F;
  constexpr std::array kNear = {-0.000622242282F, 0.00503587211F, -0.0267939549F,
                                0.112825245F,     -0.376125574F,  0.128379151F};
  constexpr std::array kFar = {0.000288396695F, -0.00444638031F, 0.0322890021F,   -0.15040125F,
                               -0.918738008F,   -1.62720048F,    -0.000208052399F};
  constexpr std::array kPower = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                 0.240222424F,   0.693147004F,   1.0F};
  const Lanes magnitude = AtMost(x & kMagnitudeMask, 4.0F);
  const Lanes exponent = Polynomial(magnitude, kFar);
  const Lanes shifted = exponent + kRounder;
  const Lanes far =
      Fma(Polynomial(exponent - (shifted - kRounder), kPower), shifted << 23 ^ kSignBit, 1.0F);
  const Lanes near = Fma(Polynomial(magnitude * magnitude, kNear), magnitude, magnitude);
  return Where(magnitude, Test::kLt, kSplit, near, far) | (x & kSignBit);
}

// As Format::Encode() and Decode().
template <typename Format>
Lanes Encode(Lanes x) {
  constexpr int32_t kStart =
      (Format::kDropped << 23) + (-(Format::kLeastNormal >> Format::kDropped) & 0xFF);
  const Lanes magnitude = x & kMagnitudeMask;
  const Lanes capped = Combine(kIntLeast, magnitude, Format::kCap);
  const Lanes exponent = Combine(kIntGreatest, capped & kInfinityBits, Format::kLeastNormal);
  const Lanes code = Plus(capped + Plus(exponent, kStart), exponent >> Format::kDropped);
  return Where(magnitude, Test::kIntGt, kInfinityBits, 0x7F, code & 0x7F) | (x ^ magnitude) >> 24;
}

template <typename Format>
Lanes Decode(Lanes code, int32_t largest, bool has_infinity) {
  const Lanes magnitude = code & 0x7F;
  const Lanes subnormal = (magnitude | Format::kAligner) - Format::kAligner;
  Lanes bits = Where(magnitude, Test::kIntGt, (1 << (23 - Format::kDropped)) - 1,
                     Plus(magnitude << Format::kDropped, Format::kRebias), subnormal);
  bits = Where(magnitude, Test::kIntGt, largest, ops::kNaNBits, bits);
  if (has_infinity) bits = Where(magnitude, Test::kIntEq, largest + 1, kInfinityBits, bits);
  return bits | (code ^ magnitude) << 24;
}

Lanes FromF32(Lanes x, DType dtype) {
  switch (dtype) {
    case DType::kBF16:
      return Where(x, Test::kUnordered, x, kMagnitudeMask, Plus(Plus(x, 0x7FFF), x >> 16 & 1)) &
             ~0xFFFF;
    case DType::kF16: return Apply(kToHalves, x);
    case DType::kE4M3FN: return Encode<ops::Format<ops::E4M3FN>>(x);
    case DType::kE5M2: return Encode<ops::Format<ops::E5M2>>(x);
    default: return Apply(kTruncate, x);
  }
}

Lanes SignExtended(Lanes x, DType dtype) {
  const int unused = 32 - 8 * SizeBytes(dtype);
  return dtype == DType::kI8 || dtype == DType::kI16 ? Apply(kShiftRightSigned, x << unused, unused)
                                                     : x;
}

Lanes ToF32(Lanes x, DType dtype) {
  switch (dtype) {
    case DType::kBF16: return x;
    case DType::kF16: return Apply(kFromHalves, x);
    case DType::kE4M3FN: return Decode<ops::Format<ops::E4M3FN>>(x, 0x7E, false);
    case DType::kE5M2: return Decode<ops::Format<ops::E5M2>>(x, 0x7B, true);
    default: return Apply(kToFloat, SignExtended(x, dtype));
  }
}

Lanes FromBits(Lanes bits, DType dtype) { return dtype == DType::kBF16 ? bits << 16 : bits; }
Lanes ToBits(Lanes x, DType dtype) { return dtype == DType::kBF16 ? x >> 16 : x; }

// A comparison's own mask serves, and its bool may then go unused.
Lanes Select(Lanes condition, Lanes then, Lanes otherwise) {
  LaneWriter& writer = *condition.writer;
  const int one = writer.Write({.number = 1}).index;
  const int zero = writer.Write({.number = 0}).index;
  LaneInstr made = writer[condition.index];
  if (made.op != kSelect || made.operands[2] != one || made.operands[3] != zero)
    return Where(condition, Test::kIntEq, 0, otherwise, then);
  made.operands[2] = then.index;
  made.operands[3] = otherwise.index;
  return writer.Write(made);
}

// `from` is the type of the first operand.
Lanes Spell(const Instr& instr, DType from, const std::array<Lanes, 3>& in, Isa isa) {
  using P = Primitive;
  constexpr int32_t kQuietly = 8;
  const auto [a, b, c] = in;
  switch (instr.primitive) {
    case P::kConvert: return instr.dtype == DType::kF32 ? ToF32(a, from) : FromF32(a, instr.dtype);
    case P::kBitcast: return FromBits(ToBits(a, from), instr.dtype);
    case P::kSelect: return Select(a, b, c);
    case P::kAbs: return a & kMagnitudeMask;
    case P::kNeg: return a ^ kSignBit;
    case P::kRound: return Apply(kRound, a, kQuietly);
    case P::kFloor: return Apply(kRound, a, kQuietly + 1);
    case P::kCeil: return Apply(kRound, a, kQuietly + 2);
    case P::kTrunc: return Apply(kRound, a, kQuietly + 3);
    case P::kSqrt: return Apply(kSqrt, a);
    case P::kExp: return Exp(a, isa);
    case P::kTanh: return Tanh(a);
    case P::kErf: return Erf(a);
    case P::kAdd: return a + b;
    case P::kSub: return a - b;
    case P::kMul: return a * b;
    case P::kDiv: return a / b;
    case P::kMaximum: return Where(a, Test::kEq, b, a & b, OrNaN(AtLeast(a, b), b));
    case P::kMinimum: return Where(a, Test::kEq, b, a | b, OrNaN(AtMost(a, b), b));
    case P::kClampMin: return OrNaN(AtLeast(a, b), b);
    case P::kClampMax: return OrNaN(AtMost(a, b), b);
    case P::kEq: return Where(a, Test::kEq, b, 1, 0);
    case P::kNe: return Where(a, Test::kNe, b, 1, 0);
    case P::kLt: return Where(a, Test::kLt, b, 1, 0);
    case P::kLe: return Where(a, Test::kLe, b, 1, 0);
    case P::kGt: return Where(b, Test::kLt, a, 1, 0);
    case P::kGe: return Where(b, Test::kLe, a, 1, 0);
    case P::kBitwiseAnd: return a & b;
    case P::kBitwiseOr: return a | b;
    case P::kBitwiseXor: return a ^ b;
    default: return {};
  }
}

// The second is only an i64's.
using Parts = std::array<Lanes, 2>;

// One part of what gives an i64.
Lanes SpellLong(Primitive primitive, DType from, const std::array<Parts, 3>& in, int part) {
  using P = Primitive;
  const Lanes a = in[0][from == DType::kI64 ? part : 0];
  const Lanes b = in[1][part];
  switch (primitive) {
    case P::kConvert: return IsFloat(from) ? Lanes{} : Apply(kWiden, SignExtended(a, from), part);
    case P::kSelect: return Where(Apply(kWiden, a, part), Test::kLongEq, 0, in[2][part], b);
    case P::kAdd: return Combine(kLongAdd, a, b);
    case P::kSub: return Combine(kLongSub, a, b);
    case P::kMaximum:
    case P::kClampMin: return Where(a, Test::kLongGt, b, a, b);
    case P::kMinimum:
    case P::kClampMax: return Where(a, Test::kLongGt, b, b, a);
    case P::kBitwiseAnd: return a & b;
    case P::kBitwiseOr: return a | b;
    case P::kBitwiseXor: return a ^ b;
    default: return {};
  }
}

// What takes i64s to something narrower.
Lanes SpellOfLongs(const Instr& instr, const Parts& a, const Parts& b) {
  using P = Primitive;
  const auto test = [](const Parts& x, Test which, const Parts& y, int32_t then) {
    return Combine(kNarrow, Where(x[0], which, y[0], then, 1 - then),
                   Where(x[1], which, y[1], then, 1 - then));
  };
  switch (instr.primitive) {
    case P::kConvert:
      return IsFloat(instr.dtype)
                 ? Lanes{}
                 : Combine(kNarrow, a[0], a[1]) &
                       static_cast<int32_t>(UINT32_MAX >> (32 - 8 * SizeBytes(instr.dtype)));
    case P::kEq: return test(a, Test::kLongEq, b, 1);
    case P::kNe: return test(a, Test::kLongEq, b, 0);
    case P::kGt: return test(a, Test::kLongGt, b, 1);
    case P::kLe: return test(a, Test::kLongGt, b, 0);
    case P::kLt: return test(b, Test::kLongGt, a, 1);
    case P::kGe: return test(b, Test::kLongGt, a, 0);
    default: return {};
  }
}

// Nothing if there is no spelling.
Parts SpellAny(const Instr& instr, DType from, const std::array<Parts, 3>& in, Isa isa) {
  if (instr.dtype == DType::kI64)
    return {SpellLong(instr.primitive, from, in, 0), SpellLong(instr.primitive, from, in, 1)};
  if (from == DType::kI64) return {SpellOfLongs(instr, in[0], in[1])};
  return {Spell(instr, from, {in[0][0], in[1][0], in[2][0]}, isa)};
}

Parts Constant(LaneWriter& writer, const Instr& instr) {
  const auto low = static_cast<uint32_t>(instr.bits);
  const Lanes lanes =
      instr.dtype == DType::kI64
          ? writer.Write({.number = static_cast<int32_t>(low),
                          .dtype = instr.dtype,
                          .part = static_cast<int32_t>(instr.bits >> 32)})
          : writer.Write(
                {.number = static_cast<int32_t>(instr.dtype == DType::kBF16 ? low << 16 : low)});
  return {lanes, lanes};
}

bool Converts(DType dtype) {
  return IsFloat(dtype)
             ? dtype != DType::kE4M3FNUZ && dtype != DType::kE5M2FNUZ && dtype != DType::kE8M0
             : dtype != DType::kU32;
}

}  // namespace

std::array<int, 3> FusedOperands(const Kernel& kernel, int index) {
  const Instr& instr = kernel.instrs[index];
  if (instr.primitive != Primitive::kConvert || instr.dtype != DType::kF32) return instr.operands;
  const Instr& between = kernel.instrs[instr.operands[0]];
  const bool passes = between.primitive == Primitive::kConvert && between.dtype == DType::kI64 &&
                      !IsFloat(kernel.instrs[between.operands[0]].dtype);
  return passes ? between.operands : instr.operands;
}

bool CanFuse(const Kernel& kernel, int index, Isa isa) {
  const Instr& instr = kernel.instrs[index];
  const std::array<int, 3> operands = FusedOperands(kernel, index);
  if (isa == Isa::kBaseline || !CanGenerateCode() || operands[0] < 0) return false;
  const DType from = kernel.instrs[operands[0]].dtype;
  for (const DType dtype : {from, instr.dtype}) {
    if (dtype == DType::kF64 || dtype == DType::kU64 ||
        (instr.primitive == Primitive::kConvert ? !Converts(dtype) : dtype == DType::kF16))
      return false;
  }
  LaneWriter trial;
  const Parts any = {trial.Write({.op = kLoad}), trial.Write({.op = kLoad})};
  return SpellAny(instr, from, {any, any, any}, isa)[0].index >= 0;
}

FusedLoop FuseLoop(const Kernel& kernel, std::span<const int> members, std::span<const int> results,
                   std::span<const DType> prefetched, Isa isa) {
  LaneWriter writer;
  FusedLoop fused{};
  std::map<int, Parts> values;
  const auto position = [&] {
    return static_cast<int32_t>(results.size() + fused.operands.size());
  };
  const auto read = [&](int index) {
    const Instr& instr = kernel.instrs[index];
    if (values.contains(index)) return values[index];
    if (instr.primitive == Primitive::kConstant && instr.dtype != DType::kF16)
      return Constant(writer, instr);
    LaneInstr load{.op = kLoad,
                   .number = position(),
                   .dtype = instr.dtype,
                   .uniform = instr.scope < kernel.instrs[members[0]].scope};
    fused.operands.push_back(index);
    const Lanes first = FromBits(writer.Write(load), instr.dtype);
    load.part = instr.dtype == DType::kI64 && !load.uniform ? 1 : 0;
    return values[index] = {first, writer.Write(load)};
  };
  for (const int member : members) {
    const std::array<int, 3> operands = FusedOperands(kernel, member);
    std::array<Parts, 3> in;
    for (size_t i = 0; i < in.size() && operands[i] >= 0; ++i) in[i] = read(operands[i]);
    values[member] = SpellAny(kernel.instrs[member], kernel.instrs[operands[0]].dtype, in, isa);
  }
  for (int32_t i = 0; const DType dtype : prefetched)
    writer.Write({.op = kPrefetch, .number = position() + i++, .dtype = dtype});
  for (int32_t i = 0; i < std::ssize(results); ++i) {
    const DType dtype = kernel.instrs[results[i]].dtype;
    for (int32_t part = 0; part < (dtype == DType::kI64 ? 2 : 1); ++part)
      writer.Write({kStore,
                    {ToBits(values[results[i]][part], dtype).index, -1, -1, -1},
                    i,
                    dtype,
                    false,
                    part});
  }
  fused.code = Assemble(writer.program(), isa);
  fused.loop = reinterpret_cast<MapLoop>(const_cast<void*>(fused.code.get()));
  return fused;
}

}  // namespace graphopt::cpu
