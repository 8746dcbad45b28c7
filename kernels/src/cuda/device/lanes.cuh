// The few neighbouring elements that one thread holds, and arithmetic on them. Each function gives
// the values of scalar_ops.h, by fewer instructions where it can.
namespace graphopt::ops {

// A vector of one lane stands for that value in every lane.
template <typename T, int Lanes = 1>
struct Vec {
  T lanes[Lanes];

  GO_INLINE T operator[](int lane) const { return lanes[Lanes == 1 ? 0 : lane]; }
};

GO_INLINE constexpr int Widest(int a, int b = 1, int c = 1) { return a > 1 ? a : b > 1 ? b : c; }

// An i32 stands for an i64 that is known to fit, as do the results of arithmetic on it.
template <>
GO_INLINE I32 Identity<Maximum, I32>() {
  return -0x7FFFFFFF - 1;
}
template <>
GO_INLINE I32 Identity<Minimum, I32>() {
  return 0x7FFFFFFF;
}

template <typename Op>
GO_INLINE auto ApplyToI32(I32 a) {
  if constexpr (kSame<Op, Abs>) {
    return a < 0 ? Neg::Apply(a) : a;
  } else {
    return Op::Apply(a);
  }
}

template <typename Op>
GO_INLINE auto ApplyToI32(I32 a, I32 b) {
  if constexpr (kSame<Op, Maximum>) {
    return a < b ? b : a;
  } else if constexpr (kSame<Op, Minimum>) {
    return a > b ? b : a;
  } else if constexpr (kSame<Op, Fmod>) {
    return b == 0 || b == -1 ? 0 : a % b;
  } else if constexpr (kSame<Op, Quotient>) {
    return b == 0 ? 0 : b == -1 ? Neg::Apply(a) : a / b;
  } else {
    return Op::Apply(a, b);
  }
}

// A primitive, by one instruction where there is one for what takes several in C++. At the speed of
// an H100's memory, an FP8 cast has time for some 25 instructions an element.
template <typename Op, typename... T>
GO_INLINE auto Apply(T... operands) {
  if constexpr ((kSame<T, I32> && ...)) {
    return ApplyToI32<Op>(operands...);
#if GO_HAS_FP8_CONVERSION
  } else if constexpr (kSame<Op, Maximum> && (kSame<T, F32> && ...)) {
    return MaxOrNaN(operands...);
  } else if constexpr (kSame<Op, Minimum> && (kSame<T, F32> && ...)) {
    return MinOrNaN(operands...);
  } else if constexpr (kSame<Op, Convert<F32>> && (kSame<T, F16> && ...)) {
    return WidenF16(static_cast<U16>(operands)...);
  } else if constexpr (kSame<Op, Convert<F32>> && (kSame<T, E5M2> && ...)) {
    return WidenF16(static_cast<U16>(static_cast<U16>(operands) << 8)...);
#endif
  } else {
    return Op::Apply(operands...);
  }
}

template <typename Op, typename... T, int... Lanes>
GO_INLINE auto Map(const Vec<T, Lanes>&... operands) {
  constexpr int kLanes = Widest(Lanes...);
  Vec<decltype(Apply<Op>(operands[0]...)), kLanes> result;
  GO_UNROLL
  for (int i = 0; i < kLanes; ++i) result.lanes[i] = Apply<Op>(operands[i]...);
  return result;
}

template <int Lanes, typename T, int Given>
GO_INLINE Vec<T, Lanes> Repeat(const Vec<T, Given>& values) {
  if constexpr (Given == Lanes) {
    return values;
  } else {
    Vec<T, Lanes> result;
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) result.lanes[i] = values[i];
    return result;
  }
}

#if GO_HAS_FP8_CONVERSION
// The instruction saturates, where PyTorch's e5m2 goes on to the next code, infinity.
template <typename To, bool Overflows, int Lanes>
GO_INLINE Vec<To, Lanes> PackFp8(const Vec<F32, Lanes>& values) {
  constexpr F32 kOverflow = 61440;
  Vec<U16, Lanes / 2> pairs;
  GO_UNROLL
  for (int i = 0; i < Lanes; i += 2) {
    U16 pair =
        kSame<To, E5M2> ? PackE5M2(values[i], values[i + 1]) : PackE4M3(values[i], values[i + 1]);
    if (Overflows && fabsf(values[i]) >= kOverflow) pair += 1;
    if (Overflows && fabsf(values[i + 1]) >= kOverflow) pair += 1 << 8;
    pairs.lanes[i / 2] = pair;
  }
  if constexpr (Lanes == 2) {
    return BitCast<Vec<To, Lanes>>(pairs);
  } else {
    Vec<U32, Lanes / 4> fours;
    GO_UNROLL
    for (int i = 0; i < Lanes / 4; ++i) fours.lanes[i] = JoinHalves(pairs[2 * i], pairs[2 * i + 1]);
    return BitCast<Vec<To, Lanes>>(fours);
  }
}
#endif

