// Reducers, and how threads and blocks combine theirs. The order of merging is fixed, so results
// do not depend on which block runs when.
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

// A reducer as 32-bit words, which is what shuffles and scratch memory take.
template <typename R>
using Packed = Vec<U32, sizeof(R) / 4>;

// Every thread of the block must call this. Each gets the merge of its `Group` neighbours.
template <int Group, typename R>
GO_INLINE R MergeGroup(R mine) {
  GO_UNROLL
  for (int mask = 1; mask < Group && mask < kWarpThreads; mask *= 2) {
    Packed<R> words = BitCast<Packed<R>>(mine);
    GO_UNROLL
    for (U32& word : words.lanes) word = ShuffleXor(word, mask);
    // Both partners merge in the same order, and so agree to the last bit.
    const bool first = (ThreadIndex() & mask) == 0;
    const R other = BitCast<R>(words);
    R merged = first ? mine : other;
    merged.Merge(first ? other : mine);
    mine = merged;
  }
  if constexpr (Group > kWarpThreads) {
    R* by_warp = reinterpret_cast<R*>(SharedMemory());
    if (ThreadIndex() % kWarpThreads == 0) by_warp[ThreadIndex() / kWarpThreads] = mine;
    Barrier();
    by_warp += ThreadIndex() / Group * (Group / kWarpThreads);
    mine = by_warp[0];
    GO_UNROLL
    for (int warp = 1; warp < Group / kWarpThreads; ++warp) mine.Merge(by_warp[warp]);
    Barrier();
  }
  return mine;
}

// Where the blocks that share a result meet. The counters are 0 before and after every launch.
struct Meeting {
  char* partials;
  U32* counters;
  int site;

  template <typename R>
  GO_INLINE void Leave(I64 index, const R& partial) const {
    Scatter<sizeof(R) / 4>(reinterpret_cast<U32*>(partials + index * sizeof(R)), 1,
                           BitCast<Packed<R>>(partial), site);
    Fence();
  }

  template <typename R>
  GO_INLINE R Collect(I64 index) const {
    Packed<R> words;
    GO_UNROLL
    for (unsigned i = 0; i < sizeof(R) / 4; ++i) {
      words.lanes[i] =
          ReadCoherent(reinterpret_cast<const U32*>(partials + index * sizeof(R)) + i, site);
    }
    return BitCast<R>(words);
  }

  // Every thread of the block must call this, after Leave(). It is true in just one block of
  // `count`, which may then Collect() what all of them left.
  GO_INLINE bool IsLast(I64 counter, unsigned count) const {
    U32* arrived = reinterpret_cast<U32*>(SharedMemory());
    Barrier();
    if (ThreadIndex() == 0) {
      Fence();
      *arrived = CountArrival(counters + counter, count - 1, site);
      Fence();
    }
    Barrier();
    const bool last = *arrived == count - 1;
    Barrier();
    return last;
  }
};

// `total` is this block's part, number `piece` of `Pieces`, of result number `result`. One thread
// of one block calls `finish` with the merge of all parts.
template <int Pieces, typename R, typename Finish>
GO_INLINE void MergeBlocks(R total, I64 result, unsigned piece, const Meeting& meeting,
                           Finish finish) {
  if constexpr (Pieces > 1) {
    if (ThreadIndex() == 0) meeting.Leave(result * Pieces + piece, total);
    if (!meeting.IsLast(result, Pieces)) return;
    total = R();
    for (unsigned i = ThreadIndex(); i < Pieces; i += kBlockThreads)
      total.Merge(meeting.Collect<R>(result * Pieces + i));
    total = MergeGroup<kBlockThreads>(total);
  }
  if (ThreadIndex() == 0) finish(total);
}

// Finishes a reduction over everything that the kernel visits.
template <int Blocks, typename R, typename Finish>
GO_INLINE void FinishAll(const R& mine, const Meeting& meeting, Finish finish) {
  MergeBlocks<Blocks>(MergeGroup<kBlockThreads>(mine), 0, BlockIndex(), meeting, finish);
}

}  // namespace graphopt::ops
