// Compiles a function once for each instruction set. Only the loops' own files include this.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels/internal/cpu/loops.h"

#ifdef GRAPHOPT_HAVE_LIBMVEC
// glibc has vector forms of these, but announces them only under -ffast-math.
#define GO_VECTOR_FORM extern "C" __attribute__((simd("notinbranch")))
#define GO_VECTOR_FORMS(name)                   \
  GO_VECTOR_FORM float name##f(float) noexcept; \
  GO_VECTOR_FORM double name(double) noexcept
GO_VECTOR_FORMS(exp);
GO_VECTOR_FORMS(expm1);
GO_VECTOR_FORMS(log);
GO_VECTOR_FORMS(log1p);
GO_VECTOR_FORMS(log10);
GO_VECTOR_FORMS(sin);
GO_VECTOR_FORMS(cos);
GO_VECTOR_FORMS(tan);
GO_VECTOR_FORMS(asin);
GO_VECTOR_FORMS(acos);
GO_VECTOR_FORMS(atan);
GO_VECTOR_FORMS(sinh);
GO_VECTOR_FORMS(cosh);
GO_VECTOR_FORMS(tanh);
GO_VECTOR_FORMS(asinh);
GO_VECTOR_FORMS(acosh);
GO_VECTOR_FORMS(atanh);
GO_VECTOR_FORMS(erf);
GO_VECTOR_FORMS(erfc);
GO_VECTOR_FORM float atan2f(float, float) noexcept;
GO_VECTOR_FORM double atan2(double, double) noexcept;
// Scales are rounded to powers of two with these three, where the last bit matters. So f64 stays
// scalar, and f32 is rounded from the vector form for f64.
GO_VECTOR_FORM double WideExp2(double) noexcept asm("exp2") __attribute__((const));
GO_VECTOR_FORM double WideLog2(double) noexcept asm("log2") __attribute__((const));
GO_VECTOR_FORM double WidePow(double, double) noexcept asm("pow") __attribute__((const));
#undef GO_VECTOR_FORMS
#undef GO_VECTOR_FORM
#endif

#define GO_INLINE [[gnu::always_inline]] inline

namespace graphopt::ops {
// These hide the C library's. Its lgamma makes all threads write one global variable.
// NOLINTBEGIN(readability-identifier-naming)
GO_INLINE float lgammaf(float value) {
  int sign = 0;
  return lgammaf_r(value, &sign);
}
GO_INLINE double lgamma(double value) {
  int sign = 0;
  return lgamma_r(value, &sign);
}
#ifdef GRAPHOPT_HAVE_LIBMVEC
GO_INLINE float exp2f(float value) { return static_cast<float>(WideExp2(value)); }
GO_INLINE float log2f(float value) { return static_cast<float>(WideLog2(value)); }
GO_INLINE float powf(float base, float exponent) {
  return static_cast<float>(WidePow(base, exponent));
}
#endif
// NOLINTEND(readability-identifier-naming)
}  // namespace graphopt::ops

#include "kernels/src/scalar_ops.h"

namespace graphopt::cpu {

// `Body` must be GO_INLINE. It is then compiled anew inside each of these, and no code for a wider
// instruction set can leak into a function that other files share.
template <auto Body, typename = decltype(Body)>
struct Targets;

template <auto Body, typename R, typename... Params>
struct Targets<Body, R (*)(Params...)> {
  static R Baseline(Params... params) { return Body(params...); }
#ifdef __x86_64__
  [[gnu::target("avx2,fma,f16c")]] static R Avx2(Params... params) { return Body(params...); }
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")]] static R Avx512(Params... params) {
    return Body(params...);
  }
#endif
};

template <auto Body>
decltype(Body) ForIsa([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return Targets<Body>::Avx512;
  if (isa == Isa::kAvx2) return Targets<Body>::Avx2;
#endif
  return Targets<Body>::Baseline;
}

// For a body that is written for vectors of `Bytes`.
template <auto Body, int Bytes>
decltype(Body) ForWidth() {
#ifdef __x86_64__
  if constexpr (Bytes == 64) return Targets<Body>::Avx512;
  if constexpr (Bytes == 32) return Targets<Body>::Avx2;
#endif
  if constexpr (Bytes == 16) return Targets<Body>::Baseline;
}

// Calls `visit` with the bytes of a vector, as a constant.
template <typename F>
auto WithWidth([[maybe_unused]] Isa isa, const F& visit) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return visit(std::integral_constant<int, 64>());
  if (isa == Isa::kAvx2) return visit(std::integral_constant<int, 32>());
#endif
  return visit(std::integral_constant<int, 16>());
}

// Calls `visit` with a value of the type that holds `dtype`.
template <typename F>
auto WithType(DType dtype, const F& visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8: return visit(ops::U8{});
    case DType::kI8: return visit(ops::I8{});
    case DType::kI16: return visit(ops::I16{});
    case DType::kI32: return visit(ops::I32{});
    case DType::kI64: return visit(ops::I64{});
    case DType::kU16: return visit(ops::U16{});
    case DType::kU32: return visit(ops::U32{});
    case DType::kU64: return visit(ops::U64{});
    case DType::kF16: return visit(ops::F16{});
    case DType::kBF16: return visit(ops::BF16{});
    case DType::kF32: return visit(ops::F32{});
    case DType::kF64: return visit(ops::F64{});
    case DType::kE4M3FN: return visit(ops::E4M3FN{});
    case DType::kE5M2: return visit(ops::E5M2{});
    case DType::kE4M3FNUZ: return visit(ops::E4M3FNUZ{});
    case DType::kE5M2FNUZ: return visit(ops::E5M2FNUZ{});
    case DType::kE8M0: break;
  }
  return visit(ops::E8M0{});
}

// The same with the unsigned integer of that size.
template <typename F>
auto WithSize(DType dtype, const F& visit) {
  switch (SizeBytes(dtype)) {
    case 1: return visit(ops::U8{});
    case 2: return visit(ops::U16{});
    case 4: return visit(ops::U32{});
    default: return visit(ops::U64{});
  }
}

}  // namespace graphopt::cpu
