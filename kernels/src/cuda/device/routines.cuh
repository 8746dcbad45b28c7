// The launches of sorts, scans and puts. Each element of a result has one writer, and no block
// waits for another, so nothing is atomic. All reads of one buffer share a site.
namespace graphopt::ops {

// All threads of a block go round together, so the body may have barriers. It must check the item.
template <I64 Items, int Blocks, typename Body>
GO_INLINE void ForEachItem(Body body) {
  for (I64 first = I64{BlockIndex()} * kBlockThreads; first < Items;
       first += I64{Blocks} * kBlockThreads) {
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

// Orders each run of `Run` neighbours in a row. An element goes after those that it counts.
template <bool Descending, I64 Rows, I64 Columns, int Run, int Blocks, typename T>
GO_INLINE void SortRuns(const T* values, I64* order) {
  constexpr I64 kPadded = (Columns + Run - 1) / Run * Run;
  const int own = ThreadIndex() % Run;
  I64* keys = reinterpret_cast<I64*>(SharedMemory()) + (ThreadIndex() - own);
  ForEachItem<Rows * kPadded, Blocks>([&](I64 item) {
    const I64 row = item / kPadded;
    const I64 column = item % kPadded;
    const bool active = row < Rows && column < Columns;
    const I64 key =
        active ? SortKey(ReadGlobal(values + row * Columns + column, 0), Descending) : 0;
    keys[own] = key;
    Barrier();
    if (active) {
      const I64 start = column - own;
      const int count = Columns - start < Run ? Columns - start : Run;
      int rank = 0;
      for (int i = 0; i < count; ++i) rank += keys[i] < key || (keys[i] == key && i < own) ? 1 : 0;
      WriteGlobal(order + row * Columns + start + rank, column, 1);
    }
    Barrier();
  });
}

// Merges each `Ways` ordered runs into one. An element searches the other runs for its place.
template <bool Descending, I64 Rows, I64 Columns, I64 Run, int Ways, int Blocks, typename T>
GO_INLINE void MergeRuns(const T* values, const I64* order, I64* merged) {
  ForEachItem<Rows * Columns, Blocks>([&](I64 item) {
    if (item >= Rows * Columns) return;
    const I64 place = item % Columns;
    const I64 row = item - place;
    const auto key_of = [&](I64 column) {
      return SortKey(ReadGlobal(values + row + column, 0), Descending);
    };
    const I64 column = ReadGlobal(order + item, 1);
    const I64 key = key_of(column);
    const I64 first = place - place % (Run * Ways);
    I64 rank = place % Run;
    for (I64 start = first; start < first + Run * Ways && start < Columns; start += Run) {
      if (start == place - place % Run) continue;
      rank += CountBefore(Columns - start < Run ? Columns - start : Run, [&](I64 i) {
        const I64 other = key_of(ReadGlobal(order + row + start + i, 1));
        return other < key || (other == key && start < place);
      });
    }
    WriteGlobal(merged + row + first + rank, column, 2);
  });
}

// `order` is the stable argsort of `index`, so a row's updates are neighbours in it, in turn, and
// the `RowThreads` threads of the first of them apply all. One update needs no order.
template <typename Op, I64 Outer, I64 Rows, I64 Columns, I64 Updates, I64 RowThreads, int Blocks,
          typename T>
GO_INLINE void PutRows(const I64* index, const T* values, const I64* order, T* result) {
  ForEachItem<Updates * Outer * RowThreads, Blocks>([&](I64 item) {
    const I64 first = item / RowThreads / Outer;
    const I64 outer = item / RowThreads % Outer;
    if (first >= Updates) return;
    const auto update = [&](I64 i) { return Updates == 1 ? 0 : ReadGlobal(order + i, 0); };
    const auto target = [&](I64 i) { return ReadGlobal(index + update(i), 1); };
    const I64 row = target(first);
    if (row < 0 || row >= Rows || (first > 0 && target(first - 1) == row)) return;
    I64 end = first + 1;
    while (end < Updates && target(end) == row) ++end;
    for (I64 column = item % RowThreads; column < Columns; column += RowThreads) {
      T* const place = result + (outer * Rows + row) * Columns + column;
      T total = kSame<Op, Second> ? T{} : ReadGlobal(place, 2);
      for (I64 i = first; i < end; ++i) {
        total = Op::Apply(total,
                          ReadGlobal(values + (update(i) * Outer + outer) * Columns + column, 3));
      }
      WriteGlobal(place, total, 4);
    }
  });
}

// A row is cut into pieces of `Threads` threads, each with `Lanes` neighbouring elements. With
// `Totals`, this writes each piece's total to `totals`. Without, it scans each piece, starting from
// the scanned totals of those before it. `values` and `result` may be the same.
template <typename Op, bool Totals, I64 Rows, I64 Columns, int Threads, int Lanes, int Blocks,
          typename T, typename Wide>
GO_INLINE void ScanPieces(const T* values, Wide* totals, T* result) {
  constexpr I64 kPieces = (Columns + Threads * Lanes - 1) / (Threads * Lanes);
  const int own = ThreadIndex() % Threads;
  Wide* so_far = reinterpret_cast<Wide*>(SharedMemory()) + ThreadIndex();
  ForEachItem<Rows * kPieces * Threads, Blocks>([&](I64 item) {
    const I64 piece = item / Threads;
    const I64 row = piece / kPieces;
    const I64 column = item % (kPieces * Threads) * Lanes;
    Wide lanes[Lanes];
    Wide total = Identity<Op, Wide>();
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) {
      if (row < Rows && column + i < Columns)
        total = Op::Apply(total, Wide{ReadGlobal(values + row * Columns + column + i, 0)});
      lanes[i] = total;
    }
    // Hillis and Steele, "Data parallel algorithms" (1986).
    *so_far = total;
    for (int distance = 1; distance < Threads; distance *= 2) {
      Barrier();
      if (own >= distance) total = Op::Apply(so_far[-distance], total);
      Barrier();
      *so_far = total;
    }
    if constexpr (Totals) {
      if (row < Rows && own == Threads - 1) WriteGlobal(totals + piece, total, 1);
    } else {
      Barrier();
      Wide before = own > 0 ? so_far[-1] : Identity<Op, Wide>();
      Barrier();
      if (row >= Rows) return;
      if (piece % kPieces > 0) before = Op::Apply(ReadGlobal(totals + piece - 1, 1), before);
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) {
        if (column + i < Columns)
          WriteGlobal(result + row * Columns + column + i,
                      static_cast<T>(Op::Apply(before, lanes[i])), 2);
      }
    }
  });
}

}  // namespace graphopt::ops
