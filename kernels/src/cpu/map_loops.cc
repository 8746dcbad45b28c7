// Loops that compute elements one by one.
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels/src/cpu/narrowing.h"

namespace graphopt::cpu {
namespace {

using ops::kIsNarrow;
using ops::kIsReal;
using ops::kSame;

template <typename Op, typename T>
struct Single {
  GO_INLINE static auto At(const Runs& in, int i) {
    if constexpr (kSame<Op, ops::Select>) {
      return Op::Apply(in.Get<ops::U8>(0, i), in.Get<T>(1, i), in.Get<T>(2, i));
    } else if constexpr (requires { Op::Apply(T{}); }) {
      return Op::Apply(in.Get<T>(0, i));
    } else {
      return Op::Apply(in.Get<T>(0, i), in.Get<T>(1, i));
    }
  }
};

template <typename Op, typename T>
MapLoop Map(Isa isa) {
  return ForIsa<MapRuns<Single<Op, T>>>(isa);
}

template <typename Op>
MapLoop Real(DType dtype, Isa isa) {
  return dtype == DType::kF32 ? Map<Op, ops::F32>(isa) : Map<Op, ops::F64>(isa);
}

template <typename Op>
MapLoop Numeric(DType dtype, Isa isa) {
  return dtype == DType::kI64 ? Map<Op, ops::I64>(isa) : Real<Op>(dtype, isa);
}

template <typename Op>
MapLoop Integer(DType dtype, Isa isa) {
  return dtype == DType::kI64 ? Map<Op, ops::I64>(isa) : Map<Op, ops::U8>(isa);
}

// The pairs that Primitive::kConvert lists.
template <typename From, typename To>
constexpr bool IsConversion() {
  if (kIsNarrow<From> || kIsNarrow<To>) return kSame<From, ops::F32> || kSame<To, ops::F32>;
  if (kIsReal<From>) return sizeof(To) >= 4 && !kSame<To, ops::U32>;
  return kIsReal<To> ? sizeof(From) == 8 : kSame<From, ops::I64> || kSame<To, ops::I64>;
}

#ifdef __x86_64__
// The compiler does not derive these two instructions. NaNs get the payloads that Format gives.
[[gnu::target("avx2,f16c")]] void WidenHalves(void* out, const Operands& in, int64_t count) {
  const __m256 sign = _mm256_set1_ps(-0.0F);
  const __m256 nan = _mm256_set1_ps(ops::BitCast<float>(ops::kNaNBits));
  for (int64_t i = 0; i < count; i += 8) {
    const __m256 wide =
        _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in[0].data + 2 * i)));
    _mm256_storeu_ps(static_cast<float*>(out) + i,
                     _mm256_blendv_ps(wide, _mm256_or_ps(_mm256_and_ps(wide, sign), nan),
                                      _mm256_cmp_ps(wide, wide, _CMP_UNORD_Q)));
  }
}

[[gnu::target("avx2,f16c")]] void NarrowToHalves(void* out, const Operands& in, int64_t count) {
  const __m256 magnitude = _mm256_set1_ps(ops::BitCast<float>(ops::kMagnitudeMask));
  for (int64_t i = 0; i < count; i += 8) {
    const __m256 wide = _mm256_loadu_ps(reinterpret_cast<const float*>(in[0].data) + i);
    const __m256 payload = _mm256_and_ps(_mm256_cmp_ps(wide, wide, _CMP_UNORD_Q), magnitude);
    _mm_storeu_si128(static_cast<__m128i*>(out) + i / 8,
                     _mm256_cvtps_ph(_mm256_or_ps(wide, payload), _MM_FROUND_TO_NEAREST_INT));
  }
}
#endif

MapLoop Conversion(DType from, DType to, Isa isa) {
#ifdef __x86_64__
  if (isa != Isa::kBaseline && from == DType::kF16) return WidenHalves;
  if (isa != Isa::kBaseline && to == DType::kF16) return NarrowToHalves;
#endif
  return WithType(from, [&]<typename From>(From) {
    return WithType(to, [&]<typename To>(To) -> MapLoop {
      if constexpr (!IsConversion<From, To>()) {
        return nullptr;
      } else if constexpr (kIsNarrow<To>) {
        return NarrowingLoop<To, Single<ops::Bitcast<From>, From>>(isa);
      } else {
        return Map<ops::Convert<To>, From>(isa);
      }
    });
  });
}

// The clamp also keeps the lanes past the end of a short block, which may hold any index, in
// bounds.
template <typename T>
struct Take {
  GO_INLINE static T At(const Runs& in, int i) {
    return in.Get<T>(1, ops::ClampIndex(in.Get<ops::I64>(0, i), in.Get<ops::I64>(2, 0)));
  }
};

// Scalar, since the gather instructions are no faster, and on some processors far slower.
template <typename T>
void Lookup(void* out, const Operands& in, int64_t count) {
  const auto* codes = reinterpret_cast<const ops::U16*>(in[0].data);
  const auto* table = reinterpret_cast<const T*>(in[1].data);
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = table[codes[i]];
}

}  // namespace

Isa BestIsa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c"))
    return Isa::kAvx2;
#endif
  return Isa::kBaseline;
}

MapLoop FindMapLoop(Primitive primitive, DType operand, DType result, Isa isa) {
  switch (primitive) {
    case Primitive::kConvert: return Conversion(operand, result, isa);
    case Primitive::kBitcast:
      return WithSize(result, [&]<typename T>(T) { return Map<ops::Bitcast<T>, T>(isa); });
    case Primitive::kTake:
      return WithSize(result, [&]<typename T>(T) { return ForIsa<MapRuns<Take<T>>>(isa); });
    case Primitive::kSelect:
      return WithSize(result, [&]<typename T>(T) { return Map<ops::Select, T>(isa); });
#define GO_PRIMITIVE(name, types) \
  case Primitive::k##name: return types<ops::name>(operand, isa);
#include "kernels/internal/primitives.def"
#undef GO_PRIMITIVE
    default: return nullptr;
  }
}

MapLoop FindLookupLoop(DType result) {
  return WithSize(result, []<typename T>(T) -> MapLoop { return Lookup<T>; });
}

}  // namespace graphopt::cpu
