// The primitives on single elements, for the CPU loops and the CUDA kernels alike.
//
// NVRTC has no standard headers, so this includes none. Its includer first defines GO_INLINE and
// declares memcpy and C's math functions. The code selects and does not branch, so that a loop over
// it can be vectorized.
#ifndef GRAPHOPT_SCALAR_OPS_H_
#define GRAPHOPT_SCALAR_OPS_H_

namespace graphopt::ops {

using U8 = unsigned char;
using I8 = signed char;
using U16 = unsigned short;
using I16 = short;
using U32 = unsigned;
using I32 = int;
using U64 = unsigned long long;
using I64 = long long;
using F32 = float;
using F64 = double;
// Narrow floats are held as their bits, so moving one changes nothing.
enum class F16 : U16 {};
enum class BF16 : U16 {};
enum class E4M3FN : U8 {};
enum class E5M2 : U8 {};
enum class E4M3FNUZ : U8 {};
enum class E5M2FNUZ : U8 {};
enum class E8M0 : U8 {};

template <typename A, typename B>
inline constexpr bool kSame = false;
template <typename A>
inline constexpr bool kSame<A, A> = true;
template <typename T>
inline constexpr bool kIsReal = kSame<T, F32> || kSame<T, F64>;

template <typename To, typename From>
GO_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline constexpr I32 kInfinityBits = 0x7F800000;
inline constexpr I32 kNaNBits = 0x7FC00000;
inline constexpr I32 kMagnitudeMask = 0x7FFFFFFF;

// Formats with a sign and fewer exponent bits than f32. `Largest` and `Overflow` are the codes of
// the largest finite value and of what lies beyond it.
template <int Width, int Fraction, int Bias, int Largest, int Overflow>
struct SmallFloat {
  static constexpr I32 kSign = 1 << (Width - 1);
  // The "fnuz" formats have one zero, and use the other's code for NaN.
  static constexpr bool kOneZero = Overflow == kSign;
  static constexpr int kDropped = 23 - Fraction;
  static constexpr I32 kRebias = (127 - Bias) << 23;
  // The bits of two f32s. What lies above the second has its code.
  static constexpr I32 kLeastNormal = kRebias + (1 << 23);
  static constexpr I32 kCap = kRebias + (Overflow << kDropped);
  // The last place of this f32 is worth the format's least subnormal.
  static constexpr I32 kAligner = kRebias + ((kDropped + 1) << 23);

  // One addition rounds: the other term is so large that its last place is the format's at this
  // exponent. The sum's low bits then count those places, from a start that takes off the bias.
  GO_INLINE static I32 Encode(F32 value) {
    constexpr I32 kCodeMask = 2 * kSign - 1;
    constexpr I32 kStart = (kDropped << 23) + (-(kLeastNormal >> kDropped) & kCodeMask);
    const I32 magnitude = BitCast<I32>(value) & kMagnitudeMask;
    const I32 capped = magnitude < kCap ? magnitude : kCap;
    const I32 power = capped & kInfinityBits;
    const I32 exponent = power > kLeastNormal ? power : kLeastNormal;
    const I32 code = BitCast<I32>(BitCast<F32>(capped) + BitCast<F32>(exponent + kStart)) +
                     (exponent >> kDropped);
    // The parts meet in the top bits, or a vectorizer would narrow each of them on its own.
    const U32 sign = BitCast<U32>(value) ^ magnitude;
    const U32 top = static_cast<U32>(code) << (32 - Width);
    const U32 nan = magnitude > kInfinityBits ? kMagnitudeMask : 0;
    if constexpr (kOneZero) return top == 0 ? 0 : static_cast<I32>((top | sign) >> (32 - Width));
    return static_cast<I32>((top | nan | sign) >> (32 - Width));
  }

