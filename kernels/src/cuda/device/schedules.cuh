// The skeletons: which thread visits which elements. A generated body fills in the rest.
//
// A schedule's members say what it does. The template argument of the same name repeats a member
// that is a constant, and is 0 for one that comes with the launch. It only ever spares a test or
// unused code, so the order of a sum is the same either way.
namespace graphopt::ops {

GO_INLINE constexpr bool IsKnownMultiple(U64 number, U64 factor) {
  return number != 0 && factor != 0 && number % factor == 0;
}

// The row schedule, and with one row the flat one. `threads` neighbours, a power of two, share a
// row, and a long row is dealt out to `pieces` blocks. A vector never crosses the end of a dim. A
// thread that holds something for each of its vectors has at most `Steps`.
template <typename Index, int Lanes, int Steps, Index Rows, Index Columns, Index Threads,
          Index Pieces, Index RowBlocks>
struct RowSchedule {
  static constexpr Index kStride = Threads * Pieces * Lanes;

  Index rows;
  Index columns;
  Index threads;
  Index pieces;
  Index row_blocks;
  Index block;

  Index row_block = RowBlocks == 1 ? 0 : block / pieces;
  Index piece = Pieces == 1 ? 0 : block - row_block * pieces;
  Index rows_per_block = kBlockThreads >> FloorLog2(threads);
  Index stride = threads * pieces * Lanes;
  Index place = ThreadIndex() & (threads - 1);  // among the threads of its row
  Index first_column = (piece * threads + place) * Lanes;

  // All threads of a block go round together, since the body has barriers. Those past the last
  // row repeat it as inactive.
  template <typename Body>
  GO_INLINE void ForEachRow(Body body) const {
    for (Index first = row_block * rows_per_block; first < rows;
         first += row_blocks * rows_per_block) {
      const Index row = first + (ThreadIndex() >> FloorLog2(threads));
      const bool active = Threads == kBlockThreads ||
                          IsKnownMultiple(U64{Rows} * Threads, kBlockThreads) || row < rows;
      body(active ? row : rows - 1, active);
    }
  }

  // With `Unrolled`, the step is a constant, so the body can index registers with it.
  template <bool Unrolled, typename Body>
  GO_INLINE void ForEachVector(bool active, Body body) const {
    if constexpr (Unrolled) {
      GO_UNROLL
      for (int step = 0; step < Steps; ++step) {
        const Index column = first_column + step * stride;
        // A branch between the steps would keep their loads apart.
        const bool inside = (kStride != 0 && (step + 1) * kStride <= Columns) || column < columns;
        if (active && inside) body(column, step);
      }
    } else {
      for (Index column = first_column; active && column < columns; column += stride)
        body(column, 0);
    }
  }

  // The same vectors in the same order, but `fetch` visits `Batch` of them before `body` does. The
  // step counts within the batch.
  template <int Batch, typename Fetcher, typename Body>
  GO_INLINE void ForEachBatch(bool active, Fetcher fetch, Body body) const {
    for (Index first = first_column; active && first < columns; first += Batch * stride) {
      const auto visit = [&](auto& visitor) {
        GO_UNROLL
        for (int step = 0; step < Batch; ++step) {
          const Index column = first + step * stride;
          if (IsKnownMultiple(Columns, Batch * kStride) || column < columns) visitor(column, step);
        }
      };
      visit(fetch);
      visit(body);
    }
  }

  // For a bundle's member, whose `size` may go on past its last whole vector.
  template <typename Body>
  GO_INLINE void ForEachLeftOver(Index size, Body body) const {
    if (block == 0 && columns + ThreadIndex() < size) body(columns + ThreadIndex());
  }

  // Afterwards every thread of the row holds the merge of this block's part of it.
  template <typename R, typename Finish>
  GO_INLINE void FinishRow(R& mine, Index row, bool active, const Meeting& meeting,
                           Finish finish) const {
    mine = MergeGroup<Threads>(mine, threads);
    if constexpr (Pieces != 1) {
      if (pieces > 1) return MergeBlocks<Pieces>(mine, row, piece, pieces, meeting, finish);
    }
    if (active && place == 0) finish(mine);
  }

