// The skeletons: which thread visits which elements. A generated body fills in the rest.
namespace graphopt::ops {

// The row schedule, and with one row the flat one. `RowThreads` neighbouring threads share a row,
// and a long row is dealt out to `Pieces` blocks. A vector never crosses the end of a dim.
template <typename Index, Index Rows, Index Columns, int Lanes, int RowThreads, int Pieces,
          int RowBlocks>
struct RowSchedule {
  static constexpr int kRowsPerBlock = kBlockThreads / RowThreads;
  static constexpr Index kStride = Index{RowThreads} * Pieces * Lanes;
  static constexpr Index kSteps = (Columns + kStride - 1) / kStride;

  // All threads of a block go round together, since the body has barriers. Those past the last
  // row repeat it as inactive.
  template <typename Body>
  GO_INLINE static void ForEachRow(Body body) {
    for (Index first = Index{BlockIndex()} / Pieces * kRowsPerBlock; first < Rows;
         first += Index{RowBlocks} * kRowsPerBlock) {
      const Index row = first + ThreadIndex() / RowThreads;
      const bool active = Rows % kRowsPerBlock == 0 || row < Rows;
      body(active ? row : Rows - 1, active);
    }
  }

  GO_INLINE static Index FirstColumn() {
    return (Index{BlockIndex()} % Pieces * RowThreads + ThreadIndex() % RowThreads) * Lanes;
  }

  // With `Unrolled`, the step is a constant, so the body can index registers with it.
  template <bool Unrolled, typename Body>
  GO_INLINE static void ForEachVector(bool active, Body body) {
    const Index first = FirstColumn();
    if constexpr (Unrolled) {
      GO_UNROLL
      for (int step = 0; step < static_cast<int>(kSteps); ++step) {
        // A branch between the steps would keep their loads apart.
        const bool inside = (step + 1) * kStride <= Columns || first + step * kStride < Columns;
        if (active && inside) body(first + step * kStride, step);
      }
    } else {
      for (Index column = first; active && column < Columns; column += kStride) body(column, 0);
    }
  }

  // The same vectors in the same order, but `fetch` visits `Batch` of them before `body` does. The
  // step counts within the batch.
  template <int Batch, typename Fetcher, typename Body>
  GO_INLINE static void ForEachBatch(bool active, Fetcher fetch, Body body) {
    for (Index first = FirstColumn(); active && first < Columns; first += Batch * kStride) {
      const auto visit = [&](auto& visitor) {
        GO_UNROLL
        for (int step = 0; step < Batch; ++step) {
          const Index column = first + step * kStride;
          if (Columns % (Batch * kStride) == 0 || column < Columns) visitor(column, step);
        }
      };
      visit(fetch);
      visit(body);
    }
  }

  // Afterwards every thread of the row holds the merge of this block's part of it.
  template <typename R, typename Finish>
  GO_INLINE static void FinishRow(R& mine, Index row, bool active, const Meeting& meeting,
                                  Finish finish) {
    mine = MergeGroup<RowThreads>(mine);
    if constexpr (Pieces > 1) {
      MergeBlocks<Pieces>(mine, row, BlockIndex() % Pieces, meeting, finish);
    } else if (active && ThreadIndex() % RowThreads == 0) {
      finish(mine);
    }
  }

