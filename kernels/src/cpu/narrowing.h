// Loops that end in a narrow float. Those for FP8 on AVX2 are written out, since the compiler does
// not find the saturating packs, which carry signs and NaNs along for nothing.
#pragma once

#include "kernels/src/cpu/targets.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace graphopt::cpu {

#ifdef __x86_64__
// As Format<To>::Encode(), but with f32's bias still on, no sign, and far below 0 for NaN.
template <typename To>
[[gnu::target("avx2")]] GO_INLINE __m256i BiasedCodes(__m256 values) {
  using Format = ops::Format<To>;
  const __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), values);
  const __m256 capped = _mm256_min_ps(_mm256_set1_ps(ops::BitCast<float>(Format::kCap)), magnitude);
  const __m256i exponent = _mm256_max_epi32(
      _mm256_and_si256(_mm256_castps_si256(capped), _mm256_set1_epi32(ops::kInfinityBits)),
      _mm256_set1_epi32(Format::kLeastNormal));
  const __m256i term = _mm256_add_epi32(exponent, _mm256_set1_epi32(Format::kDropped << 23));
  const __m256i sum = _mm256_castps_si256(_mm256_add_ps(capped, _mm256_castsi256_ps(term)));
  return _mm256_add_epi32(_mm256_sub_epi32(sum, term),
                          _mm256_srli_epi32(exponent, Format::kDropped));
}

template <typename To, typename Wide>
[[gnu::target("avx2")]] void MapToFp8(void* out, const Operands& operands, int64_t count) {
  using Format = ops::Format<To>;
  const __m256i bias = _mm256_set1_epi16(Format::kLeastNormal >> Format::kDropped);
  const __m256i nan = _mm256_set1_epi8(0x7F);
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  auto* results = static_cast<__m256i*>(out);
  for (Operands in = operands; count > 0; count -= kLoopStep) {
    alignas(32) float wide[kLoopStep];
    MapRuns<Wide>(wide, in, kLoopStep);
    for (Operand& operand : in) operand.data += operand.step;
    for (int first = 0; first < kLoopStep; first += 32) {
      __m256i codes[2];
      __m256i signs[2];
      for (int half = 0; half < 2; ++half) {
        const __m256 a = _mm256_load_ps(wide + first + 16 * half);
        const __m256 b = _mm256_load_ps(wide + first + 16 * half + 8);
        codes[half] =
            _mm256_subs_epi16(_mm256_packs_epi32(BiasedCodes<To>(a), BiasedCodes<To>(b)), bias);
        signs[half] = _mm256_packs_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b));
      }
      const __m256i bytes =
          _mm256_or_si256(_mm256_min_epu8(_mm256_packs_epi16(codes[0], codes[1]), nan),
                          _mm256_andnot_si256(nan, _mm256_packs_epi16(signs[0], signs[1])));
      _mm256_storeu_si256(results++, _mm256_permutevar8x32_epi32(bytes, order));
    }
  }
}
#endif

template <typename To, typename Wide>
struct Converted {
  GO_INLINE static To At(const Runs& in, int i) { return ops::Convert<To>::Apply(Wide::At(in, i)); }
};

// The loop that converts an f32 expression to `To`.
template <typename To, typename Wide>
MapLoop NarrowingLoop(Isa isa) {
#ifdef __x86_64__
  if constexpr (ops::kSame<To, ops::E4M3FN> || ops::kSame<To, ops::E5M2>) {
    if (isa == Isa::kAvx2) return MapToFp8<To, Wide>;
  }
#endif
  return ForIsa<MapRuns<Converted<To, Wide>>>(isa);
}

}  // namespace graphopt::cpu