  // For reductions along the columns, of which a thread has one for each of its steps and lanes.
  // Blocks meet in groups first, since one block would take long to merge all the others' rows.
  template <typename R, typename Finish>
  GO_INLINE void FinishColumns(const R (&mine)[Steps][Lanes], const Meeting& meeting,
                               Finish finish) const {
    constexpr unsigned kBlocksPerGroup = 16;
    const unsigned groups = (row_blocks + kBlocksPerGroup - 1) / kBlocksPerGroup;
    const auto pass_on = [&](bool whole, I64 line, const R& total, Index column) {
      whole ? finish(total, column) : meeting.Leave(line * columns + column, total);
    };
    const auto merge_lines = [&](I64 first, unsigned count, bool whole, I64 line) {
      for (Index column = ThreadIndex(); column < columns; column += kBlockThreads) {
        R total;
        for (I64 i = first; i < first + count; ++i)
          total.Merge(meeting.Collect<R>(i * columns + column));
        pass_on(whole, line, total, column);
      }
    };
    R* lines = reinterpret_cast<R*>(SharedMemory());
    GO_UNROLL
    for (int step = 0; step < Steps; ++step) {
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) lines[ThreadIndex() * Lanes + i] = mine[step][i];
      Barrier();
      for (Index i = ThreadIndex(); i < stride && step * stride + i < columns; i += kBlockThreads) {
        R total;
        for (Index line = 0; line < rows_per_block; ++line) total.Merge(lines[line * stride + i]);
        pass_on(row_blocks == 1, block, total, step * stride + i);
      }
      Barrier();
    }
    if constexpr (RowBlocks != 1) {
      const unsigned group = block / kBlocksPerGroup;
      const unsigned first = group * kBlocksPerGroup;
      const unsigned count =
          row_blocks - first < kBlocksPerGroup ? row_blocks - first : kBlocksPerGroup;
      if (row_blocks == 1 || !meeting.IsLast(group, count)) return;
      merge_lines(first, count, groups == 1, row_blocks + group);
      if (groups > 1 && meeting.IsLast(groups, groups)) merge_lines(row_blocks, groups, true, 0);
    }
  }
};

template <typename R, int Lanes, typename T, int Given>
GO_INLINE void TakeColumns(R (&mine)[Lanes], const Vec<T, Given>& values) {
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) mine[i].template Take<1>(Vec<T>{{values[i]}});
}

// Every thread must call the two functions below. This gives the greatest of `Side` elements along
// a row.
template <int Side, int Lanes, int Given>
GO_INLINE Vec<F32> MaxAcross(const Vec<F32, Given>& values) {
  Fold<Maximum, F32> mine;
  mine.Take<Lanes>(values);
  return {{MergeGroup<Side / Lanes>(mine).value}};
}

