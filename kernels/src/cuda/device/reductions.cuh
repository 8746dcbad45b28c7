// Reducers: what a thread holds of a reduction while it goes on.
namespace graphopt::ops {

// For Add, Maximum and Minimum.
template <typename Op, typename T>
struct Fold {
  T value = Identity<Op, T>();

  template <int Lanes, int Given>
  GO_INLINE void Take(const Vec<T, Given>& values) {
    T local = values[0];
    GO_UNROLL
    for (int i = 1; i < Lanes; ++i) local = Apply<Op>(local, values[i]);
    value = Apply<Op>(value, local);
  }
  GO_INLINE void Merge(const Fold& other) { value = Apply<Op>(value, other.value); }
  GO_INLINE Vec<T> Result(int /*result*/, F64 /*correction*/) const { return {{value}}; }
};

// The moments are of the distances from `pivot`, one of the elements. A running mean of the
// elements themselves would be too coarse to move when they are large and close together.
template <typename T>
struct Spread {
  T pivot = 0;
  Moments<T> moments;

  template <int Lanes, int Given>
  GO_INLINE void Take(const Vec<T, Given>& values) {
    if (moments.count == 0) pivot = values[0] * 0 == 0 ? values[0] : 0;
    // Lanes is a power of two, so dividing first is exact, and the sum cannot overflow.
    Moments<T> local{Lanes, 0, 0};
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) local.mean += (values[i] - pivot) / Lanes;
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      const T deviation = values[i] - pivot - local.mean;
      local.squares += deviation * deviation;
    }
    moments.Merge(local);
  }

  GO_INLINE void Merge(Spread other) {
    if (moments.count == 0) pivot = other.pivot;
    other.moments.mean += other.pivot - pivot;
    moments.Merge(other.moments);
  }

  GO_INLINE Vec<T> Result(int result, F64 correction) const {
    return {{result == 0 ? moments.Variance(static_cast<T>(correction)) : pivot + moments.mean}};
  }
};

template <typename T>
struct ExpFold {
  ExpSum<T> total;

  // One rescaling serves the whole vector.
  template <int Lanes, int Given>
  GO_INLINE void Take(const Vec<T, Given>& values) {
    if constexpr (Lanes == 1) {
      total.Merge({values[0], 1});
    } else {
      T top = total.top;
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) top = Apply<Maximum>(top, values[i]);
      const T shift = ExpSum<T>::Shift(top);
      T local = 0;
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) local += Exp::Apply(values[i] - shift);
      total = {top, total.sum * Exp::Apply(total.top - shift) + local};
    }
  }
  GO_INLINE void Merge(const ExpFold& other) { total.Merge(other.total); }
  GO_INLINE Vec<T> Result(int result, F64 /*correction*/) const { return {{total.Result(result)}}; }
};

}  // namespace graphopt::ops
