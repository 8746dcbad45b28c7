#include "kernels/internal/cpu/product_loops.h"

#include <algorithm>
#include <array>

#include "kernels/src/cpu/vectors.h"

namespace graphopt::cpu {
namespace {

// For vectors of `Bytes`. The sums take three quarters of the registers, of which AVX-512 has twice
// as many.
template <typename Real, int Bytes>
struct Tiles {
  using Vector = VectorOf<Real, Bytes>;
  static constexpr int kLanes = Bytes / sizeof(Real);
  static constexpr int kCount = Bytes == 64 ? 4 : 2;

  template <int Rows, int Count>
  GO_INLINE static void Tile(const TileProduct<Real>& product, int64_t row, int64_t column) {
    constexpr int kUnrolled = 4;
    const auto [row_stride, column_stride] = product.a_grid;
    const int64_t b_stride = product.b_stride;
    const Real* a = product.a + row * row_stride;
    const Real* b = static_cast<const Real*>(product.b) + column;
    const int64_t stride = product.result_stride;
    Real* const corner = product.result + row * stride + column;
    Vector sums[Rows][Count] = {};
    const auto step = [&] __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i)
          sums[r][i] += a[r * row_stride] * Read<Vector>(b + i * kLanes);
      }
      a += column_stride;
      b += b_stride;
    };
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Count; ++i)
      __builtin_prefetch(corner + i / Count * stride + i % Count * kLanes);
    int64_t left = product.k;
    for (Stripes& next : Rows == 6 && Count == kCount ? product.ahead : std::span<Stripes>()) {
      for (; next.rows > 0 && next.size_bytes / kLineBytes * kUnrolled < left - kUnrolled;
           --next.rows, next.data += next.step) {
        for (const std::byte *line = next.data, *end = line + next.size_bytes; line < end;
             line += kLineBytes, left -= kUnrolled) {
          __builtin_prefetch(line, 0, 2);
#pragma GCC unroll 4
          for (int i = 0; i < kUnrolled; ++i) step();
        }
      }
    }
#pragma GCC unroll 2
    for (; left > 0; --left) step();
    const bool accumulates = product.accumulates;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        Real* const out = corner + r * stride + i * kLanes;
        Write(out, accumulates ? Read<Vector>(out) + sums[r][i] : sums[r][i]);
      }
    }
  }

  // Goes down each strip of columns, so that its part of b stays in the first cache.
  template <int Count>
  GO_INLINE static void Strips(const TileProduct<Real>& product, int64_t column) {
    for (; column + int64_t{Count} * kLanes <= product.n; column += int64_t{Count} * kLanes) {
      int64_t row = 0;
      // Four rows twice keep more sums in flight than six and two do.
      for (; row + 6 <= product.m && row + 8 != product.m; row += 6)
        Tile<6, Count>(product, row, column);
      for (; row + 4 <= product.m; row += 4) Tile<4, Count>(product, row, column);
      for (; row + 2 <= product.m; row += 2) Tile<2, Count>(product, row, column);
      if (row < product.m) Tile<1, Count>(product, row, column);
    }
    if constexpr (Count * kLanes > kLoopStep || (Count > 1 && kLoopStep % (Count * kLanes) != 0))
      Strips<Count - 1>(product, column);
  }

  GO_INLINE static void Multiply(const TileProduct<Real>& given) {
    Strips<kCount>(TileProduct<Real>(given), 0);
  }
};

// The loops that read elements of T where they are stored.
template <typename Real, typename T, int Bytes>
struct Stored {
  using Vector = VectorOf<Real, Bytes>;
  static constexpr int kLanes = Bytes / sizeof(Real);
  static constexpr int kPerLine = kLineBytes / sizeof(T);
  static constexpr Real kFactor = kShrunk<T>;

