// Loops that reduce many elements to one.
#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "kernels/src/cpu/targets.h"

namespace graphopt::cpu {
namespace {

using ops::BitCast;

template <typename T>
using Wide = std::conditional_t<ops::kIsReal<T>, ops::F64, ops::I64>;

// Adds term(0) to term(count - 1) in a fixed number of lanes, so that every instruction set adds
// in the same order.
template <typename Total, typename Term>
GO_INLINE Total SumInLanes(int64_t count, Term term) {
  constexpr int kLanes = 16;
  std::array<Total, kLanes> lanes{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = ops::Add::Apply(lanes[lane], term(i + lane));
  }
  Total total = 0;
  for (int lane = 0; i > 0 && lane < kLanes; ++lane) total = ops::Add::Apply(total, lanes[lane]);
  for (; i < count; ++i) total = ops::Add::Apply(total, term(i));
  return total;
}

// Signed integers in the same order as the floats, with NaNs beyond the infinities. Integer
// extremes vectorize, and float extremes that keep NaN do not. It is its own inverse.
template <typename Key>
GO_INLINE Key Ordered(Key bits) {
  return bits ^ ((bits >> (8 * sizeof(Key) - 1)) & std::numeric_limits<Key>::max());
}

template <typename Op, typename T>
GO_INLINE T Extreme(const T* elements, int64_t count) {
  using Key = std::conditional_t<sizeof(T) == 4, ops::I32, ops::I64>;
  const auto reorder = [](Key key) { return ops::kIsReal<T> ? Ordered(key) : key; };
  Key low = std::numeric_limits<Key>::max();
  Key high = std::numeric_limits<Key>::min();
  for (int64_t i = 0; i < count; ++i) {
    const Key key = reorder(BitCast<Key>(elements[i]));
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  return Op::Apply(BitCast<T>(reorder(low)), BitCast<T>(reorder(high)));
}

GO_INLINE void MaxAcross(void* out, const void* elements, int64_t rows, int64_t columns) {
  for (int64_t first = 0; first < rows * columns; first += kBlockSide) {
    const float top =
        Extreme<ops::Maximum>(static_cast<const float*>(elements) + first, kBlockSide);
    for (int i = 0; i < kBlockSide; ++i) static_cast<float*>(out)[first + i] = top;
  }
}

GO_INLINE void MaxDown(void* out, const void* elements, int64_t rows, int64_t columns) {
  for (int64_t first = 0; first < rows * columns; first += kBlockSide * columns) {
    const auto* __restrict in = static_cast<const float*>(elements) + first;
    std::array<float, kLoopStep> tops;
    for (int64_t i = 0; i < columns; ++i) tops[i] = in[i];
    for (int row = 1; row < kBlockSide; ++row) {
      for (int64_t i = 0; i < columns; ++i)
        tops[i] = ops::Maximum::Apply(tops[i], in[row * columns + i]);
    }
    for (int row = 0; row < kBlockSide; ++row) {
      for (int64_t i = 0; i < columns; ++i)
        static_cast<float*>(out)[first + row * columns + i] = tops[i];
    }
  }
}

// For Add, Maximum and Minimum.
template <typename Op, typename T>
struct Plain {
  GO_INLINE static Partial Reduce(const void* data, int64_t count) {
    const auto* elements = static_cast<const T*>(data);
    if constexpr (ops::kSame<Op, ops::Add>) {
      return {count, BitCast<int64_t>(SumInLanes<Wide<T>>(
                         count, [=](int64_t i) -> Wide<T> { return elements[i]; }))};
    } else {
      return {count, BitCast<int64_t>(Wide<T>{Extreme<Op>(elements, count)})};
    }
  }

  GO_INLINE static void AddRow(void* data, double* /*squares*/, int64_t rows, const void* row,
                               int64_t count) {
    auto* __restrict values = static_cast<Wide<T>*>(data);
    const auto* __restrict elements = static_cast<const T*>(row);
    // A sum starts from +0, whatever the sign of its first term.
    for (int64_t i = 0; rows == 0 && i < count; ++i)
      values[i] = ops::kSame<Op, ops::Add> ? 0 : elements[i];
    for (int64_t i = 0; i < count; ++i) values[i] = Op::Apply(values[i], Wide<T>{elements[i]});
  }

  static void Merge(Partial& into, const Partial& other) {
    const Wide<T> merged = Op::Apply(BitCast<Wide<T>>(into.value), BitCast<Wide<T>>(other.value));
    into = {into.count + other.count, into.count == 0 ? other.value : BitCast<int64_t>(merged)};
  }

  static void Finish(const Partial& partial, int /*result*/, double /*correction*/, void* out) {
    *static_cast<T*>(out) = static_cast<T>(BitCast<Wide<T>>(partial.value));
  }
};

// Magnitudes are in the order of their bits, with NaNs last, so narrow ones need no widening.
template <typename T>
struct Amax : Plain<ops::Maximum, float> {
  using Key = std::conditional_t<sizeof(T) == 4, ops::I32, ops::I16>;

  GO_INLINE static Key KeyOf(Key bits) { return bits & std::numeric_limits<Key>::max(); }
  GO_INLINE static double ValueOf(Key key) { return ops::Convert<float>::Apply(BitCast<T>(key)); }

  GO_INLINE static Partial Reduce(const void* data, int64_t count) {
    Key top = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const Key key = KeyOf(static_cast<const Key*>(data)[i]);
      top = key > top ? key : top;
    }
    return {count, BitCast<int64_t>(ValueOf(top))};
  }

  GO_INLINE static void AddRow(void* data, double* /*squares*/, int64_t rows, const void* row,
                               int64_t count) {
    auto* __restrict tops = static_cast<int64_t*>(data);
    const auto* __restrict elements = static_cast<const Key*>(row);
    for (int64_t i = 0; rows == 0 && i < count; ++i) tops[i] = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto bits = BitCast<int64_t>(ValueOf(KeyOf(elements[i])));
      tops[i] = bits > tops[i] ? bits : tops[i];
    }
  }
};

template <typename T>
struct Variance {
  static ops::Moments<double> Unpack(const Partial& partial) {
    return {static_cast<double>(partial.count), BitCast<double>(partial.value), partial.squares};
  }

