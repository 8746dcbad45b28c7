// How threads and blocks combine their reducers. The order of merging is fixed, so results do not
// depend on which block runs when. As in schedules.cuh, a template argument repeats the count of
// its name, or is 0.
namespace graphopt::ops {

// A reducer as 32-bit words, which is what shuffles and scratch memory take.
template <typename R>
using Packed = Vec<U32, sizeof(R) / 4>;

// Every thread of the block must call this. Each gets the merge of its `group` neighbours.
template <unsigned Group, typename R>
GO_INLINE R MergeGroup(R mine, unsigned group = Group) {
  GO_UNROLL
  for (unsigned mask = 1; mask < kWarpThreads && (Group == 0 || mask < Group); mask *= 2) {
    if (Group == 0 && mask >= group) break;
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
  if constexpr (Group == 0 || Group > kWarpThreads) {
    if (group <= kWarpThreads) return mine;
    R* by_warp = reinterpret_cast<R*>(SharedMemory());
    if (ThreadIndex() % kWarpThreads == 0) by_warp[ThreadIndex() / kWarpThreads] = mine;
    Barrier();
    by_warp += (ThreadIndex() & -group) / kWarpThreads;
    mine = by_warp[0];
    GO_UNROLL
    for (unsigned warp = 1; warp < (Group == 0 ? kBlockThreads : Group) / kWarpThreads; ++warp) {
      if (warp < group / kWarpThreads) mine.Merge(by_warp[warp]);
    }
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

// `total` is this block's part, number `piece` of `pieces`, of result number `result`. One thread
// of one block calls `finish` with the merge of all parts.
template <U64 Pieces, typename R, typename Finish>
GO_INLINE void MergeBlocks(R total, I64 result, unsigned piece, unsigned pieces,
                           const Meeting& meeting, Finish finish) {
  if constexpr (Pieces != 1) {
    if (pieces > 1) {
      if (ThreadIndex() == 0) meeting.Leave(result * pieces + piece, total);
      if (!meeting.IsLast(result, pieces)) return;
      total = R();
      for (unsigned i = ThreadIndex(); i < pieces; i += kBlockThreads)
        total.Merge(meeting.Collect<R>(result * pieces + i));
      total = MergeGroup<kBlockThreads>(total);
    }
  }
  if (ThreadIndex() == 0) finish(total);
}

// Finishes a reduction over everything that the kernel visits.
template <U64 Blocks, typename R, typename Finish>
GO_INLINE void FinishAll(const R& mine, unsigned block, unsigned blocks, const Meeting& meeting,
                         Finish finish) {
  MergeBlocks<Blocks>(MergeGroup<kBlockThreads>(mine), 0, block, blocks, meeting, finish);
}

}  // namespace graphopt::ops
