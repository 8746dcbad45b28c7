// Loops that reduce many elements to one.
#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "kernels/src/cpu/vectors.h"

namespace graphopt::cpu {
namespace {

using ops::BitCast;

template <typename T>
using Wide = std::conditional_t<ops::kIsReal<T>, ops::F64, ops::I64>;

// kLoopStep sums side by side, so that every instruction set adds in the same order.
template <typename T, int Bytes>
struct Sums {
  using Lane = std::conditional_t<ops::kIsReal<T>, ops::F64, ops::U64>;
  using Vector = VectorOf<Lane, Bytes>;
  static constexpr int kLanes = Bytes / 8;
  static constexpr int kCount = kLoopStep / kLanes;

  // `term` takes a vector or a number, and the position of its first lane.
  template <typename F>
  GO_INLINE void Add(const T* elements, const F& term) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) vectors[i] += term(Widen<Vector>(elements + i * kLanes), i);
  }

  template <typename F>
  GO_INLINE static Lane Over(const Rows& in, const F& term) {
    Sums sums;
    Lane tails = 0;
    for (int64_t row = 0; row < in.rows; ++row) {
      const T* elements = in.Row<T>(row);
      int64_t i = 0;
      for (; i + kLoopStep <= in.columns; i += kLoopStep) sums.Add(elements + i, term);
      for (; i < in.columns; ++i) tails += term(static_cast<Lane>(elements[i]), 0);
    }
    if (in.columns < kLoopStep) return tails;
#pragma GCC unroll 8
    for (int half = kCount / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < half; ++i) sums.vectors[i] += sums.vectors[i + half];
    }
    return Fold<false>(sums.vectors[0]) + tails;
  }

  template <typename F>
  GO_INLINE static Sums Down(const Rows& in, int64_t column, const F& term) {
    Sums sums;
    for (int64_t row = 0; row < in.rows; ++row) sums.Add(in.Row<T>(row) + column, term);
    return sums;
  }

  Vector vectors[kCount] = {};
};

struct Itself {
  template <typename V>
  GO_INLINE V operator()(const V& value, int /*vector*/) const {
    return value;
  }
};

template <typename Mean>
struct SquaredDeviation {
  template <typename V>
  GO_INLINE V operator()(const V& value, int vector) const {
    if constexpr (ops::kIsReal<Mean>) {
      return (value - mean) * (value - mean);
    } else {
      return (value - mean.vectors[vector]) * (value - mean.vectors[vector]);
    }
  }

  const Mean& mean;
};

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

GO_INLINE float* FloatRow(const Operand& operand, int64_t row) {
  return reinterpret_cast<float*>(operand.data + row * operand.row_step);
}

template <int Side>
GO_INLINE void MaxAcross(Operand* operands, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t first = 0; first < columns; first += Side) {
      const float top = Extreme<ops::Maximum>(FloatRow(operands[1], row) + first, Side);
      float* out = FloatRow(operands[0], row) + first;
      for (int i = 0; i < Side; ++i) out[i] = top;
    }
  }
}

// Gives the extremes of kLoopStep columns.
template <typename Op, typename T>
GO_INLINE std::array<T, kLoopStep> ExtremesDown(const Rows& in, int64_t column) {
  std::array<T, kLoopStep> tops;
  std::memcpy(tops.data(), in.Row<T>(0) + column, sizeof tops);
  for (int64_t row = 1; row < in.rows; ++row) {
    const T* elements = in.Row<T>(row) + column;
#pragma omp simd
    for (int i = 0; i < kLoopStep; ++i) tops[i] = Op::Apply(tops[i], elements[i]);
  }
  return tops;
}

template <int Side>
GO_INLINE void MaxDown(Operand* operands, int64_t rows, int64_t columns) {
  const int64_t step = operands[1].row_step;
  for (int64_t first = 0; first < rows; first += Side) {
    for (int64_t column = 0; column < columns; column += kLoopStep) {
      const auto tops = ExtremesDown<ops::Maximum, float>(
          {operands[1].data + first * step, step, Side, columns}, column);
      for (int row = 0; row < Side; ++row) Write(FloatRow(operands[0], first + row) + column, tops);
    }
  }
}