  // The elements are in the cache, so a second look at them is cheap.
  GO_INLINE static Partial Reduce(const void* data, int64_t count) {
    const auto* elements = static_cast<const T*>(data);
    const double mean =
        SumInLanes<double>(count, [=](int64_t i) -> double { return elements[i]; }) /
        static_cast<double>(count);
    return {count, BitCast<int64_t>(mean), SumInLanes<double>(count, [=](int64_t i) {
              return (elements[i] - mean) * (elements[i] - mean);
            })};
  }

  GO_INLINE static void AddRow(void* data, double* __restrict squares, int64_t rows,
                               const void* row, int64_t count) {
    auto* __restrict means = static_cast<double*>(data);
    const auto* __restrict elements = static_cast<const T*>(row);
    for (int64_t i = 0; rows == 0 && i < count; ++i) means[i] = squares[i] = 0;
    for (int64_t i = 0; i < count; ++i) {
      ops::Moments<double> moments{static_cast<double>(rows), means[i], squares[i]};
      moments.Merge({1, elements[i], 0});
      means[i] = moments.mean;
      squares[i] = moments.squares;
    }
  }

  static void Merge(Partial& into, const Partial& other) {
    ops::Moments<double> moments = Unpack(into);
    moments.Merge(Unpack(other));
    into = {into.count + other.count, BitCast<int64_t>(moments.mean), moments.squares};
  }

  static void Finish(const Partial& partial, int result, double correction, void* out) {
    const ops::Moments<double> moments = Unpack(partial);
    *static_cast<T*>(out) =
        static_cast<T>(result == 0 ? moments.Variance(correction) : moments.mean);
  }
};

// A partial result holds the maximum as its value, and the sum as its squares.
template <typename T>
struct Exponentials {
  static ops::ExpSum<double> Unpack(const Partial& partial) {
    return {BitCast<double>(partial.value), partial.squares};
  }