  GO_INLINE static Vector WidenRest(const T* from, int64_t count) {
    std::array<T, kLanes> padded = {};
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) padded[i] = from[i];
    }
    return Widen<Vector>(padded.data());
  }

  // Each of `Count` rows of b fetches the one that takes its place next.
  template <int Rows, int Count>
  GO_INLINE static void Dots(const TileProduct<Real>& product, int64_t row, int64_t column) {
    const int64_t a_stride = product.a_grid.row_stride;
    const int64_t stride = product.b_stride;
    const Real* const a = product.a + row * a_stride;
    const T* const b = static_cast<const T*>(product.b) + column * stride;
    Vector sums[Rows][Count] = {};
    const auto add = [&](int64_t at, int i, const Vector& terms) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r][i] += Read<Vector>(a + r * a_stride + at) * terms;
    };
    int64_t at = 0;
    while (at + kPerLine <= product.k) {
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) __builtin_prefetch(b + (Count + i) * stride + at, 0, 2);
#pragma GCC unroll 4
      for (int part = 0; part < kPerLine / kLanes; ++part, at += kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) add(at, i, Widen<Vector>(b + i * stride + at));
      }
    }
    for (; at < product.k; at += kLanes) {
      const int64_t rest = product.k - at;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i)
        add(at, i,
            rest < kLanes ? WidenRest(b + i * stride + at, rest)
                          : Widen<Vector>(b + i * stride + at));
    }
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      Real* const out = product.result + (row + r) * product.result_stride + column;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const Real sum = Fold<false>(sums[r][i]) * kFactor;
        out[i] = product.accumulates ? out[i] + sum : sum;
      }
    }
  }

  GO_INLINE static void MultiplyByRows(const TileProduct<Real>& given) {
    constexpr int kCount = 4;
    constexpr int kRows = Bytes == 64 ? 4 : 2;
    const TileProduct<Real> product = given;
    int64_t column = 0;
    for (; column + kCount <= product.n; column += kCount) {
      int64_t row = 0;
      for (; row + kRows <= product.m; row += kRows) Dots<kRows, kCount>(product, row, column);
      for (; kRows > 2 && row + 2 <= product.m; row += 2) Dots<2, kCount>(product, row, column);
      if (row < product.m) Dots<1, kCount>(product, row, column);
    }
    for (; column < product.n; ++column) {
      for (int64_t row = 0; row < product.m; ++row) Dots<1, 1>(product, row, column);
    }
  }

  template <int Count>
  GO_INLINE static void AddRowsOfB(const TileProduct<Real>& product, int64_t first) {
    const int64_t stride = product.b_stride;
    const T* const b = static_cast<const T*>(product.b) + first * stride;
    const bool adds = product.accumulates || first > 0;
    for (int64_t at = 0; at < product.n; at += kLanes) {
      const int64_t rest = product.n - at;
      Vector terms[Count];
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        __builtin_prefetch(b + (Count + i) * stride + at, 0, 2);
        terms[i] = rest < kLanes ? WidenRest(b + i * stride + at, rest)
                                 : Widen<Vector>(b + i * stride + at);
      }
      for (int64_t row = 0; row < product.m; ++row) {
        const Real* const a = product.a + row * product.a_grid.row_stride + first;
        Real* const out = product.result + row * product.result_stride + at;
        Vector sum = a[0] * terms[0];
#pragma GCC unroll 8
        for (int i = 1; i < Count; ++i) sum += a[i] * terms[i];
        Write(out, adds ? Read<Vector>(out) + sum * kFactor : sum * kFactor);
      }
    }
  }

  GO_INLINE static void MultiplyInOrder(const TileProduct<Real>& given) {
    constexpr int kCount = 8;
    const TileProduct<Real> product = given;
    int64_t first = 0;
    for (; first + kCount <= product.k; first += kCount) AddRowsOfB<kCount>(product, first);
    for (; first < product.k; ++first) AddRowsOfB<1>(product, first);
  }

  template <int Pixels, int Count>
  GO_INLINE static void FilterTile(const Filter<Real>& filter, int64_t pixel, int64_t channel) {
    Vector sums[Pixels][Count] = {};
    const int64_t stride = filter.tap_stride;
    for (const auto& [first_pixel, weights] : filter.taps) {
      const T* const taps = static_cast<const T*>(first_pixel) + pixel * stride + channel;
#pragma GCC unroll 32
      for (int i = 0; i < Pixels * Count; ++i) {
        sums[i / Count][i % Count] += Read<Vector>(weights + channel + i % Count * kLanes) *
                                      Widen<Vector>(taps + i / Count * stride + i % Count * kLanes);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < Pixels * Count; ++i) {
      Write(
          filter.pixels + (pixel + i / Count) * filter.pixel_stride + channel + i % Count * kLanes,
          sums[i / Count][i % Count] * kFactor);
    }
  }

  // These two take the channels from `first` on, and leave the last few to narrower vectors.
  template <int Count>
  GO_INLINE static void FilterFrom(const Filter<Real>& filter, int64_t first) {
    const int64_t end = filter.channels - (filter.channels - first) % (int64_t{Count} * kLanes);
    int64_t pixel = 0;
    for (; pixel + 4 <= filter.count; pixel += 4) {
      for (int64_t at = first; at < end; at += int64_t{Count} * kLanes)
        FilterTile<4, Count>(filter, pixel, at);
    }
    for (; pixel < filter.count; ++pixel) {
      for (int64_t at = first; at < end; at += int64_t{Count} * kLanes)
        FilterTile<1, Count>(filter, pixel, at);
    }
    if (end == filter.channels) return;
    if constexpr (Count > 1) {
      FilterFrom<Count / 2>(filter, end);
    } else if constexpr (kLanes > 1) {
      Stored<Real, T, Bytes / 2>::template FilterFrom<1>(filter, end);
    }
  }

  template <int Count>
  GO_INLINE static void GradientFrom(const Filter<Real>& filter, int64_t first) {
    for (; first + int64_t{Count} * kLanes <= filter.channels; first += int64_t{Count} * kLanes) {
      for (const auto& [first_pixel, weights] : filter.taps) {
        Vector sums[Count] = {};
        const T* taps = static_cast<const T*>(first_pixel) + first;
        const Real* pixels = filter.pixels + first;
        for (int64_t left = filter.count; left > 0;
             --left, taps += filter.tap_stride, pixels += filter.pixel_stride) {
#pragma GCC unroll 4
          for (int i = 0; i < Count; ++i)
            sums[i] += Read<Vector>(pixels + i * kLanes) * Widen<Vector>(taps + i * kLanes);
        }
#pragma GCC unroll 4
        for (int i = 0; i < Count; ++i) {
          Real* const out = weights + first + i * kLanes;
          Write(out, Read<Vector>(out) + sums[i] * kFactor);
        }
      }
    }
    if constexpr (Count > 1) {
      GradientFrom<Count / 2>(filter, first);
    } else if constexpr (kLanes > 1) {
      Stored<Real, T, Bytes / 2>::template GradientFrom<1>(filter, first);
    }
  }

  GO_INLINE static void FilterAll(const Filter<Real>& given) {
    FilterFrom<Bytes == 64 ? 4 : 2>(Filter<Real>(given), 0);
  }
  GO_INLINE static void Gradient(const Filter<Real>& given) {
    GradientFrom<4>(Filter<Real>(given), 0);
  }

  template <bool ToBf16>
  GO_INLINE static void WidenAll(void* to, const void* from, int64_t count) {
    constexpr int64_t kSize = ToBf16 ? 2 : sizeof(Real);
    const auto converted = [](const Vector& wide) __attribute__((always_inline)) {
      if constexpr (ToBf16) {
        return __builtin_convertvector((VectorOf<ops::U32, Bytes>)(wide * kFactor) >> 16,
                                       VectorOf<ops::U16, Bytes / 2>);
      } else {
        return wide * kFactor;
      }
    };
    auto* const out = static_cast<std::byte*>(to);
    const T* const in = static_cast<const T*>(from);
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes)
      Write(out + at * kSize, converted(Widen<Vector>(in + at)));
    if (at == count) return;
    const auto rest = converted(WidenRest(in + at, count - at));
    std::memcpy(out + at * kSize, &rest, (count - at) * kSize);
  }
};