template <int Side>
GO_INLINE void MaxOfSquare(Operand* operands, int64_t rows, int64_t columns) {
  MaxDown<Side>(operands, rows, columns);
  std::array<Operand, 2> in_place = {operands[0], operands[0]};
  MaxAcross<Side>(in_place.data(), rows, columns);
}

template <int Side>
MapLoop BlockMaxLoop(Primitive primitive, Isa isa) {
  if (primitive == Primitive::kMaxAcross) return ForIsa<MaxAcross<Side>>(isa);
  return primitive == Primitive::kMaxDown ? ForIsa<MaxDown<Side>>(isa)
                                          : ForIsa<MaxOfSquare<Side>>(isa);
}

// For Add, Maximum and Minimum.
template <typename Op, typename T, int Bytes>
struct Plain {
  GO_INLINE static Partial Reduce(const Rows& in) {
    if constexpr (ops::kSame<Op, ops::Add>) {
      return {in.rows * in.columns, BitCast<int64_t>(Sums<T, Bytes>::Over(in, Itself()))};
    } else {
      T top = *in.Row<T>(0);
      for (int64_t row = 0; row < in.rows; ++row)
        top = Op::Apply(top, Extreme<Op>(in.Row<T>(row), in.columns));
      return {in.rows * in.columns, BitCast<int64_t>(Wide<T>{top})};
    }
  }

  GO_INLINE static void AddColumns(void* data, double* /*squares*/, int64_t seen,
                                   const Rows& given) {
    const Rows in = given;
    for (int64_t column = 0; column < in.columns; column += kLoopStep) {
      Wide<T>* values = static_cast<Wide<T>*>(data) + column;
      if constexpr (ops::kSame<Op, ops::Add>) {
        using S = Sums<T, Bytes>;
        const S sums = S::Down(in, column, Itself());
#pragma GCC unroll 8
        for (int i = 0; i < S::kCount; ++i) {
          Wide<T>* place = values + i * S::kLanes;
          Write(place,
                seen == 0 ? sums.vectors[i] : sums.vectors[i] + Read<typename S::Vector>(place));
        }
      } else {
        const auto tops = ExtremesDown<Op, T>(in, column);
        for (int i = 0; seen == 0 && i < kLoopStep; ++i) values[i] = tops[i];
        for (int i = 0; seen > 0 && i < kLoopStep; ++i)
          values[i] = Op::Apply(values[i], Wide<T>{tops[i]});
      }
    }
  }

  GO_INLINE static void Merge(Partial& into, const Partial& other) {
    const Wide<T> merged = Op::Apply(BitCast<Wide<T>>(into.value), BitCast<Wide<T>>(other.value));
    into = {into.count + other.count, into.count == 0 ? other.value : BitCast<int64_t>(merged)};
  }

  static void Finish(const Partial& partial, int /*result*/, double /*correction*/, void* out) {
    *static_cast<T*>(out) = static_cast<T>(BitCast<Wide<T>>(partial.value));
  }
};

// Magnitudes are in the order of their bits, with NaNs last, so narrow ones need no widening.
template <typename T, int Bytes>
struct Amax : Plain<ops::Maximum, float, Bytes> {
  using Key = std::conditional_t<sizeof(T) == 4, ops::I32, ops::I16>;

  GO_INLINE static Key KeyOf(Key bits) { return bits & std::numeric_limits<Key>::max(); }
  GO_INLINE static double ValueOf(Key key) { return ops::Convert<float>::Apply(BitCast<T>(key)); }

  GO_INLINE static Partial Reduce(const Rows& in) {
    Key top = 0;
    for (int64_t row = 0; row < in.rows; ++row) {
      const Key* elements = in.Row<Key>(row);
#pragma GCC unroll 4
      for (int64_t i = 0; i < in.columns; ++i) top = std::max(top, KeyOf(elements[i]));
    }
    return {in.rows * in.columns, BitCast<int64_t>(ValueOf(top))};
  }

  GO_INLINE static void AddColumns(void* data, double* /*squares*/, int64_t seen,
                                   const Rows& given) {
    const Rows in = given;
    for (int64_t column = 0; column < in.columns; column += kLoopStep) {
      std::array<Key, kLoopStep> keys = {};
      for (int64_t row = 0; row < in.rows; ++row) {
        const Key* elements = in.Row<Key>(row) + column;
#pragma omp simd
        for (int i = 0; i < kLoopStep; ++i) keys[i] = std::max(keys[i], KeyOf(elements[i]));
      }
      int64_t* tops = static_cast<int64_t*>(data) + column;
      if (seen == 0) std::fill_n(tops, kLoopStep, 0);
#pragma omp simd
      for (int i = 0; i < kLoopStep; ++i)
        tops[i] = std::max(tops[i], BitCast<int64_t>(ValueOf(keys[i])));
    }
  }
};