  // The exponentials go in whole runs, as in a MapLoop, so that none depends on its place.
  GO_INLINE static Partial Reduce(const void* data, int64_t count) {
    constexpr int64_t kRun = 16;
    constexpr int64_t kChunk = 64 * kRun;
    const auto* elements = static_cast<const T*>(data);
    const T top = Extreme<ops::Maximum>(elements, count);
    const T shift = ops::ExpSum<T>::Shift(top);
    double sum = 0;
    alignas(kLineBytes) std::array<T, kChunk> terms;
    for (int64_t first = 0; first < count; first += kChunk) {
      const int64_t size = std::min(kChunk, count - first);
      std::fill_n(&terms[(size - 1) / kRun * kRun], kRun, T{0});
      for (int64_t i = 0; i < size; ++i) terms[i] = elements[first + i] - shift;
      for (int64_t run = 0; run < size; run += kRun) {
#pragma omp simd
        for (int64_t i = 0; i < kRun; ++i) terms[run + i] = ops::Exp::Apply(terms[run + i]);
      }
      sum += SumInLanes<double>(size, [&](int64_t i) -> double { return terms[i]; });
    }
    return {count, BitCast<int64_t>(double{top}), sum};
  }

  GO_INLINE static void AddRow(void* data, double* __restrict sums, int64_t rows, const void* row,
                               int64_t count) {
    auto* __restrict tops = static_cast<double*>(data);
    const auto* __restrict elements = static_cast<const T*>(row);
    for (int64_t i = 0; i < count; ++i) {
      ops::ExpSum<double> total{elements[i], 1};
      if (rows > 0) total.Merge({tops[i], sums[i]});
      tops[i] = total.top;
      sums[i] = total.sum;
    }
  }

  static void Merge(Partial& into, const Partial& other) {
    ops::ExpSum<double> total = Unpack(other);
    if (into.count > 0) total.Merge(Unpack(into));
    into = {into.count + other.count, BitCast<int64_t>(total.top), total.sum};
  }

  static void Finish(const Partial& partial, int result, double /*correction*/, void* out) {
    *static_cast<T*>(out) = static_cast<T>(Unpack(partial).Result(result));
  }
};

template <typename R>
ReduceLoops LoopsOf(Isa isa) {
  return {ForIsa<R::Reduce>(isa), ForIsa<R::AddRow>(isa), R::Merge, R::Finish};
}

template <typename T>
ReduceLoops LoopsFor(Reduction::Kind kind, Isa isa) {
  if constexpr (ops::kIsReal<T>) {
    if (kind == Reduction::Kind::kVariance) return LoopsOf<Variance<T>>(isa);
    if (kind == Reduction::Kind::kExpSum) return LoopsOf<Exponentials<T>>(isa);
  }
  if (kind == Reduction::Kind::kSum) return LoopsOf<Plain<ops::Add, T>>(isa);
  return kind == Reduction::Kind::kMax ? LoopsOf<Plain<ops::Maximum, T>>(isa)
                                       : LoopsOf<Plain<ops::Minimum, T>>(isa);
}

}  // namespace

BlockMaxLoop FindBlockMaxLoop(Primitive primitive, Isa isa) {
  return primitive == Primitive::kMaxDown ? ForIsa<MaxDown>(isa) : ForIsa<MaxAcross>(isa);
}

ReduceLoops FindAmaxLoops(DType dtype, Isa isa) {
  if (dtype == DType::kF32) return LoopsOf<Amax<ops::F32>>(isa);
  return dtype == DType::kBF16 ? LoopsOf<Amax<ops::BF16>>(isa) : LoopsOf<Amax<ops::F16>>(isa);
}

ReduceLoops FindReduceLoops(Reduction::Kind kind, DType dtype, Isa isa) {
  if (dtype == DType::kI64) return LoopsFor<ops::I64>(kind, isa);
  return dtype == DType::kF32 ? LoopsFor<ops::F32>(kind, isa) : LoopsFor<ops::F64>(kind, isa);
}

}  // namespace graphopt::cpu
