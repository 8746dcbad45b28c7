// Vectors for the loops that are written by hand. Only the loops' own files include this.
#pragma once

#include <limits>

#include "kernels/src/cpu/exp_terms.h"
#include "kernels/src/cpu/targets.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace graphopt::cpu {

template <typename T, int Bytes>
struct VectorType {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <typename T, int Bytes>
using VectorOf = typename VectorType<T, Bytes>::Type;

template <typename V>
GO_INLINE V Read(const void* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
template <typename V>
GO_INLINE void Write(void* to, const V& vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Merges the halves of a vector until one number is left. The largest passes over NaNs.
template <bool Largest, typename V>
GO_INLINE auto Fold(const V& vector) {
  using T = std::remove_cvref_t<decltype(vector[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return !Largest ? vector[0] + vector[1] : vector[0] > vector[1] ? vector[0] : vector[1];
  } else {
    using Half = VectorOf<T, sizeof(V) / 2>;
    const auto low = Read<Half>(&vector);
    const auto high = Read<Half>(reinterpret_cast<const std::byte*>(&vector) + sizeof(Half));
    return Fold<Largest, Half>(!Largest ? low + high : low > high ? low : high);
  }
}

// Widen() gives the values of a T divided by this, which saves a multiplication for each.
template <typename T>
inline constexpr int kShrunk = ops::kSame<T, ops::E4M3FN> ? 256 : 1;

template <typename T, typename V>
GO_INLINE void WidenEach(const T* from, V& to) {
  using Real = std::remove_cvref_t<decltype(to[0])>;
  for (size_t i = 0; i < sizeof(V) / sizeof(Real); ++i)
    to[i] = ops::Convert<Real>::Apply(from[i]) / kShrunk<T>;
}

#ifdef __x86_64__
// The bits of an FP8 value, moved to the places that they have in an f16. An e4m3fn's NaN carries
// into the exponent's spare bit.
template <typename T, typename Halves>
GO_INLINE void MakeHalves(Halves& signed_codes) {
  signed_codes <<= ops::kSame<T, ops::E5M2> ? 8 : 7;
  if constexpr (!ops::kSame<T, ops::E5M2>) signed_codes ^= (signed_codes + 0x80) & 0x4000;
}

// The compiler does not derive these instructions. It inlines the two once their callers have been.
template <typename T>
[[gnu::target("avx2,f16c")]] inline void WidenAtOnce(const T* from, VectorOf<float, 32>& to) {
  using Halves = VectorOf<ops::U16, 16>;
  if constexpr (ops::kSame<T, ops::BF16>) {
    to = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(Read<__m128i>(from)), 16));
  } else if constexpr (ops::kSame<T, ops::F16>) {
    to = _mm256_cvtph_ps(Read<__m128i>(from));
  } else {
    auto halves = (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
    MakeHalves<T>(halves);
    to = _mm256_cvtph_ps((__m128i)halves);
  }
}

template <typename T>
[[gnu::target("avx512f")]] inline void WidenAtOnce(const T* from, VectorOf<float, 64>& to) {
  using Halves = VectorOf<ops::U16, 32>;
  if constexpr (ops::kSame<T, ops::BF16>) {
    to = (__m512)((VectorOf<ops::U32, 64>)_mm512_maskz_cvtepu16_epi32(
                      0xFFFF, _mm256_loadu_si256((const __m256i*)from))
                  << 16);
  } else if constexpr (ops::kSame<T, ops::F16>) {
    to = _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256((const __m256i*)from));
  } else {
    auto halves = (Halves)_mm256_cvtepi8_epi16(Read<__m128i>(from));
    MakeHalves<T>(halves);
    to = _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)halves);
  }
}

[[gnu::target("avx2")]] inline void WidenAtOnce(const float* from, VectorOf<double, 32>& to) {
  to = _mm256_cvtps_pd(Read<__m128>(from));
}
[[gnu::target("avx512f")]] inline void WidenAtOnce(const float* from, VectorOf<double, 64>& to) {
  to = _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
}

template <typename B, typename C>
[[gnu::target("avx2,fma")]] inline void FmaAtOnce(VectorOf<float, 32>& a, const B& b, const C& c) {
  a = _mm256_fmadd_ps(a, b - __m256{}, c - __m256{});
}
template <typename B, typename C>
[[gnu::target("avx512f")]] inline void FmaAtOnce(VectorOf<float, 64>& a, const B& b, const C& c) {
  a = _mm512_fmadd_ps(a, b - __m512{}, c - __m512{});
}
#endif

// As many elements as V has lanes: of its own type, of f32 for f64, or of bf16, f16, e4m3fn or
// e5m2.
template <typename V, typename T>
GO_INLINE V Widen(const T* from) {
  V wide;
  if constexpr (sizeof(T) == sizeof wide[0]) {
    std::memcpy(&wide, from, sizeof wide);
  } else if constexpr (requires { WidenAtOnce(from, wide); }) {
    WidenAtOnce(from, wide);
  } else {
    WidenEach(from, wide);
  }
  return wide;
}

// With one rounding, where the instruction set can. `b` and `c` may be numbers.
template <typename V, typename B, typename C>
GO_INLINE V Fma(const V& a, const B& b, const C& c) {
  if constexpr (V sum = a; requires { FmaAtOnce(sum, sum, sum); }) {
    FmaAtOnce(sum, b, c);
    return sum;
  } else {
    return a * b + c;
  }
}

// For x up to 88, or NaN. What would be subnormal becomes 0.
template <typename V>
GO_INLINE V ExpOfSmall(const V& x) {
  if constexpr (sizeof x[0] == sizeof(double)) {
    V result;
    for (size_t i = 0; i < sizeof(V) / sizeof(double); ++i) result[i] = std::exp(x[i]);
    return result;
  } else {
    constexpr float kLeast = -87;
    const V clamped = x < kLeast ? V{} : x;
    const V shifted = Fma(clamped, kLog2E, kRounder);
    const V n = shifted - kRounder;
    const V r = Fma(n, -kLn2Low, Fma(n, -kLn2High, clamped));
    V sum = Fma(r, kExpTerms[0], kExpTerms[1]);
#pragma GCC unroll 8
    for (size_t i = 2; i < kExpTerms.size(); ++i) sum = Fma(sum, r, kExpTerms[i]);
    const V power = (V)((VectorOf<ops::U32, sizeof(V)>)shifted << 23);
    return x < kLeast ? V{} : Fma(Fma(sum, r, 1.0F), r, 1.0F) * power;
  }
}

}  // namespace graphopt::cpu
