// The plain loops: each does one primitive, for whatever no generated loop does.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "kernels/src/cpu/vectors.h"

#ifdef __clang__
// Under a sanitizer it vectorizes none of them, and would say so for each.
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

namespace graphopt::cpu {
namespace {

using ops::kIsNarrow;
using ops::kIsReal;
using ops::kSame;

// The current kLoopStep elements of each operand.
struct Runs {
  template <typename T>
  GO_INLINE T Get(int operand, int64_t i) const {
    return reinterpret_cast<const T*>(data[operand])[i];
  }

  const std::byte* data[3];
};

// A MapLoop whose elements are Expression::At(runs, i), from operands of Expression::kSizes.
template <typename Expression>
GO_INLINE void MapRuns(Operand* operands, int64_t rows, int64_t columns) {
  constexpr auto kSizes = Expression::kSizes;
  using Result = decltype(Expression::At({}, 0));
  for (int64_t row = 0; row < rows; ++row) {
    Runs runs{};
    std::array<int64_t, kSizes.size()> steps{};
    for (size_t i = 0; i < kSizes.size(); ++i) {
      runs.data[i] = operands[i + 1].data + row * operands[i + 1].row_step;
      steps[i] = operands[i + 1].uniform ? 0 : kLoopStep * kSizes[i];
    }
    auto* results = reinterpret_cast<Result*>(operands[0].data + row * operands[0].row_step);
    for (int64_t left = columns; left > 0; left -= kLoopStep, results += kLoopStep) {
#pragma omp simd
      for (int i = 0; i < kLoopStep; ++i) results[i] = Expression::At(runs, i);
      for (size_t i = 0; i < kSizes.size(); ++i) runs.data[i] += steps[i];
    }
  }
}

template <typename Op, typename T>
struct Single {
  static constexpr auto kSizes = [] {
    if constexpr (kSame<Op, ops::Select>) {
      return std::array<int64_t, 3>{1, sizeof(T), sizeof(T)};
    } else if constexpr (requires { Op::Apply(T{}); }) {
      return std::array<int64_t, 1>{sizeof(T)};
    } else {
      return std::array<int64_t, 2>{sizeof(T), sizeof(T)};
    }
  }();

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

MapLoop Conversion(DType from, DType to, Isa isa) {
  return WithType(from, [&]<typename From>(From) {
    return WithType(to, [&]<typename To>(To) -> MapLoop {
      if constexpr (!IsConversion<From, To>()) {
        return nullptr;
      } else {
        return Map<ops::Convert<To>, From>(isa);
      }
    });
  });
}

// Neighbours often take neighbours, as the channels of a pixel and the rows of an embedding do.
template <typename T>
GO_INLINE bool TakeInOrder(T* out, const T* source, int64_t last, const ops::U64* indices) {
  const auto first = static_cast<int64_t>(indices[0]);
  if (first < 0 || first > last - (kLoopStep - 1) ||
      indices[kLoopStep - 1] != indices[0] + kLoopStep - 1)
    return false;
  ops::U64 gaps = 0;
#pragma omp simd reduction(| : gaps)
  for (ops::U64 i = 0; i < kLoopStep; ++i) gaps |= indices[i] - i - indices[0];
  if (gaps == 0) std::memcpy(out, source + first, kLoopStep * sizeof(T));
  return gaps == 0;
}

#ifdef __x86_64__
// Or anything within two vectors, as in resampling and flipping.
[[gnu::target("avx512f")]] inline bool TakeNearby(ops::U32* out, const ops::U32* source,
                                                  int64_t last, const ops::U64* indices) {
  using Longs = VectorOf<ops::U64, 64>;
  const auto first = static_cast<int64_t>(std::min(indices[0], indices[kLoopStep - 1]));
  if (first < 0 || first > last - (2 * kLoopStep - 1)) return false;
  const Longs low = (Longs)_mm512_loadu_si512(indices) - first;
  const Longs high = (Longs)_mm512_loadu_si512(indices + kLoopStep / 2) - first;
  if (_mm512_test_epi64_mask((__m512i)(low | high), _mm512_set1_epi64(-2 * kLoopStep)) != 0)
    return false;
  const __m512i evens =
      _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
  const __m512i places = _mm512_permutex2var_epi32((__m512i)low, evens, (__m512i)high);
  Write(out, _mm512_permutex2var_epi32(_mm512_loadu_si512(source + first), places,
                                       _mm512_loadu_si512(source + first + kLoopStep)));
  return true;
}
#endif

// The clamp also keeps the lanes past the end of a row, which may hold any index, in bounds.
template <typename T, int Bytes>
GO_INLINE void Take(Operand* operands, int64_t rows, int64_t columns) {
  const auto* source = reinterpret_cast<const T*>(operands[2].data);
  const int64_t last = *reinterpret_cast<const int64_t*>(operands[3].data);
  const int64_t step = operands[1].uniform ? 0 : kLoopStep;
  for (int64_t row = 0; row < rows; ++row) {
    auto* out = reinterpret_cast<T*>(operands[0].data + row * operands[0].row_step);
    const auto* indices =
        reinterpret_cast<const ops::U64*>(operands[1].data + row * operands[1].row_step);
    for (int64_t left = columns; left > 0; left -= kLoopStep, out += kLoopStep, indices += step) {
      if constexpr (Bytes == 64 && sizeof(T) == 4) {
        if (TakeNearby(out, source, last, indices)) continue;
      } else if (TakeInOrder(out, source, last, indices)) {
        continue;
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLoopStep; ++i) {
        const bool inside = indices[i] <= static_cast<ops::U64>(last);
        out[i] = source[__builtin_expect(inside, 1)
                            ? indices[i]
                            : ops::ClampIndex(static_cast<ops::I64>(indices[i]), last)];
      }
    }
  }
}

// Scalar, since the gather instructions are no faster, and on some processors far slower.
template <typename T>
void Lookup(Operand* operands, int64_t rows, int64_t columns) {
  const auto* table = reinterpret_cast<const T*>(operands[2].data);
  for (int64_t row = 0; row < rows; ++row) {
    auto* out = reinterpret_cast<T*>(operands[0].data + row * operands[0].row_step);
    const auto* codes =
        reinterpret_cast<const ops::U16*>(operands[1].data + row * operands[1].row_step);
#pragma GCC unroll 16
    for (int64_t i = 0; i < columns; ++i) out[i] = table[codes[i]];
  }
}

GO_INLINE void Indices(Operand result, int64_t first, int64_t row_stride, int64_t column_stride,
                       int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    auto* line = reinterpret_cast<int64_t*>(result.data + row * result.row_step);
    int64_t index = first + row * row_stride;
    for (int64_t column = 0; column < columns; ++column, index += column_stride)
      line[column] = index;
  }
}

}  // namespace

Isa BestIsa() {
#ifdef __x86_64__
  static const char* const limit = std::getenv("GRAPHOPT_CPU_ISA");
  const std::string_view most = limit == nullptr ? "" : limit;
  if (most == "baseline") return Isa::kBaseline;
  if (most != "avx2" && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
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
      return WithSize(result, [&]<typename T>(T) {
        return WithWidth(isa, []<int Bytes>(std::integral_constant<int, Bytes>) {
          return ForWidth<Take<T, Bytes>, Bytes>();
        });
      });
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

IndexLoop FindIndexLoop(Isa isa) { return ForIsa<Indices>(isa); }

}  // namespace graphopt::cpu