// The elements are in the cache, so a second look at them is cheap.
template <typename T, int Bytes>
struct Variance {
  using S = Sums<T, Bytes>;

  GO_INLINE static ops::Moments<double> Unpack(const Partial& partial) {
    return {static_cast<double>(partial.count), BitCast<double>(partial.value), partial.squares};
  }

  GO_INLINE static Partial Reduce(const Rows& in) {
    const int64_t count = in.rows * in.columns;
    const double mean = S::Over(in, Itself()) / static_cast<double>(count);
    return {count, BitCast<int64_t>(mean), S::Over(in, SquaredDeviation<double>{mean})};
  }

  GO_INLINE static void AddColumns(void* data, double* __restrict squares, int64_t seen,
                                   const Rows& given) {
    const Rows in = given;
    auto* __restrict means = static_cast<double*>(data);
    const auto count = static_cast<double>(in.rows);
    if (seen == 0) {
      for (double* totals : {means, squares})
        std::fill_n(totals, RoundUp(in.columns, kLoopStep), 0);
    }
    for (int64_t column = 0; column < in.columns; column += kLoopStep) {
      S mean = S::Down(in, column, Itself());
      for (auto& vector : mean.vectors) vector /= count;
      const auto new_means = BitCast<std::array<double, kLoopStep>>(mean);
      const auto new_squares =
          BitCast<std::array<double, kLoopStep>>(S::Down(in, column, SquaredDeviation<S>{mean}));
      for (int i = 0; i < kLoopStep; ++i) {
        ops::Moments<double> moments{static_cast<double>(seen), means[column + i],
                                     squares[column + i]};
        moments.Merge({count, new_means[i], new_squares[i]});
        means[column + i] = moments.mean;
        squares[column + i] = moments.squares;
      }
    }
  }