// For each column, the greatest of what all lines hold. A line has `Threads` threads.
template <int Threads, int Lanes>
GO_INLINE Vec<F32, Lanes> MaxDown(const Fold<Maximum, F32> (&mine)[Lanes]) {
  constexpr int kWidth = Threads * Lanes;
  F32* by_warp = reinterpret_cast<F32*>(SharedMemory()) + ThreadIndex() % Threads * Lanes;
  GO_UNROLL
  for (int i = 0; i < Lanes; ++i) {
    F32 top = mine[i].value;
    GO_UNROLL
    for (int mask = Threads; mask < kWarpThreads; mask *= 2)
      top = Maximum::Apply(top, BitCast<F32>(ShuffleXor(BitCast<U32>(top), mask)));
    if (ThreadIndex() % kWarpThreads < Threads)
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
template <typename T, int Side>
struct Staging {
  static constexpr int kLine = Side + (sizeof(T) < 4 ? 4 / sizeof(T) : 1);
  // Along a line, narrow elements move a bank at a time.
  template <int Lanes, bool Down>
  static constexpr int kBanks = Down || sizeof(T) >= 4 ? 0 : sizeof(T) * Lanes / 4;
  T* cells;

  template <int Lanes, bool Down>
  GO_INLINE Vec<T, Lanes> Get(int row, int column) const {
    const T* first = cells + row * kLine + column;
    if constexpr (kBanks<Lanes, Down> > 0) {
      return BitCast<Vec<T, Lanes>>(*reinterpret_cast<const Vec<U32, kBanks<Lanes, Down>>*>(first));
    } else {
      Vec<T, Lanes> values;
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) values.lanes[i] = first[Down ? i * kLine : i];
      return values;
    }
  }

  template <int Lanes, bool Down, int Given>
  GO_INLINE void Put(int row, int column, const Vec<T, Given>& values) const {
    T* first = cells + row * kLine + column;
    if constexpr (kBanks<Lanes, Down> > 0) {
      using Banks = Vec<U32, kBanks<Lanes, Down>>;
      *reinterpret_cast<Banks*>(first) = BitCast<Banks>(Repeat<Lanes>(values));
    } else {
      GO_UNROLL
      for (int i = 0; i < Lanes; ++i) first[Down ? i * kLine : i] = values[i];
    }
  }
};

// The tile schedule. A block keeps to one strip of `threads` vectors across, a power of two, and
// takes every `pieces`-th tile down it.
template <typename Index, int Lanes, Index Rows, Index Columns, Index Threads, Index TileRows,
          Index Pieces, Index Strips>
struct TileSchedule {
  Index rows;
  Index columns;
  Index threads;
  Index tile_rows;
  Index pieces;
  Index strips;

  Index piece = BlockIndex() / strips;
  Index strip = BlockIndex() - piece * strips;
  Index width = threads * Lanes;
  Index lines = kBlockThreads >> FloorLog2(threads);
  // This thread's first vector in a tile, and its column in the whole.
  Index first_down = ThreadIndex() >> FloorLog2(threads);
  Index across = (ThreadIndex() & (threads - 1)) * Lanes;
  Index column = strip * width + across;

  GO_INLINE bool HasRow(Index row) const { return IsKnownMultiple(Rows, TileRows) || row < rows; }
  GO_INLINE bool HasColumn(Index at) const {
    return IsKnownMultiple(Columns, Threads * Lanes) || at < columns;
  }

  template <typename Body>
  GO_INLINE void ForEachTile(Body body) const {
    for (Index top = piece * tile_rows; top < rows; top += pieces * tile_rows) body(top);
  }

  // The body gets a vector's place in the whole and in the tile.
  template <typename Body>
  GO_INLINE void ForEachVector(Index top, Body body) const {
    for (Index down = first_down; down < tile_rows; down += lines) {
      if (HasRow(top + down) && HasColumn(column)) body(top + down, column, down, across);
    }
  }

  // The same, in batches as in the row schedule. A tile has a whole number of batches.
  template <int Batch, typename Fetcher, typename Body>
  GO_INLINE void ForEachBatch(Index top, Fetcher fetch, Body body) const {
    if (!HasColumn(column)) return;
    for (Index first = first_down; first < tile_rows; first += Batch * lines) {
      const auto visit = [&](auto& visitor) {
        GO_UNROLL
        for (int step = 0; step < Batch; ++step) {
          const Index down = first + step * lines;
          if (HasRow(top + down)) visitor(top + down, column, down, across, step);
        }
      };
      visit(fetch);
      visit(body);
    }
  }

  // The same for the `Steps` vectors that a thread has from the tile's row `band` on, and for a
  // body that all threads must enter. Those outside the whole visit its start as inactive.
  template <int Steps, typename Body>
  GO_INLINE void ForEachVectorOfBand(Index top, Index band, Body body) const {
    GO_UNROLL
    for (int step = 0; step < Steps; ++step) {
      const Index down = band + first_down + step * lines;
      const bool active = HasRow(top + down) && HasColumn(column);
      body(active ? top + down : 0, active ? column : 0, down, across, step, active);
    }
  }

  // The same for vectors that run down the tile, whose sides are then constants.
  template <int DownLanes, typename Body>
  GO_INLINE void ForEachVectorDown(Index top, Body body) const {
    constexpr Index kColumnThreads = TileRows / DownLanes;
    const Index down = ThreadIndex() % kColumnThreads * DownLanes;
    for (Index i = ThreadIndex() / kColumnThreads; i < width; i += kBlockThreads / kColumnThreads) {
      if (HasRow(top + down) && HasColumn(strip * width + i))
        body(top + down, strip * width + i, down, i);
    }
  }

  template <typename R, typename Finish>
  GO_INLINE void FinishColumns(const R (&mine)[Lanes], const Meeting& meeting,
                               Finish finish) const {
    R* by_line = reinterpret_cast<R*>(SharedMemory());
    GO_UNROLL
    for (int i = 0; i < Lanes; ++i) by_line[ThreadIndex() * Lanes + i] = mine[i];
    Barrier();
    const Index own = strip * width + ThreadIndex();
    const bool owner = ThreadIndex() < width && own < columns;
    R total;
    for (Index line = 0; owner && line < lines; ++line)
      total.Merge(by_line[line * width + ThreadIndex()]);
    Barrier();
    if constexpr (Pieces != 1) {
      if (pieces > 1) {
        if (owner) meeting.Leave(static_cast<I64>(columns) * piece + own, total);
        if (!meeting.IsLast(strip, pieces)) return;
        total = R();
        for (I64 i = 0; owner && i < static_cast<I64>(pieces); ++i)
          total.Merge(meeting.Collect<R>(i * columns + own));
      }
    }
    if (owner) finish(total, own);
  }
};

}  // namespace graphopt::ops