template <typename To, typename From, int Lanes>
GO_INLINE Vec<To, Lanes> ConvertLanes(const Vec<From, Lanes>& values) {
  if constexpr (Lanes > 1 && kSame<From, BF16> && kSame<To, F32>) {
    const auto pairs = BitCast<Vec<U32, Lanes / 2>>(values);
    Vec<F32, Lanes> result;
    GO_UNROLL
    for (int i = 0; i < Lanes; i += 2) {
      result.lanes[i] = BitCast<F32>(pairs.lanes[i / 2] << 16);
      result.lanes[i + 1] = BitCast<F32>(pairs.lanes[i / 2] & 0xFFFF0000U);
    }
    return result;
#if GO_HAS_FP8_CONVERSION
  } else if constexpr (Lanes > 1 && (kSame<To, E4M3FN> || kSame<To, E5M2>)) {
    return PackFp8<To, kSame<To, E5M2>>(values);
  } else if constexpr (Lanes > 1 && (kSame<To, BF16> || kSame<To, F16>)) {
    Vec<U32, Lanes / 2> pairs;
    GO_UNROLL
    for (int i = 0; i < Lanes; i += 2) {
      pairs.lanes[i / 2] =
          kSame<To, F16> ? PackF16(values[i], values[i + 1]) : PackBF16(values[i], values[i + 1]);
    }
    return BitCast<Vec<To, Lanes>>(pairs);
  } else if constexpr (Lanes > 1 && kSame<From, E4M3FN> && kSame<To, F32>) {
    const auto codes = BitCast<Vec<U16, Lanes / 2>>(values);
    Vec<U32, Lanes / 2> pairs;
    GO_UNROLL
    for (int i = 0; i < Lanes / 2; ++i) pairs.lanes[i] = UnpackE4M3(codes.lanes[i]);
    return Map<Convert<F32>>(BitCast<Vec<F16, Lanes>>(pairs));
#endif
  } else {
    return Map<Convert<To>>(values);
  }
}

// A clamp to the finite values of e4m3fn or e5m2, and the cast.
template <typename To, int Lanes>
GO_INLINE Vec<To, Lanes> Saturate(const Vec<F32, Lanes>& values) {
#if GO_HAS_FP8_CONVERSION
  if constexpr (Lanes > 1) {
    return PackFp8<To, false>(values);
  } else
#endif
  {
    constexpr F32 kLargest = kSame<To, E5M2> ? 57344 : 448;
    return ConvertLanes<To>(
        Map<Minimum>(Map<Maximum>(values, Vec<F32>{{-kLargest}}), Vec<F32>{{kLargest}}));
  }
}

// The product of two bf16 has 16 significant bits, so rounding it to f32 first changes nothing.
template <int Left, int Right>
GO_INLINE auto RoundedProduct(const Vec<BF16, Left>& a, const Vec<BF16, Right>& b) {
#if GO_HAS_FP8_CONVERSION
  constexpr int kLanes = Widest(Left, Right);
  if constexpr (kLanes > 1) {
    auto pairs = BitCast<Vec<U32, kLanes / 2>>(Repeat<kLanes>(a));
    const auto others = BitCast<Vec<U32, kLanes / 2>>(Repeat<kLanes>(b));
    GO_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) pairs.lanes[i] = MultiplyBF16(pairs[i], others[i]);
    return BitCast<Vec<BF16, kLanes>>(pairs);
  } else
#endif
    return ConvertLanes<BF16>(Map<Mul>(ConvertLanes<F32>(a), ConvertLanes<F32>(b)));
}

// Whether every magnitude is from 2^-power to 2^power.
template <int Lanes>
GO_INLINE bool AreWithin(const Vec<F32, Lanes>& values, U32 power) {
  // Doubling drops the sign, and what is too small wraps around.
  U32 farthest = 0;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i)
    farthest = ClampMin::Apply(farthest, BitCast<U32>(values[i]) * 2 - ((127 - power) << 24));
  return farthest <= (2 * power) << 24;
}

// For several divisions by the same divisors, each correctly rounded. These are the steps that the
// assembler makes of a division, but it takes them all each time and branches for each element.
// Here the reciprocal is shared, and one branch finds a vector in which a step could overflow or
// underflow.
template <int Lanes>
struct SharedDivisors {
  Vec<F32, Lanes> divisors;
  Vec<F32, Lanes> reciprocals;
  bool ordinary;

  GO_INLINE explicit SharedDivisors(const Vec<F32, Lanes>& values)
      : divisors(values), ordinary(AreWithin(values, 30)) {
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      const F32 rough = RoughReciprocal(values[i]);
      reciprocals.lanes[i] = FusedMultiplyAdd(rough, FusedMultiplyAdd(-values[i], rough, 1), rough);
    }
    if (!ordinary) reciprocals = Map<Div>(Vec<F32>{{1}}, values);
  }

  template <int Given>
  GO_INLINE auto Divide(const Vec<F32, Given>& dividends) const {
    Vec<F32, Widest(Given, Lanes)> result;
    GO_UNROLL
    for (int i = 0; i < Widest(Given, Lanes); ++i) {
      const F32 near = dividends[i] * reciprocals[i];
      const F32 remainder = FusedMultiplyAdd(-divisors[i], near, dividends[i]);
      result.lanes[i] = FusedMultiplyAdd(reciprocals[i], remainder, near);
    }
    if (!(ordinary & AreWithin(dividends, 90))) result = Map<Div>(dividends, divisors);
    return result;
  }
};

template <typename T, typename Bits>
GO_INLINE Vec<T> Constant(Bits bits) {
  return {{BitCast<T>(bits)}};
}

// The same values, which the compiler cannot know if it does not know that `zero` is 0.
template <typename T, int Lanes>
GO_INLINE Vec<T, Lanes> Hide(const Vec<T, Lanes>& values, U32 zero) {
  auto words = BitCast<Vec<U32, sizeof(T) * Lanes / 4>>(values);
  GO_UNROLL
  for (U32& word : words.lanes) word ^= zero;
  return BitCast<Vec<T, Lanes>>(words);
}

template <typename T, int Lanes>
GO_INLINE Vec<T, Lanes> Indices(T first, T stride) {
  Vec<T, Lanes> result;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) result.lanes[i] = first + i * stride;
  return result;
}

}  // namespace graphopt::ops
