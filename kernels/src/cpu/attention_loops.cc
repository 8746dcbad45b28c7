#include "kernels/internal/cpu/attention_loops.h"

#include <limits>

#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

// For vectors of `Bytes`.
template <typename Real, int Bytes>
struct Bodies {
  static constexpr int kLanes = Bytes / sizeof(Real);
  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef Real Vector __attribute__((vector_size(Bytes), aligned(sizeof(Real))));

  GO_INLINE static const Vector* Vectors(const Real* data) {
    return reinterpret_cast<const Vector*>(data);
  }

  template <int Rows, int Count>
  GO_INLINE static void MultiplyTile(const TileProduct<Real>& product, int64_t row,
                                     int64_t column) {
    const auto [row_stride, column_stride] = product.a_grid;
    const int64_t b_stride = product.b_stride;
    const Real* a = product.a + row * row_stride;
    const Real* b = product.b + column;
    Vector sums[Rows][Count] = {};
#pragma GCC unroll 4
    for (int64_t left = product.k; left > 0; --left, a += column_stride, b += b_stride) {
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) sums[r][i] += a[r * row_stride] * Vectors(b)[i];
      }
    }
    const int64_t stride = product.result_stride;
    const bool accumulates = product.accumulates;
    Real* const corner = product.result + row * stride + column;
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vector* out = reinterpret_cast<Vector*>(corner + r * stride);
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) out[i] = accumulates ? out[i] + sums[r][i] : sums[r][i];
    }
  }

  // Goes down each strip of columns, so that its part of b stays in the first cache.
  template <int Rows, int Count>
  GO_INLINE static void MultiplyStrips(const TileProduct<Real>& product, int64_t first, int64_t end,
                                       int64_t column) {
    constexpr int64_t kColumns = int64_t{Count} * kLanes;
    for (; column + kColumns <= product.n; column += kColumns) {
      for (int64_t row = first; row < end; row += Rows)
        MultiplyTile<Rows, Count>(product, row, column);
    }
    if constexpr (kColumns > kTileStep)
      MultiplyStrips<Rows, Count / 2>(product, first, end, column);
  }

  // Takes the rows from `first` on in bands, and gives the first that is left.
  template <int Rows, int Count>
  GO_INLINE static int64_t MultiplyBands(const TileProduct<Real>& product, int64_t first) {
    const int64_t end = first + (product.m - first) / Rows * Rows;
    if (end > first) MultiplyStrips<Rows, Count>(product, first, end, 0);
    return end;
  }

  // The sums take up to three quarters of the registers, of which AVX-512 has twice as many.
  GO_INLINE static void Multiply(const TileProduct<Real>& product) {
    constexpr int kCount = Bytes == 64 ? 4 : 2;
    int64_t row = MultiplyBands<6, kCount>(product, 0);
    row = MultiplyBands<4, kCount>(product, row);
    row = MultiplyBands<2, 4>(product, row);
    MultiplyBands<1, 8>(product, row);
  }

  // Merges the halves of `Size` bytes until one number is left.
  template <bool Largest, int Size>
  GO_INLINE static Real Fold(const void* data) {
    // NOLINTNEXTLINE(modernize-use-using): as above.
    typedef Real Half __attribute__((vector_size(Size / 2)));
    if constexpr (Size == 2 * sizeof(Real)) {
      Real pair[2];
      std::memcpy(pair, data, Size);
      return !Largest ? pair[0] + pair[1] : pair[0] > pair[1] ? pair[0] : pair[1];
    } else {
      Half low;
      Half high;
      std::memcpy(&low, data, Size / 2);
      std::memcpy(&high, static_cast<const std::byte*>(data) + Size / 2, Size / 2);
      const Half merged = !Largest ? low + high : low > high ? low : high;
      return Fold<Largest, Size / 2>(&merged);
    }
  }

  template <int Count>
  GO_INLINE static void Dots(const TileProduct<Real>& product, int64_t column) {
    const Real* const b = product.b + column * product.b_stride;
    for (int64_t row = 0; row < product.m; ++row) {
      const Real* const a = product.a + row * product.a_grid.row_stride;
      Vector sums[Count] = {};
      for (int64_t at = 0; at < product.k; at += kLanes) {
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i)
          sums[i] += *Vectors(a + at) * *Vectors(b + i * product.b_stride + at);
      }
      Real* const out = product.result + row * product.result_stride + column;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const Vector lanes = sums[i];
        const Real sum = Fold<false, Bytes>(&lanes);
        out[i] = product.accumulates ? out[i] + sum : sum;
      }
    }
  }

  GO_INLINE static void MultiplyByRows(const TileProduct<Real>& given) {
    constexpr int kCount = 8;
    const TileProduct<Real> product = given;
    int64_t column = 0;
    for (; column + kCount <= product.n; column += kCount) Dots<kCount>(product, column);
    for (; column < product.n; ++column) Dots<1>(product, column);
  }

  GO_INLINE static void BiasOfFlags(Real* __restrict bias, const uint8_t* flags, int64_t count) {
    for (int64_t i = 0; i < count; ++i) bias[i] = flags[i] != 0 ? 0 : kHidden;
  }

  GO_INLINE static bool IsHidden(const Real* step) {
    Vector visible = {};
    for (int i = 0; i < kTileStep / kLanes; ++i)
      visible = Vectors(step)[i] == kHidden ? visible : Vector{} + 1;
    return Fold<true, Bytes>(&visible) == 0;
  }

  GO_INLINE static Columns IncludeVisible(const Real* bias, int64_t count, Columns columns) {
    int64_t first = 0;
    while (first < columns.first && IsHidden(bias + first)) first += kTileStep;
    if (first == count) return columns;
    int64_t end = count;
    while (end > columns.end && IsHidden(bias + end - kTileStep)) end -= kTileStep;
    return {first, end};
  }

  GO_INLINE static Real Largest(const Real* row, int64_t count) {
    constexpr int kCount = kTileStep / kLanes;
    Vector tops[kCount];
    for (Vector& top : tops) top = Vector{} + kHidden;
    for (int64_t at = 0; at < count; at += kTileStep) {
      for (int i = 0; i < kCount; ++i)
        tops[i] = Vectors(row + at)[i] > tops[i] ? Vectors(row + at)[i] : tops[i];
    }
    return Fold<true, sizeof tops>(tops);
  }

  GO_INLINE static Real Exponentiate(Real* row, int64_t count, Real shift) {
    // Below this, the C library's vector form takes one lane at a time.
    constexpr Real kLeast = sizeof(Real) == 4 ? -87 : -708;
    constexpr int kCount = kTileStep / kLanes;
    Vector sums[kCount] = {};
    for (int64_t at = 0; at < count; at += kTileStep) {
      Vector* const step = reinterpret_cast<Vector*>(row + at);
      Vector powers[kCount];
      for (int i = 0; i < kCount; ++i) powers[i] = step[i] - shift;
      for (int i = 0; i < kCount; ++i) step[i] = powers[i] < kLeast ? Vector{} : powers[i];
#pragma GCC unroll 1
      for (int i = 0; i < kTileStep; ++i) row[at + i] = ops::Exp::Apply(row[at + i]);
      for (int i = 0; i < kCount; ++i) {
        step[i] = powers[i] < kLeast ? Vector{} : step[i];
        sums[i] += step[i];
      }
    }
    return Fold<false, sizeof sums>(sums);
  }

  GO_INLINE static void Draw(Real* factors, int64_t count, const Draws& draws, Real kept) {
    const auto [counter, key, bits, bound] = draws;
    for (int64_t i = 0; i < count; ++i) {
      const auto position = static_cast<int64_t>(ops::Wrapping(counter) + i);
      factors[i] = (ops::RandomBits::Apply(position, key) & bits) < bound ? kept : 0;
    }
  }

  GO_INLINE static void Scale(Real* row, int64_t count, Real factor) {
    for (int64_t at = 0; at < count; at += kLanes) *reinterpret_cast<Vector*>(row + at) *= factor;
  }

  GO_INLINE static void Weigh(Real* row, int64_t count, Real shift, const Real* factors) {
    for (int64_t at = 0; at < count; at += kLanes)
      *reinterpret_cast<Vector*>(row + at) = (*Vectors(row + at) - shift) * *Vectors(factors + at);
  }
};