  GO_INLINE static F32 Decode(I32 code) {
    const I32 magnitude = code & (kSign - 1);
    const I32 subnormal = BitCast<I32>(BitCast<F32>(kAligner + magnitude) - BitCast<F32>(kAligner));
    I32 bits = magnitude < (1 << Fraction) ? subnormal : (magnitude << kDropped) + kRebias;
    bits = (kOneZero ? code == kSign : magnitude > Largest) ? kNaNBits : bits;
    if constexpr (!kOneZero && Overflow != Largest)
      bits = magnitude == Overflow ? kInfinityBits : bits;
    return BitCast<F32>(static_cast<U32>(bits) | static_cast<U32>(code & kSign) << (32 - Width));
  }
};

template <typename T>
struct Format;
template <>
struct Format<F16> : SmallFloat<16, 10, 15, 0x7BFF, 0x7C00> {};
template <>
struct Format<E4M3FN> : SmallFloat<8, 3, 7, 0x7E, 0x7E> {};
template <>
struct Format<E5M2> : SmallFloat<8, 2, 15, 0x7B, 0x7C> {};
template <>
struct Format<E4M3FNUZ> : SmallFloat<8, 3, 8, 0x7F, 0x80> {};
template <>
struct Format<E5M2FNUZ> : SmallFloat<8, 2, 16, 0x7F, 0x80> {};

template <>
struct Format<BF16> {
  GO_INLINE static I32 Encode(F32 value) {
    const U32 bits = BitCast<U32>(value);
    const U32 rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    const U32 nan = value != value ? ~0U : 0;
    return static_cast<I32>(((rounded | nan) ^ nan << 31) >> 16);
  }
  GO_INLINE static F32 Decode(I32 code) { return BitCast<F32>(static_cast<U32>(code) << 16); }
};

template <>
struct Format<E8M0> {
  // Ties go up, except the one at 2^-127, which is an f32 subnormal.
  GO_INLINE static I32 Encode(F32 value) {
    constexpr I32 kHalf = 0x400000;
    const I32 magnitude = BitCast<I32>(value) & kMagnitudeMask;
    const I32 capped = magnitude < kInfinityBits ? magnitude : kInfinityBits;
    return capped == kHalf ? 0 : (capped + kHalf) >> 23;
  }
  GO_INLINE static F32 Decode(I32 code) {
    return BitCast<F32>(code == 0 ? 0x400000 : code == 0xFF ? kNaNBits : code << 23);
  }
};

template <typename T>
inline constexpr bool kIsNarrow = __is_enum(T);

template <typename To>
struct Convert {
  template <typename From>
  GO_INLINE static To Apply(From value) {
    if constexpr (kIsNarrow<To>) {
      return static_cast<To>(Format<To>::Encode(value));
    } else if constexpr (kIsNarrow<From>) {
      return Format<From>::Decode(static_cast<I32>(value));
    } else if constexpr (kIsReal<From> && kSame<To, U64>) {
      const bool high = value >= From{0x1p63} && value < From{0x1p64};
      return high ? static_cast<U64>(value) : Convert<I64>::Apply(value);
    } else if constexpr (kIsReal<From> && !kIsReal<To>) {
      // Out of range, give the least integer, as x86 does.
      constexpr From kLimit = sizeof(To) == 4 ? 0x1p31 : 0x1p63;
      return static_cast<To>(value < kLimit && value > -kLimit ? value : -kLimit);
    } else {
      return static_cast<To>(value);
    }
  }
};

template <typename To>
struct Bitcast {
  template <typename From>
  GO_INLINE static To Apply(From value) {
    return BitCast<To>(value);
  }
};

struct Select {
  template <typename T>
  GO_INLINE static T Apply(U8 condition, T a, T b) {
    return condition != 0 ? a : b;
  }
};

#define GO_MATH(Name, single, twice)                        \
  struct Name {                                             \
    GO_INLINE static F32 Apply(F32 a) { return single(a); } \
    GO_INLINE static F64 Apply(F64 a) { return twice(a); }  \
  }
GO_MATH(Floor, floorf, floor);
GO_MATH(Ceil, ceilf, ceil);
GO_MATH(Round, rintf, rint);
GO_MATH(Trunc, truncf, trunc);
GO_MATH(Sqrt, sqrtf, sqrt);
GO_MATH(Exp, expf, exp);
GO_MATH(Exp2, exp2f, exp2);
GO_MATH(Expm1, expm1f, expm1);
GO_MATH(Log, logf, log);
GO_MATH(Log2, log2f, log2);
GO_MATH(Log1p, log1pf, log1p);
GO_MATH(Sin, sinf, sin);
GO_MATH(Cos, cosf, cos);
GO_MATH(Tanh, tanhf, tanh);
GO_MATH(Erf, erff, erf);
GO_MATH(Tan, tanf, tan);
GO_MATH(Asin, asinf, asin);
GO_MATH(Acos, acosf, acos);
GO_MATH(Atan, atanf, atan);
GO_MATH(Sinh, sinhf, sinh);
GO_MATH(Cosh, coshf, cosh);
GO_MATH(Asinh, asinhf, asinh);
GO_MATH(Acosh, acoshf, acosh);
GO_MATH(Atanh, atanhf, atanh);
GO_MATH(Log10, log10f, log10);
GO_MATH(Erfc, erfcf, erfc);
GO_MATH(Lgamma, lgammaf, lgamma);
#undef GO_MATH

// Integers wrap around, which in C++ only unsigned ones may.
template <typename T>
GO_INLINE auto Wrapping(T value) {
  if constexpr (kIsReal<T>) {
    return value;
  } else {
    return static_cast<U64>(value);
  }
}

struct Neg {
  template <typename T>
  GO_INLINE static T Apply(T a) {
    return static_cast<T>(-Wrapping(a));
  }
};

struct Abs {
  GO_INLINE static F32 Apply(F32 a) { return fabsf(a); }
  GO_INLINE static F64 Apply(F64 a) { return fabs(a); }
  GO_INLINE static I64 Apply(I64 a) { return a < 0 ? Neg::Apply(a) : a; }
};

struct Pow {
  GO_INLINE static F32 Apply(F32 a, F32 b) { return powf(a, b); }
  GO_INLINE static F64 Apply(F64 a, F64 b) { return pow(a, b); }
  GO_INLINE static I64 Apply(I64 a, I64 b) {
    if (b < 0 && a != 1 && a != -1) return 0;
    U64 result = 1;
    for (U64 base = a, rest = b; rest != 0; rest >>= 1, base *= base)
      result *= (rest & 1) != 0 ? base : 1;
    return static_cast<I64>(result);
  }
};

struct Atan2 {
  GO_INLINE static F32 Apply(F32 a, F32 b) { return atan2f(a, b); }
  GO_INLINE static F64 Apply(F64 a, F64 b) { return atan2(a, b); }
};

// In these two, the machine would trap on a divisor of 0, and on the least integer divided by -1.
struct Fmod {
  GO_INLINE static F32 Apply(F32 a, F32 b) { return fmodf(a, b); }
  GO_INLINE static F64 Apply(F64 a, F64 b) { return fmod(a, b); }
  GO_INLINE static I64 Apply(I64 a, I64 b) { return b == 0 || b == -1 ? 0 : a % b; }
};

struct Quotient {
  GO_INLINE static U8 Apply(U8 a, U8 b) { return b == 0 ? 0 : a / b; }
  GO_INLINE static I64 Apply(I64 a, I64 b) { return b == 0 ? 0 : b == -1 ? Neg::Apply(a) : a / b; }
};

// Threefry-2x32 with 20 rounds, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as
// easy as 1, 2, 3" (2011). It only adds, rotates and xors 32-bit words, which every vector unit
// does well. The rounds are written out so that a loop over elements is the innermost.
struct RandomBits {
  template <typename T>
  GO_INLINE static T Apply(T counter, T key) {
    const auto k0 = static_cast<U32>(key);
    const auto k1 = static_cast<U32>(static_cast<U64>(key) >> 32);
    const U32 k2 = 0x1BD11BDAU ^ k0 ^ k1;
    U32 a = static_cast<U32>(counter) + k0;
    U32 b = static_cast<U32>(static_cast<U64>(counter) >> 32) + k1;
    FourRounds<13, 15, 26, 6>(a, b, k1, k2 + 1);
    FourRounds<17, 29, 16, 24>(a, b, k2, k0 + 2);
    FourRounds<13, 15, 26, 6>(a, b, k0, k1 + 3);
    FourRounds<17, 29, 16, 24>(a, b, k1, k2 + 4);
    FourRounds<13, 15, 26, 6>(a, b, k2, k0 + 5);
    return static_cast<T>(static_cast<U64>(b) << 32 | a);
  }

