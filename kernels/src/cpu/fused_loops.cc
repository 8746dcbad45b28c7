// Loops that do several instructions at once, so that the values between them stay in vector
// registers. Each is written once, as a type that is both its pattern and its code.
#include <vector>

#include "kernels/src/cpu/narrowing.h"

namespace graphopt::cpu {
namespace {

using ops::BF16;
using ops::F32;

template <typename T>
constexpr DType kDType = DType::kF32;
template <>
constexpr DType kDType<BF16> = DType::kBF16;
template <>
constexpr DType kDType<ops::E4M3FN> = DType::kE4M3FN;
template <>
constexpr DType kDType<ops::E5M2> = DType::kE5M2;

struct Matcher {
  // A value with other users would be computed twice. That is free only for a bf16's widening.
  bool Absorbs(int index, Primitive primitive, DType dtype) const {
    const Instr& instr = kernel.instrs[index];
    const bool widens = primitive == Primitive::kConvert && dtype == DType::kF32;
    return instr.primitive == primitive && instr.dtype == dtype && instr.scope == Scope::kElement &&
           (index == root || uses[index] == 1 || (widens && uses[index] > 0));
  }
  int Operand(int index, int position) const { return kernel.instrs[index].operands[position]; }

  const Kernel& kernel;
  int root;
  std::span<const int> uses;
  Selection found = {};
};

template <int Position, typename T = F32>
struct In {
  static bool Match(Matcher& matcher, int index) {
    matcher.found.operands[Position] = index;
    return matcher.kernel.instrs[index].dtype == kDType<T>;
  }
  GO_INLINE static T At(const Runs& in, int i) { return in.Get<T>(Position, i); }
};

template <typename To, typename X>
struct Cast : Converted<To, X> {
  static bool Match(Matcher& matcher, int index) {
    return matcher.Absorbs(index, Primitive::kConvert, kDType<To>) &&
           X::Match(matcher, matcher.Operand(index, 0));
  }
};

template <int Position>
using Widened = Cast<F32, In<Position, BF16>>;

template <Primitive Kind, typename Op, typename X, typename Y>
struct Binary {
  static bool Match(Matcher& matcher, int index) {
    if (!matcher.Absorbs(index, Kind, DType::kF32)) return false;
    const auto in_order = [&](int x, int y) {
      return X::Match(matcher, matcher.Operand(index, x)) &&
             Y::Match(matcher, matcher.Operand(index, y));
    };
    return in_order(0, 1) || (Kind != Primitive::kSub && in_order(1, 0));
  }
  GO_INLINE static F32 At(const Runs& in, int i) { return Op::Apply(X::At(in, i), Y::At(in, i)); }
};

template <typename X, typename Y>
using Add = Binary<Primitive::kAdd, ops::Add, X, Y>;
template <typename X, typename Y>
using Sub = Binary<Primitive::kSub, ops::Sub, X, Y>;
template <typename X, typename Y>
using Mul = Binary<Primitive::kMul, ops::Mul, X, Y>;

// A clamp whose bound is a constant and not NaN, which is one instruction.
template <Primitive Kind, typename X, int Position>
struct Bounded {
  static bool Match(Matcher& matcher, int index) {
    if (!matcher.Absorbs(index, Kind, DType::kF32)) return false;
    const int bound = matcher.found.operands[Position] = matcher.Operand(index, 1);
    const Instr& instr = matcher.kernel.instrs[bound];
    return instr.primitive == Primitive::kConstant &&
           !std::isnan(ops::BitCast<F32>(static_cast<ops::U32>(instr.bits))) &&
           X::Match(matcher, matcher.Operand(index, 0));
  }
  GO_INLINE static F32 At(const Runs& in, int i) {
    const F32 x = X::At(in, i);
    const F32 bound = in.Get<F32>(Position, i);
    return (Kind == Primitive::kClampMin ? x < bound : bound < x) ? bound : x;
  }
};

template <typename X>
using AtLeast = Bounded<Primitive::kClampMin, X, 2>;
template <typename X>
using Clamped = Bounded<Primitive::kClampMax, AtLeast<X>, 3>;

struct Candidate {
  bool (*match)(Matcher&, int);
  MapLoop (*loop)(Isa);
};

template <typename... Expressions>
void Offer(std::vector<Candidate>& list) {
  (list.push_back({Expressions::Match, ForIsa<MapRuns<Expressions>>}), ...);
}

template <typename To, typename... Scaled>
void OfferQuantizing(std::vector<Candidate>& list) {
  (list.push_back({Cast<To, Clamped<Scaled>>::Match, NarrowingLoop<To, Clamped<Scaled>>}), ...);
}

template <typename X, typename Y>
void OfferWithBf16Result(std::vector<Candidate>& list) {
  Offer<Cast<BF16, Add<X, Y>>, Cast<BF16, Sub<X, Y>>, Cast<BF16, Mul<X, Y>>>(list);
}

template <typename X, typename Y>
void OfferArithmetic(std::vector<Candidate>& list) {
  Offer<Add<X, Y>, Sub<X, Y>, Mul<X, Y>>(list);
}

template <typename... Inner>
void OfferPairs(std::vector<Candidate>& list) {
  (OfferArithmetic<Inner, In<2>>(list), ...);
  Offer<Sub<In<2>, Inner>...>(list);
}

// The first that matches is taken, so the larger come first.
std::vector<Candidate> Candidates() {
  using A = In<0>;
  using B = In<1>;
  std::vector<Candidate> list;
  OfferQuantizing<ops::E4M3FN, Mul<Widened<0>, B>, Mul<A, B>, A>(list);
  OfferQuantizing<ops::E5M2, Mul<Widened<0>, B>, Mul<A, B>, A>(list);
  OfferWithBf16Result<Widened<0>, Widened<1>>(list);
  OfferWithBf16Result<Widened<0>, B>(list);
  OfferWithBf16Result<A, B>(list);
  Offer<Clamped<A>, AtLeast<Add<A, B>>, AtLeast<A>>(list);
  OfferPairs<Mul<Widened<0>, B>, Add<A, B>, Sub<A, B>, Mul<A, B>>(list);
  OfferArithmetic<Widened<0>, Widened<1>>(list);
  OfferArithmetic<Widened<0>, B>(list);
  return list;
}

}  // namespace

Selection FindFusedLoop(const Kernel& kernel, int root, std::span<const int> uses, Isa isa) {
  static const std::vector<Candidate> candidates = Candidates();
  for (const Candidate& candidate : candidates) {
    Matcher matcher{kernel, root, uses};
    if (candidate.match(matcher, root)) return {candidate.loop(isa), matcher.found.operands};
  }
  return {};
}

}  // namespace graphopt::cpu