  // For reductions along the columns, of which a thread has one for each of its steps and lanes.
  // Blocks meet in groups first, since one block would take long to merge all the others' rows.
  template <typename R, typename Finish>
  GO_INLINE static void FinishColumns(const R (&mine)[kSteps][Lanes], const Meeting& meeting,
                                      Finish finish) {
    constexpr int kBlocksPerGroup = 16;
    constexpr int kGroups = (RowBlocks + kBlocksPerGroup - 1) / kBlocksPerGroup;
    const auto pass_on = [&](bool whole, I64 line, const R& total, Index column) {
      whole ? finish(total, column) : meeting.Leave(line * Columns + column, total);
    };
    const auto merge_lines = [&](I64 first, unsigned count, bool whole, I64 line) {
      for (Index column = ThreadIndex(); column < Columns; column += kBlockThreads) {
        R total;
        for (I64 i = first; i < first + count; ++i)
          total.Merge(meeting.Collect<R>(i * Columns + column));
        pass_on(whole, line, total, column);
      }
    };
    R* lines = reinterpret_cast<R*>(SharedMemory());
    GO_UNROLL
    for (int step = 0; step < static_cast<int>(kSteps); ++step) {
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) lines[ThreadIndex() * Lanes + i] = mine[step][i];
      Barrier();
      for (Index i = ThreadIndex(); i < kStride && step * kStride + i < Columns;
           i += kBlockThreads) {
        R total;
        for (int line = 0; line < kRowsPerBlock; ++line) total.Merge(lines[line * kStride + i]);
        pass_on(RowBlocks == 1, BlockIndex(), total, step * kStride + i);
      }
      Barrier();
    }
    if constexpr (RowBlocks > 1) {
      const unsigned group = BlockIndex() / kBlocksPerGroup;
      const unsigned first = group * kBlocksPerGroup;
      const unsigned count =
          RowBlocks - first < kBlocksPerGroup ? RowBlocks - first : kBlocksPerGroup;
      if (!meeting.IsLast(group, count)) return;
      merge_lines(first, count, kGroups == 1, RowBlocks + group);
      if (kGroups > 1 && meeting.IsLast(kGroups, kGroups)) merge_lines(RowBlocks, kGroups, true, 0);
    }
  }
};

template <typename R, int Lanes, typename T, int Given>
GO_INLINE void TakeColumns(R (&mine)[Lanes], const Vec<T, Given>& values) {
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) mine[i].template Take<1>(Vec<T>{{values[i]}});
}

// With this many threads to a line, a thread block holds 32 rows at a time. Every thread must call
// the two functions below, which give the greatest of 32 elements along a row or down a column.
inline constexpr int kBlockMaxThreads = 8;

template <int Lanes, int Given>
GO_INLINE Vec<F32> MaxAcross(const Vec<F32, Given>& values) {
  Fold<Maximum, F32> mine;
  mine.Take<Lanes>(values);
  return {{MergeGroup<32 / Lanes>(mine).value}};
}

template <int Lanes, int Given>
GO_INLINE Vec<F32, Lanes> MaxDown(const Vec<F32, Given>& values) {
  constexpr int kWidth = kBlockMaxThreads * Lanes;
  F32* by_warp = reinterpret_cast<F32*>(SharedMemory()) + ThreadIndex() % kBlockMaxThreads * Lanes;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) {
    F32 top = values[i];
    GO_UNROLL
    for (int mask = kBlockMaxThreads; mask < kWarpThreads; mask *= 2)
      top = Maximum::Apply(top, BitCast<F32>(ShuffleXor(BitCast<U32>(top), mask)));
    if (ThreadIndex() % kWarpThreads < kBlockMaxThreads)
      by_warp[ThreadIndex() / kWarpThreads * kWidth + i] = top;
  }
  Barrier();
  Vec<F32, Lanes> tops;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) {
    tops.lanes[i] = by_warp[i];
    GO_UNROLL
    for (int warp = 1; warp < kBlockThreads / kWarpThreads; ++warp)
      tops.lanes[i] = Maximum::Apply(tops.lanes[i], by_warp[warp * kWidth + i]);
  }
  Barrier();
  return tops;
}

// A square of elements in shared memory, written along one side and read along the other. An odd
// number of 4-byte banks to a line spreads a column over all of them.
template <typename T>
struct Staging {
  static constexpr int kSide = 64;
  static constexpr int kLine = kSide + (sizeof(T) < 4 ? 4 / sizeof(T) : 1);
  T* cells;

  template <int Lanes, bool Down>
  GO_INLINE Vec<T, Lanes> Get(int row, int column) const {
    Vec<T, Lanes> values;
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i)
      values.lanes[i] = cells[row * kLine + column + (Down ? i * kLine : i)];
    return values;
  }

  template <int Lanes, bool Down, int Given>
  GO_INLINE void Put(int row, int column, const Vec<T, Given>& values) const {
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i)
      cells[row * kLine + column + (Down ? i * kLine : i)] = values[i];
  }
};