  template <int... Rotations>
  GO_INLINE static void FourRounds(U32& a, U32& b, U32 key_a, U32 key_b) {
    ((a += b, b = (b << Rotations | b >> (32 - Rotations)) ^ a), ...);
    a += key_a;
    b += key_b;
  }
};

// Equal floats differ at most in the sign of zero. This keeps it if both have it, or if either has.
template <bool Both, typename T>
GO_INLINE T MergeSigns(T a, T b) {
  if constexpr (kSame<T, F32>) {
    return BitCast<T>(Both ? BitCast<U32>(a) & BitCast<U32>(b) : BitCast<U32>(a) | BitCast<U32>(b));
  } else {
    return BitCast<T>(Both ? BitCast<U64>(a) & BitCast<U64>(b) : BitCast<U64>(a) | BitCast<U64>(b));
  }
}

#define GO_BINARY(Name, Result, ...)           \
  struct Name {                                \
    template <typename T>                      \
    GO_INLINE static Result Apply(T a, T b) {  \
      return static_cast<Result>(__VA_ARGS__); \
    }                                          \
  }
GO_BINARY(Add, T, Wrapping(a) + Wrapping(b));
GO_BINARY(Sub, T, Wrapping(a) - Wrapping(b));
GO_BINARY(Mul, T, Wrapping(a) * Wrapping(b));
GO_BINARY(Div, T, a / b);
// These four keep NaN. The first two also put +0 above -0, so that they commute.
GO_BINARY(Maximum, T, a == b ? MergeSigns<true>(a, b) : a < b || b != b ? b : a);
GO_BINARY(Minimum, T, a == b ? MergeSigns<false>(a, b) : a > b || b != b ? b : a);
GO_BINARY(ClampMin, T, a < b || b != b ? b : a);
GO_BINARY(ClampMax, T, a > b || b != b ? b : a);
GO_BINARY(Eq, U8, a == b);
GO_BINARY(Ne, U8, a != b);
GO_BINARY(Lt, U8, a < b);
GO_BINARY(Le, U8, a <= b);
GO_BINARY(Gt, U8, a > b);
GO_BINARY(Ge, U8, a >= b);
GO_BINARY(BitwiseAnd, T, a& b);
GO_BINARY(BitwiseOr, T, a | b);
GO_BINARY(BitwiseXor, T, a ^ b);
GO_BINARY(ShiftLeft, T, Wrapping(b) < 64 ? Wrapping(a) << b : 0);
GO_BINARY(ShiftRight, T, static_cast<I64>(a) >> (Wrapping(b) < 64 ? b : 63));
#undef GO_BINARY

struct Second {
  template <typename T>
  GO_INLINE static T Apply(T /*a*/, T b) {
    return b;
  }
};

GO_INLINE I64 ClampIndex(I64 index, I64 last) {
  return index < 0 ? 0 : index > last ? last : index;
}

// What Add, Mul, Maximum and Minimum start from.
template <typename Op, typename T>
GO_INLINE T Identity() {
  if constexpr (kSame<Op, Add> || kSame<Op, Mul>) {
    return kSame<Op, Mul> ? 1 : 0;
  } else if constexpr (kIsReal<T>) {
    return kSame<Op, Maximum> ? -BitCast<F32>(kInfinityBits) : BitCast<F32>(kInfinityBits);
  } else {
    return kSame<Op, Maximum> ? -0x7FFFFFFFFFFFFFFF - 1 : 0x7FFFFFFFFFFFFFFF;
  }
}

// Integers that rise in the order of a sort, where NaN is the greatest and -0 equals +0.
template <typename T>
GO_INLINE I64 SortKey(T value, bool descending) {
  constexpr I64 kGreatest = 0x7FFFFFFFFFFFFFFF;
  I64 key = 0;
  if constexpr (kSame<T, F32>) {
    key = BitCast<I32>(value) & kMagnitudeMask;
  } else {
    key = BitCast<I64>(value) & (kIsReal<T> ? kGreatest : -1);
  }
  // NOLINTNEXTLINE(misc-redundant-expression): true of NaN.
  if constexpr (kIsReal<T>) key = value != value ? kGreatest : value < 0 ? -key : key;
  return descending ? ~key : key;
}

// The count, mean and sum of squared deviations of some numbers. Merging follows Chan, Golub and
// LeVeque, "Updating formulae and a pairwise algorithm for computing sample variances" (1979).
template <typename T>
struct Moments {
  T count = 0;
  T mean = 0;
  T squares = 0;

