#include "kernels/internal/cpu/attention_loops.h"

#include <limits>

#include "kernels/src/cpu/vectors.h"

namespace graphopt::cpu {
namespace {

// For vectors of `Bytes`.
template <typename Real, int Bytes>
struct Bodies {
  static constexpr int kLanes = Bytes / sizeof(Real);
  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();
  using Vector = VectorOf<Real, Bytes>;

  GO_INLINE static void BiasOfFlags(Real* __restrict bias, const uint8_t* flags, int64_t count) {
    for (int64_t i = 0; i < count; ++i) bias[i] = flags[i] != 0 ? 0 : kHidden;
  }

  GO_INLINE static bool IsHidden(const Real* step) {
    Vector visible = {};
    for (int at = 0; at < kLoopStep; at += kLanes)
      visible = Read<Vector>(step + at) == kHidden ? visible : Vector{} + 1;
    return Fold<true>(visible) == 0;
  }

  GO_INLINE static Columns IncludeVisible(const Real* bias, int64_t count, Columns columns) {
    int64_t first = 0;
    while (first < columns.first && IsHidden(bias + first)) first += kLoopStep;
    if (first == count) return columns;
    int64_t end = count;
    while (end > columns.end && IsHidden(bias + end - kLoopStep)) end -= kLoopStep;
    return {first, end};
  }

  GO_INLINE static Real Largest(const Real* row, int64_t count) {
    Vector top = Vector{} + kHidden;
    for (int64_t at = 0; at < count; at += kLanes) {
      const auto scores = Read<Vector>(row + at);
      top = scores > top ? scores : top;
    }
    return Fold<true>(top);
  }

  GO_INLINE static Real Exponentiate(Real* row, int64_t count, Real shift) {
    Vector sum = {};
#pragma GCC unroll 2
    for (int64_t at = 0; at < count; at += kLanes) {
      const Vector weights = ExpOfSmall(Read<Vector>(row + at) - shift);
      Write(row + at, weights);
      sum += weights;
    }
    return Fold<false>(sum);
  }

  GO_INLINE static void Draw(Real* factors, int64_t count, const Draws& draws, Real kept) {
    const auto [counter, key, bits, bound] = draws;
    for (int64_t i = 0; i < count; ++i) {
      const auto position = static_cast<int64_t>(ops::Wrapping(counter) + i);
      factors[i] = (ops::RandomBits::Apply(position, key) & bits) < bound ? kept : 0;
    }
  }

  GO_INLINE static void Scale(Real* row, int64_t count, Real factor) {
    for (int64_t at = 0; at < count; at += kLanes) Write(row + at, Read<Vector>(row + at) * factor);
  }

  GO_INLINE static void Weigh(Real* row, int64_t count, Real shift, const Real* factors) {
    for (int64_t at = 0; at < count; at += kLanes)
      Write(row + at, (Read<Vector>(row + at) - shift) * Read<Vector>(factors + at));
  }
};

}  // namespace

template <typename Real>
AttentionLoops<Real> FindAttentionLoops(Isa isa) {
  return WithWidth(isa, []<int Bytes>(std::integral_constant<int, Bytes>) -> AttentionLoops<Real> {
    using B = Bodies<Real, Bytes>;
    return {ForWidth<B::BiasOfFlags, Bytes>(), ForWidth<B::IncludeVisible, Bytes>(),
            ForWidth<B::Largest, Bytes>(),     ForWidth<B::Exponentiate, Bytes>(),
            ForWidth<B::Draw, Bytes>(),        ForWidth<B::Scale, Bytes>(),
            ForWidth<B::Weigh, Bytes>()};
  });
}

template AttentionLoops<float> FindAttentionLoops(Isa isa);
template AttentionLoops<double> FindAttentionLoops(Isa isa);

}  // namespace graphopt::cpu