  GO_INLINE static void Merge(Partial& into, const Partial& other) {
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
template <typename T, int Bytes>
struct Exponentials {
  using Vector = VectorOf<T, Bytes>;
  static constexpr int kLanes = Bytes / sizeof(T);

  GO_INLINE static ops::ExpSum<double> Unpack(const Partial& partial) {
    return {BitCast<double>(partial.value), partial.squares};
  }

  // A lane adds at most a block's share of terms of up to 1, so f32 is exact enough.
  GO_INLINE static Partial Reduce(const Rows& in) {
    const auto top =
        static_cast<T>(BitCast<double>(Plain<ops::Maximum, T, Bytes>::Reduce(in).value));
    const T shift = ops::ExpSum<T>::Shift(top);
    constexpr int kCount = 4;
    constexpr int kRun = kCount * kLanes;
    Vector sums[kCount] = {};
    for (int64_t row = 0; row < in.rows; ++row) {
      const T* elements = in.Row<T>(row);
      int64_t at = 0;
      for (; at + kRun <= in.columns; at += kRun) {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i)
          sums[i] += ExpOfSmall(Read<Vector>(elements + at + i * kLanes) - shift);
      }
      for (; at < in.columns; at += kLanes) {
        std::array<T, kLanes> last;
        for (int i = 0; i < kLanes; ++i)
          last[i] = at + i < in.columns ? elements[at + i] : -std::numeric_limits<T>::infinity();
        sums[0] += ExpOfSmall(Read<Vector>(last.data()) - shift);
      }
    }
    return {in.rows * in.columns, BitCast<int64_t>(double{top}),
            Fold<false>(sums[0] + sums[1] + (sums[2] + sums[3]))};
  }

  GO_INLINE static void AddColumns(void* data, double* sums, int64_t seen, const Rows& in) {
    auto* tops = static_cast<double*>(data);
    for (int64_t column = 0; column < in.columns; column += kLoopStep) {
      auto shifts = ExtremesDown<ops::Maximum, T>(in, column);
      std::array<T, kLoopStep> scales;
      std::array<T, kLoopStep> terms;
      for (int i = 0; i < kLoopStep; ++i) {
        const T old = seen == 0 ? shifts[i] : static_cast<T>(tops[column + i]);
        tops[column + i] = shifts[i] = ops::Maximum::Apply(old, shifts[i]);
        shifts[i] = ops::ExpSum<T>::Shift(shifts[i]);
        scales[i] = old - shifts[i];
      }
      for (int i = 0; i < kLoopStep; i += kLanes) {
        Vector sum = {};
        for (int64_t row = 0; row < in.rows; ++row)
          sum += ExpOfSmall(Read<Vector>(in.Row<T>(row) + column + i) - Read<Vector>(&shifts[i]));
        Write(&terms[i], sum);
        Write(&scales[i], ExpOfSmall(Read<Vector>(&scales[i])));
      }
      for (int i = 0; i < kLoopStep; ++i)
        sums[column + i] = (seen == 0 ? 0 : sums[column + i] * scales[i]) + terms[i];
    }
  }

  GO_INLINE static void Merge(Partial& into, const Partial& other) {
    ops::ExpSum<double> total = Unpack(other);
    if (into.count > 0) total.Merge(Unpack(into));
    into = {into.count + other.count, BitCast<int64_t>(total.top), total.sum};
  }

  static void Finish(const Partial& partial, int result, double /*correction*/, void* out) {
    *static_cast<T*>(out) = static_cast<T>(Unpack(partial).Result(result));
  }
};

template <typename R>
GO_INLINE void AddAll(Partial& into, const Rows& in) {
  R::Merge(into, R::Reduce(in));
}

template <typename R>
GO_INLINE void AddRows(Partial* into, const Rows& given) {
  const Rows in = given;
  for (int64_t row = 0; row < in.rows; ++row)
    R::Merge(into[row], R::Reduce({in.data + row * in.step, 0, 1, in.columns}));
}

template <typename R, int Bytes>
ReduceLoops LoopsOf() {
  return {ForWidth<AddAll<R>, Bytes>(), ForWidth<AddRows<R>, Bytes>(),
          ForWidth<R::AddColumns, Bytes>(), ForWidth<R::Merge, 16>(), R::Finish};
}

template <typename T, int Bytes>
ReduceLoops LoopsFor(Reduction::Kind kind) {
  if constexpr (ops::kIsReal<T>) {
    if (kind == Reduction::Kind::kVariance) return LoopsOf<Variance<T, Bytes>, Bytes>();
    if (kind == Reduction::Kind::kExpSum) return LoopsOf<Exponentials<T, Bytes>, Bytes>();
  }
  if (kind == Reduction::Kind::kSum) return LoopsOf<Plain<ops::Add, T, Bytes>, Bytes>();
  return kind == Reduction::Kind::kMax ? LoopsOf<Plain<ops::Maximum, T, Bytes>, Bytes>()
                                       : LoopsOf<Plain<ops::Minimum, T, Bytes>, Bytes>();
}

}  // namespace

MapLoop FindBlockMaxLoop(Primitive primitive, int side, Isa isa) {
  return side == kBlockSides[0] ? BlockMaxLoop<kBlockSides[0]>(primitive, isa)
                                : BlockMaxLoop<kBlockSides[1]>(primitive, isa);
}

ReduceLoops FindAmaxLoops(DType dtype, Isa isa) {
  return WithWidth(isa, [&]<int Bytes>(std::integral_constant<int, Bytes>) {
    if (dtype == DType::kF32) return LoopsOf<Amax<ops::F32, Bytes>, Bytes>();
    return dtype == DType::kBF16 ? LoopsOf<Amax<ops::BF16, Bytes>, Bytes>()
                                 : LoopsOf<Amax<ops::F16, Bytes>, Bytes>();
  });
}

ReduceLoops FindReduceLoops(Reduction::Kind kind, DType dtype, Isa isa) {
  return WithWidth(isa, [&]<int Bytes>(std::integral_constant<int, Bytes>) {
    if (dtype == DType::kI64) return LoopsFor<ops::I64, Bytes>(kind);
    return dtype == DType::kF32 ? LoopsFor<ops::F32, Bytes>(kind) : LoopsFor<ops::F64, Bytes>(kind);
  });
}

}  // namespace graphopt::cpu