  GO_INLINE void Merge(const Moments& other) {
    const T total = count + other.count;
    const T share = total > 0 ? other.count / total : 0;
    const T delta = other.mean - mean;
    // An infinite mean must stay so, as it does in a sum, and not turn into inf - inf.
    mean = delta * 0 == 0 ? mean + delta * share : mean + other.mean;
    squares += other.squares + delta * share * count * delta;
    count = total;
  }

  GO_INLINE T Variance(T correction) const {
    return squares / (count > correction ? count - correction : 0);
  }
};

// The greatest of some numbers, and the sum of their exponentials relative to it. The sum is
// rescaled as the maximum grows, following Milakov and Gimelshein, "Online normalizer calculation
// for softmax" (2018).
template <typename T>
struct ExpSum {
  T top = Identity<Maximum, T>();
  T sum = 0;

  // What to subtract before taking exponentials. Numbers that are all -inf must add 0 and not NaN,
  // since a finite one may yet come.
  GO_INLINE static T Shift(T greatest) { return greatest == Identity<Maximum, T>() ? 0 : greatest; }

  GO_INLINE void Merge(const ExpSum& other) {
    const bool rises = other.top > top;
    const T lesser = rises ? top : other.top;
    top = Maximum::Apply(top, other.top);
    const T scale = Exp::Apply(lesser - Shift(top));
    sum = rises ? sum * scale + other.sum : other.sum * scale + sum;
  }

  GO_INLINE T Result(int result) const { return result == 0 ? top : sum + top * 0; }
};

}  // namespace graphopt::ops

#endif  // GRAPHOPT_SCALAR_OPS_H_