GO_INLINE void Interleave(void* to, const void* even, const void* odd, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    static_cast<ops::U32*>(to)[i] = static_cast<const ops::U16*>(even)[i] |
                                    ops::U32{static_cast<const ops::U16*>(odd)[i]} << 16;
}

template <typename Real, typename T>
ProductLoops<Real> LoopsOf(Isa isa) {
  return WithWidth(isa, []<int Bytes>(std::integral_constant<int, Bytes>) {
    using Own = Tiles<Real, Bytes>;
    using S = Stored<Real, T, Bytes>;
    ProductLoops<Real> loops{};
    loops.multiply = ForWidth<Own::Multiply, Bytes>();
    loops.panel = std::max<int64_t>(Own::kCount * Own::kLanes, kLoopStep);
    loops.multiply_by_rows = ForWidth<S::MultiplyByRows, Bytes>();
    loops.multiply_in_order = ForWidth<S::MultiplyInOrder, Bytes>();
    loops.widen = ForWidth<S::template WidenAll<false>, Bytes>();
    loops.interleave = ForWidth<Interleave, Bytes>();
    if constexpr (sizeof(T) == 1) {
      loops.widen_to_bf16 = ForWidth<S::template WidenAll<true>, Bytes>();
    } else {
      loops.filter = ForWidth<S::FilterAll, Bytes>();
      loops.filter_gradient = ForWidth<S::Gradient, Bytes>();
    }
    return loops;
  });
}

