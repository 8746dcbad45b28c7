// The launches of sorts, scans and puts. Each element of a result has one writer, and no block
// waits for another, so nothing is atomic. All reads of one buffer share a site.
//
// A number is a literal or comes with the launch. One whose name starts with `by` is then a
// Divisor.
namespace graphopt::ops {

GO_INLINE I64 ValueOf(I64 literal) { return literal; }
GO_INLINE I64 ValueOf(const Divisor<U64>& divisor) { return divisor.value; }

// All threads of a block go round together, so the body may have barriers. It must check the item.
template <typename Body>
GO_INLINE void ForEachItem(I64 items, I64 blocks, Body body) {
  for (I64 first = I64{BlockIndex()} * kBlockThreads; first < items;
       first += blocks * kBlockThreads) {
    body(first + ThreadIndex());
  }
}

// How many of 0 to count - 1 come before, given that all those that do are at the start.
template <typename ComesBefore>
GO_INLINE I64 CountBefore(I64 count, ComesBefore comes_before) {
  I64 low = 0;
  for (I64 high = count; low < high;) {
    const I64 middle = (low + high) / 2;
    if (comes_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Orders each `run` of neighbours in a row, a power of two to which `by_padded` rounds the row up.
// An element goes after those that it counts.
template <bool Descending, typename T, typename By>
GO_INLINE void SortRuns(const T* values, I64* order, I64 rows, I64 columns, int run, By by_padded,
                        I64 blocks) {
  const int own = ThreadIndex() & (run - 1);
  I64* keys = reinterpret_cast<I64*>(SharedMemory()) + (ThreadIndex() - own);
  ForEachItem(rows * ValueOf(by_padded), blocks, [&](I64 item) {
    const I64 row = item / by_padded;
    const I64 column = item % by_padded;
    const bool active = row < rows && column < columns;
    const I64 key =
        active ? SortKey(ReadGlobal(values + row * columns + column, 0), Descending) : 0;
    keys[own] = key;
    Barrier();
    if (active) {
      const I64 start = column - own;
      const int count = columns - start < run ? columns - start : run;
      int rank = 0;
      for (int i = 0; i < count; ++i) rank += keys[i] < key || (keys[i] == key && i < own) ? 1 : 0;
      WriteGlobal(order + row * columns + start + rank, column, 1);
    }
    Barrier();
  });
}

// Merges each `Ways` ordered runs into one. An element searches the other runs for its place. Both
// `Ways` and `run` are powers of two.
template <bool Descending, int Ways, typename T, typename By>
GO_INLINE void MergeRuns(const T* values, const I64* order, I64* merged, I64 rows, I64 run,
                         By by_columns, I64 blocks) {
  const I64 columns = ValueOf(by_columns);
  ForEachItem(rows * columns, blocks, [&](I64 item) {
    if (item >= rows * columns) return;
    const I64 place = item % by_columns;
    const I64 row = item - place;
    const auto key_of = [&](I64 column) {
      return SortKey(ReadGlobal(values + row + column, 0), Descending);
    };
    const I64 column = ReadGlobal(order + item, 1);
    const I64 key = key_of(column);
    const I64 first = place & -(run * Ways);
    I64 rank = place & (run - 1);
    for (I64 start = first; start < first + run * Ways && start < columns; start += run) {
      if (start == (place & -run)) continue;
      rank += CountBefore(columns - start < run ? columns - start : run, [&](I64 i) {
        const I64 other = key_of(ReadGlobal(order + row + start + i, 1));
        return other < key || (other == key && start < place);
      });
    }
    WriteGlobal(merged + row + first + rank, column, 2);
  });
}

// `order` is the stable argsort of `index`, so a row's updates are neighbours in it, in turn, and
// the `by_threads` threads of the first of them apply all. One update needs no order.
template <typename Op, typename T, typename ByOuter, typename ByThreads>
GO_INLINE void PutRows(const I64* index, const T* values, const I64* order, T* result, I64 rows,
                       I64 columns, I64 updates, ByOuter by_outer, ByThreads by_threads,
                       I64 blocks) {
  const I64 outers = ValueOf(by_outer);
  const I64 threads = ValueOf(by_threads);
  ForEachItem(updates * outers * threads, blocks, [&](I64 item) {
    const I64 first = item / by_threads / by_outer;
    const I64 outer = item / by_threads % by_outer;
    if (first >= updates) return;
    const auto update = [&](I64 i) { return updates == 1 ? 0 : ReadGlobal(order + i, 0); };
    const auto target = [&](I64 i) { return ReadGlobal(index + update(i), 1); };
    const I64 row = target(first);
    if (row < 0 || row >= rows || (first > 0 && target(first - 1) == row)) return;
    I64 end = first + 1;
    while (end < updates && target(end) == row) ++end;
    for (I64 column = item % by_threads; column < columns; column += threads) {
      T* const place = result + (outer * rows + row) * columns + column;
      T total = kSame<Op, Second> ? T{} : ReadGlobal(place, 2);
      for (I64 i = first; i < end; ++i) {
        total = Op::Apply(total,
                          ReadGlobal(values + (update(i) * outers + outer) * columns + column, 3));
      }
      WriteGlobal(place, total, 4);
    }
  });
}

// A row is cut into `by_pieces` pieces of `threads` threads, a power of two, each with `Lanes`
// neighbouring elements. With `Totals`, this writes each piece's total to `totals`. Without, it
// scans each piece, starting from the scanned totals of those before it. `values` and `result` may
// be the same.
template <typename Op, bool Totals, int Lanes, typename T, typename Wide, typename By>
GO_INLINE void ScanPieces(const T* values, Wide* totals, T* result, I64 rows, I64 columns,
                          int threads, By by_pieces, I64 blocks) {
  const int own = ThreadIndex() & (threads - 1);
  Wide* so_far = reinterpret_cast<Wide*>(SharedMemory()) + ThreadIndex();
  ForEachItem(rows * ValueOf(by_pieces) * threads, blocks, [&](I64 item) {
    const I64 piece = item >> FloorLog2(threads);
    const I64 row = piece / by_pieces;
    const I64 pieces_before = piece % by_pieces;
    const I64 column = (pieces_before * threads + own) * Lanes;
    Wide lanes[Lanes];
    Wide total = Identity<Op, Wide>();
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      if (row < rows && column + i < columns)
        total = Op::Apply(total, Wide{ReadGlobal(values + row * columns + column + i, 0)});
      lanes[i] = total;
    }
    // Hillis and Steele, "Data parallel algorithms" (1986).
    *so_far = total;
    for (int distance = 1; distance < threads; distance *= 2) {
      Barrier();
      if (own >= distance) total = Op::Apply(so_far[-distance], total);
      Barrier();
      *so_far = total;
    }
    if constexpr (Totals) {
      if (row < rows && own == threads - 1) WriteGlobal(totals + piece, total, 1);
    } else {
      Barrier();
      Wide before = own > 0 ? so_far[-1] : Identity<Op, Wide>();
      Barrier();
      if (row >= rows) return;
      if (pieces_before > 0) before = Op::Apply(ReadGlobal(totals + piece - 1, 1), before);
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) {
        if (column + i < columns)
          WriteGlobal(result + row * columns + column + i,
                      static_cast<T>(Op::Apply(before, lanes[i])), 2);
      }
    }
  });
}

}  // namespace graphopt::ops