// The tile schedule. A block keeps to one strip of `LineThreads` vectors across, and takes every
// `Pieces`-th tile down it.
template <typename Index, Index Rows, Index Columns, int Lanes, int LineThreads, int TileRows,
          int Pieces>
struct TileSchedule {
  static constexpr int kWidth = LineThreads * Lanes;
  static constexpr int kLines = kBlockThreads / LineThreads;
  static constexpr Index kStrips = (Columns + kWidth - 1) / kWidth;

  GO_INLINE static Index Strip() { return BlockIndex() % kStrips; }
  GO_INLINE static Index Piece() { return BlockIndex() / kStrips; }

  template <typename Body>
  GO_INLINE static void ForEachTile(Body body) {
    for (Index top = Piece() * TileRows; top < Rows; top += Index{Pieces} * TileRows) body(top);
  }

  // The body gets a vector's place in the whole and in the tile.
  template <typename Body>
  GO_INLINE static void ForEachVector(Index top, Body body) {
    const int across = ThreadIndex() % LineThreads * Lanes;
    const Index column = Strip() * kWidth + across;
    for (int down = ThreadIndex() / LineThreads; down < TileRows; down += kLines) {
      if (top + down < Rows && column < Columns) body(top + down, column, down, across);
    }
  }

  // The same, in batches as in the row schedule.
  template <int Batch, typename Fetcher, typename Body>
  GO_INLINE static void ForEachBatch(Index top, Fetcher fetch, Body body) {
    static_assert(TileRows % (Batch * kLines) == 0);
    const int across = ThreadIndex() % LineThreads * Lanes;
    const Index column = Strip() * kWidth + across;
    if (Columns % kWidth != 0 && column >= Columns) return;
    for (int first = ThreadIndex() / LineThreads; first < TileRows; first += Batch * kLines) {
      const auto visit = [&](auto& visitor) {
        GO_UNROLL
        for (int step = 0; step < Batch; ++step) {
          const int down = first + step * kLines;
          if (Rows % TileRows == 0 || top + down < Rows)
            visitor(top + down, column, down, across, step);
        }
      };
      visit(fetch);
      visit(body);
    }
  }

  // The same for a body with barriers. Threads outside the whole visit its start as inactive.
  template <typename Body>
  GO_INLINE static void ForEachVectorTogether(Index top, Body body) {
    const int across = ThreadIndex() % LineThreads * Lanes;
    const Index column = Strip() * kWidth + across;
    for (int down = ThreadIndex() / LineThreads; down < TileRows; down += kLines) {
      const bool active = top + down < Rows && column < Columns;
      body(active ? top + down : 0, active ? column : 0, down, across, active);
    }
  }

  // The same for vectors that run down the tile.
  template <int DownLanes, typename Body>
  GO_INLINE static void ForEachVectorDown(Index top, Body body) {
    constexpr int kColumnThreads = TileRows / DownLanes;
    const int down = ThreadIndex() % kColumnThreads * DownLanes;
    for (int across = ThreadIndex() / kColumnThreads; across < kWidth;
         across += kBlockThreads / kColumnThreads) {
      const Index column = Strip() * kWidth + across;
      if (top + down < Rows && column < Columns) body(top + down, column, down, across);
    }
  }

  template <typename R, typename Finish>
  GO_INLINE static void FinishColumns(const R (&mine)[Lanes], const Meeting& meeting,
                                      Finish finish) {
    R* lines = reinterpret_cast<R*>(SharedMemory());
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) lines[ThreadIndex() * Lanes + i] = mine[i];
    Barrier();
    const Index column = Strip() * kWidth + ThreadIndex();
    const bool owner = ThreadIndex() < kWidth && column < Columns;
    R total;
    for (int line = 0; owner && line < kLines; ++line)
      total.Merge(lines[line * kWidth + ThreadIndex()]);
    Barrier();
    if constexpr (Pieces > 1) {
      if (owner) meeting.Leave(I64{Columns} * Piece() + column, total);
      if (!meeting.IsLast(Strip(), Pieces)) return;
      total = R();
      for (I64 piece = 0; owner && piece < Pieces; ++piece)
        total.Merge(meeting.Collect<R>(piece * Columns + column));
    }
    if (owner) finish(total, column);
  }
};

}  // namespace graphopt::ops