// With the smaller scale first, nothing overflows unless the result does.
template <bool Accumulates>
GO_INLINE void ScaleRows(const ScaledSums& work) {
  const float* const column_scales = work.column_scales;
  const int64_t n = work.n;
  for (int64_t i = 0; i < work.m; ++i) {
    const float* const sums = work.sums + i * work.stride;
    float* const result = work.result + i * work.stride;
    const float of_row = work.row_scales[i];
#pragma omp simd
    for (int64_t j = 0; j < n; ++j) {
      const float of_column = column_scales[j];
      const float smaller = of_row < of_column ? of_row : of_column;
      const float larger = of_row < of_column ? of_column : of_row;
      const float term = sums[j] * smaller * larger;
      result[j] = Accumulates ? result[j] + term : term;
    }
  }
}

GO_INLINE void ScaleSums(const ScaledSums& work) {
  work.accumulates ? ScaleRows<true>(work) : ScaleRows<false>(work);
}

}  // namespace

ScalingLoop FindScalingLoop(Isa isa) { return ForIsa<ScaleSums>(isa); }

bool HasProductLoops(DType stored) {
  return stored == DType::kF64 || stored == DType::kF32 || stored == DType::kBF16 ||
         stored == DType::kF16 || stored == DType::kE4M3FN || stored == DType::kE5M2;
}

template <>
ProductLoops<float> FindProductLoops(DType stored, Isa isa) {
  switch (stored) {
    case DType::kBF16: return LoopsOf<float, ops::BF16>(isa);
    case DType::kF16: return LoopsOf<float, ops::F16>(isa);
    case DType::kE4M3FN: return LoopsOf<float, ops::E4M3FN>(isa);
    case DType::kE5M2: return LoopsOf<float, ops::E5M2>(isa);
    default: return LoopsOf<float, float>(isa);
  }
}

template <>
ProductLoops<double> FindProductLoops(DType /*stored*/, Isa isa) {
  return LoopsOf<double, double>(isa);
}

}  // namespace graphopt::cpu