template <auto Body, int Bytes>
decltype(Body) ForWidth() {
#ifdef __x86_64__
  if constexpr (Bytes == 64) return Targets<Body>::Avx512;
  if constexpr (Bytes == 32) return Targets<Body>::Avx2;
#endif
  if constexpr (Bytes == 16) return Targets<Body>::Baseline;
}

template <typename Real, int Bytes>
AttentionLoops<Real> LoopsOfWidth() {
  using B = Bodies<Real, Bytes>;
  return {ForWidth<B::Multiply, Bytes>(),    ForWidth<B::MultiplyByRows, Bytes>(),
          ForWidth<B::BiasOfFlags, Bytes>(), ForWidth<B::IncludeVisible, Bytes>(),
          ForWidth<B::Largest, Bytes>(),     ForWidth<B::Exponentiate, Bytes>(),
          ForWidth<B::Draw, Bytes>(),        ForWidth<B::Scale, Bytes>(),
          ForWidth<B::Weigh, Bytes>()};
}

}  // namespace

template <typename Real>
AttentionLoops<Real> FindAttentionLoops([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return LoopsOfWidth<Real, 64>();
  if (isa == Isa::kAvx2) return LoopsOfWidth<Real, 32>();
#endif
  return LoopsOfWidth<Real, 16>();
}

template AttentionLoops<float> FindAttentionLoops(Isa isa);
template AttentionLoops<double> FindAttentionLoops(Isa isa);

}  // namespace graphopt::cpu
