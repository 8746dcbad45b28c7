#include "kernels/internal/cuda/geometry.h"

#include <algorithm>
#include <bit>

#include "kernels/internal/cuda/integers.h"

namespace graphopt::cuda {
namespace {

// Vectors for each thread in a row, before more threads are spent on it.
constexpr int64_t kVectorsPerThread = 4;
// Of the 255 that a thread may have, the registers for loads kept between passes.
constexpr int64_t kKeptRegisters = 96;
// Of a tile that passes through shared memory, unless its blocks are larger.
constexpr int kLeastStagedSide = 64;
// A line of threads with this many lanes spans a tile that has blocks.
constexpr int kLanesInBlocks = 8;
// One thread merges a column's pieces in turn.
constexpr int64_t kMaxColumnPieces = 256;
// As in device/schedules.cuh.
constexpr int64_t kBlocksPerGroup = 16;

bool HasBlockMax(const Kernel& kernel) { return kernel.block_side > 0; }
int StagedSide(const Kernel& kernel) { return std::max(kLeastStagedSide, kernel.block_side); }

int LanesDividing(int64_t size, int most) {
  return std::min(most, 1 << std::min(std::countr_zero(static_cast<uint64_t>(size)), 8));
}

// Whether a kernel of one pass loads nothing narrower than 32 bits, and stores such elements. With
// eight lanes, each of its two store instructions would fill half of every sector.
bool StreamsWords(const Kernel& kernel) {
  const auto is_narrow_load = [](const Instr& instr) {
    return instr.ReadsMemory() && instr.scope == Scope::kElement && SizeBytes(instr.dtype) < 4;
  };
  const auto stores_words = [&](const Store& store) {
    return !store.access.IsFixed() && store.access.strides.back() != 0 &&
           SizeBytes(kernel.instrs[store.value].dtype) == 4;
  };
  return kernel.num_passes == 1 && !kernel.ReducesColumns() &&
         std::ranges::none_of(kernel.instrs, is_narrow_load) &&
         std::ranges::any_of(kernel.stores, stores_words);
}

// Whether a short kernel of one pass only loads and stores single bytes, as a transpose of FP8
// does.
bool StreamsBytes(const Kernel& kernel) {
  const auto is_wider = [](const Instr& instr) {
    return instr.scope == Scope::kElement && SizeBytes(instr.dtype) > 1;
  };
  const auto loads_wider = [&](const Instr& instr) {
    return instr.ReadsMemory() && is_wider(instr);
  };
  const auto stores_wider = [&](const Store& store) {
    return is_wider(kernel.instrs[store.value]);
  };
  return kernel.num_passes == 1 && !kernel.ReducesColumns() &&
         std::ranges::none_of(kernel.instrs, loads_wider) &&
         std::ranges::none_of(kernel.stores, stores_wider);
}

// Whether it takes dozens of instructions for an i64.
bool IsLongOnIntegers(Primitive primitive) {
  return primitive == Primitive::kRandomBits || primitive == Primitive::kQuotient ||
         primitive == Primitive::kFmod || primitive == Primitive::kPow;
}

// Eight lanes make a 16-byte load of 16-bit elements. Long programs, many 64-bit values and many
// reductions along columns would run out of registers with so many. A value that is the same in
// every lane is held once, whatever its width.
int MostLanes(const Kernel& kernel) {
  if (HasBlockMax(kernel)) return kLanesInBlocks;
  const std::vector<bool> by_lane = DiffersByLane(kernel);
  int64_t registers = 0;
  int64_t length = 0;
  int64_t wide_values = 0;
  bool halved = StreamsWords(kernel);
  for (size_t i = 0; i < by_lane.size(); ++i) {
    const Instr& instr = kernel.instrs[i];
    length += instr.primitive == Primitive::kConstant ? 0 : 1;
    const bool wide = by_lane[i] && SizeBytes(instr.dtype) == 8;
    if (wide && instr.dtype == DType::kF64) return 2;
    wide_values += wide ? 1 : 0;
    if (instr.primitive == Primitive::kLoad && instr.scope == Scope::kElement)
      registers += wide ? 2 : 1;
    // A take loads each lane on its own, and so spreads a warp's load over that many more lines.
    halved = halved || (by_lane[i] && instr.primitive == Primitive::kTake) ||
             (wide && IsLongOnIntegers(instr.primitive));
  }
  for (const Store& store : kernel.stores) {
    // Two of these fill a word.
    if (SizeBytes(kernel.instrs[store.value].dtype) == 8 && store.access.strides.back() != 0)
      return 2;
  }
  for (const Reduction& reduction : kernel.reductions) {
    if (reduction.extent != Reduction::Extent::kColumn) continue;
    if (SizeBytes(kernel.instrs[reduction.value].dtype) == 8) return 2;
    registers += ReducerBytes(kernel, reduction) / 4;
  }
  if (registers > 24) return 2;
  if (halved || registers > 10 || length > 120 || wide_values > 8) return 4;
  return registers <= 2 && length <= 40 && wide_values == 0 && StreamsBytes(kernel) ? 16 : 8;
}

// Where sizes vary it is all or one, so that every length needs one of only two kernels. `moves`
// picks the accesses that run along `dim`.
template <typename Moves>
int LanesAlong(const Kernel& kernel, const Variation& variation, int dim, int most,
               const Moves& moves) {
  if (!variation.expected() || HasBlockMax(kernel)) return LanesDividing(kernel.dims[dim], most);
  const auto is_misaligned = [&](const auto& user) {
    const Access& access = user.access;
    return access.buffer >= 0 && moves(access) && !IsVectorAccess(access, dim, most);
  };
  return kernel.dims[dim] % most != 0 || std::ranges::any_of(kernel.instrs, is_misaligned) ||
                 std::ranges::any_of(kernel.stores, is_misaligned)
             ? 1
             : most;
}

bool NeedsWideIndex(const Kernel& kernel) {
  // Leaves room for a loop counter to step past the end.
  constexpr int64_t kLimit = int64_t{1} << 31;
  const auto reaches_far = [&](const auto& user) {
    int64_t last = user.access.offset;
    for (size_t i = 0; i < user.access.strides.size(); ++i)
      last += user.access.strides[i] * (kernel.dims[i] - 1);
    return last >= kLimit;
  };
  return Product(kernel.dims) >= kLimit || std::ranges::any_of(kernel.instrs, reaches_far) ||
         std::ranges::any_of(kernel.stores, reaches_far);
}

bool SizesVary(const Geometry& geometry) { return geometry.rows.varies || geometry.columns.varies; }

int64_t VectorsPerThread(const Geometry& geometry) {
  return CeilDiv(geometry.columns.value,
                 geometry.line_threads.value * geometry.pieces.value * geometry.lanes);
}

// Each thread keeps its columns' partial results in registers, and each block leaves a row of them,
// which should be small beside the rows that it covers.
void LayOutRowsAndColumns(Geometry& geometry) {
  constexpr int64_t kLeastRowsPerBlock = 32;
  const auto [columns, columns_vary] = geometry.columns;
  geometry.line_threads = {PowerOfTwoAtLeast(columns / geometry.lanes, kBlockThreads),
                           columns_vary};
  geometry.blocks = geometry.row_blocks = {
      std::min(CeilDiv(geometry.rows.value, kLeastRowsPerBlock), kResidentBlocks / 2),
      geometry.rows.varies};
  const auto steps = static_cast<uint64_t>(VectorsPerThread(geometry));
  geometry.steps = static_cast<int>(columns_vary ? std::bit_ceil(steps) : steps);
}

void LayOutRows(const Kernel& kernel, const Variation& variation, Geometry& geometry) {
  if (kernel.ReducesColumns()) return LayOutRowsAndColumns(geometry);
  const int64_t rows = geometry.rows.value;
  const int64_t vectors = geometry.columns.value / geometry.lanes;
  const bool columns_vary = geometry.columns.varies;
  if (variation.expected() && kernel.num_row_dims == 0) {
    geometry.line_threads = {kBlockThreads};
  } else {
    geometry.line_threads = {
        std::max(PowerOfTwoAtLeast(vectors, kWarpThreads),
                 PowerOfTwoAtLeast(CeilDiv(vectors, kVectorsPerThread), kBlockThreads)),
        columns_vary};
  }
  // A row that is long enough for two pieces has all the threads of a block.
  const int64_t most_pieces = vectors / (kBlockThreads * kVectorsPerThread);
  if (kernel.num_passes == 1 && (columns_vary || most_pieces > 1)) {
    geometry.pieces = {
        std::clamp<int64_t>(most_pieces, 1, std::max<int64_t>(kResidentBlocks / rows, 1)),
        SizesVary(geometry)};
  }
  geometry.row_blocks = {
      std::min(CeilDiv(rows, kBlockThreads / geometry.line_threads.value), kResidentBlocks),
      geometry.rows.varies || (rows > 1 && columns_vary)};
  geometry.blocks = geometry.row_blocks * geometry.pieces;
}

// A load that several passes need is kept in registers if they suffice, and otherwise repeated.
// A take is always repeated.
void KeepLoads(const Kernel& kernel, Geometry& geometry) {
  std::vector<int> passes(kernel.instrs.size());
  for (int pass = 0; pass < kernel.num_passes; ++pass) {
    for (const int i : kernel.ElementInstrs(pass)) ++passes[i];
  }
  constexpr int64_t kMostUnrolledSteps = 8;
  // Rows of a varying length all get the same room, which must not cost short ones their occupancy.
  const int64_t needed = VectorsPerThread(geometry);
  const int64_t room = geometry.steps > 0         ? geometry.steps
                       : !geometry.columns.varies ? needed
                       : geometry.lanes > 1       ? kVectorsPerThread
                                                  : kMostUnrolledSteps;
  int64_t registers = 0;
  for (int i = 0; i < std::ssize(passes); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (!instr.ReadsMemory() || passes[i] < 2) continue;
    if (instr.primitive == Primitive::kLoad) {
      registers += room * geometry.lanes * CeilDiv(SizeBytes(instr.dtype), 4);
      geometry.kept[i] =
          registers <= kKeptRegisters && needed <= room && room <= kMostUnrolledSteps;
    }
    if (geometry.kept[i]) {
      geometry.steps = static_cast<int>(room);
    } else {
      geometry.traffic.bytes_read += (passes[i] - 1) * kernel.BytesRead(i);
    }
  }
}

// What does not fit shared memory is gathered or scattered directly.
void StageTransposes(const Kernel& kernel, const Variation& variation, Geometry& geometry) {
  // A sum of one term leaves a tile with no rows to run down.
  if (kernel.num_row_dims == 0) return;
  int widest_bytes = 1;
  const auto stage = [&](std::map<int, int>& staged, int key, const Access& access, DType dtype) {
    const int side = StagedSide(kernel);
    const int bytes = side * (side * SizeBytes(dtype) + std::max(4, SizeBytes(dtype)));
    if (!kernel.IsTransposed(access) || geometry.shared_bytes + bytes > kMaxSharedBytes) return;
    staged[key] = geometry.shared_bytes;
    geometry.shared_bytes += bytes;
    widest_bytes = std::max(widest_bytes, SizeBytes(dtype));
  };
  for (int i = 0; i < std::ssize(kernel.stores); ++i) {
    stage(geometry.staged_stores, i, kernel.stores[i].access,
          kernel.instrs[kernel.stores[i].value].dtype);
  }
  for (int i = 0; i < std::ssize(kernel.instrs); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (instr.primitive == Primitive::kLoad)
      stage(geometry.staged_loads, i, instr.access, instr.dtype);
  }
  // One word a thread, so that a warp's instruction covers whole sectors.
  geometry.down_lanes =
      LanesAlong(kernel, variation, kernel.num_row_dims - 1, 16 / widest_bytes,
                 [&](const Access& access) { return kernel.IsTransposed(access); });
}

void LayOutTiles(const Kernel& kernel, const Variation& variation, Geometry& geometry) {
  const int side = StagedSide(kernel);
  // The warps meet at the start of shared memory for a maximum down the columns.
  if (HasBlockMax(kernel)) geometry.shared_bytes = kBlockThreads / kWarpThreads * side * 4;
  StageTransposes(kernel, variation, geometry);
  const int64_t rows = geometry.rows.value;
  const auto [columns, columns_vary] = geometry.columns;
  if (geometry.shared_bytes > 0) {
    geometry.line_threads = {side / (HasBlockMax(kernel) ? kLanesInBlocks : geometry.lanes)};
    geometry.tile_rows = {side};
  } else {
    const int threads = PowerOfTwoAtLeast(columns / geometry.lanes, kWarpThreads);
    geometry.line_threads = {threads, columns_vary};
    geometry.tile_rows = {kBlockThreads / threads * kVectorsPerThread, columns_vary};
  }
  const int64_t strips = CeilDiv(columns, geometry.line_threads.value * geometry.lanes);
  // A few blocks more than are resident would take as long again as all the others.
  int64_t pieces =
      std::clamp<int64_t>(kResidentBlocks / strips, 1, CeilDiv(rows, geometry.tile_rows.value));
  if (kernel.ReducesColumns()) {
    // Each piece writes and reads back a row of partial results, which should be small beside the
    // rows that it covers.
    constexpr int64_t kLeastRowsPerPiece = 128;
    pieces = std::min({pieces, kMaxColumnPieces, CeilDiv(rows, kLeastRowsPerPiece)});
  }
  geometry.strips = {strips, columns_vary};
  geometry.pieces = {pieces, SizesVary(geometry)};
  geometry.blocks = geometry.strips * geometry.pieces;
}

// The compiler cannot move a load above a store, since the two might overlap. An H100's memory is
// kept busy by some 14 KB of loads from each multiprocessor, which one word a thread gives only
// near full occupancy, and not in a last wave of blocks.
void FetchAhead(const Kernel& kernel, Geometry& geometry) {
  constexpr int64_t kBytesInFlight = 64;
  // Below this, the longer code costs more to compile than it can save.
  constexpr int64_t kLeastElements = 1 << 15;
  const bool small = !SizesVary(geometry) && Product(kernel.dims) < kLeastElements;
  if (geometry.steps > 0 || HasBlockMax(kernel) || small) return;
  std::vector<bool> fetched(kernel.instrs.size());
  int64_t bytes = 0;
  for (int i = 0; i < std::ssize(fetched); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (instr.primitive != Primitive::kLoad || instr.scope != Scope::kElement) continue;
    // What is broadcast, such as a norm's weight, comes from the cache.
    const bool streams = SizesVary(geometry) ? std::ranges::count(instr.access.strides, 0) == 0
                                             : 2 * kernel.BytesRead(i) >=
                                                   Product(kernel.dims) * SizeBytes(instr.dtype);
    fetched[i] = streams && !geometry.staged_loads.contains(i) &&
                 IsVectorAccess(instr.access, std::ssize(kernel.dims) - 1, geometry.lanes);
    if (fetched[i]) bytes += int64_t{geometry.lanes} * SizeBytes(instr.dtype);
  }
  if (bytes == 0) return;
  int64_t steps = kVectorsPerThread;
  if (kernel.schedule == Kernel::Schedule::kTile) {
    steps = geometry.tile_rows.value * geometry.line_threads.value / kBlockThreads;
  } else if (!geometry.columns.varies && !geometry.pieces.varies) {
    steps = VectorsPerThread(geometry);
  }
  const int64_t most = std::min({kBytesInFlight / bytes, steps, kVectorsPerThread});
  if (most < 2) return;
  geometry.batch = static_cast<int>(std::bit_floor(static_cast<uint64_t>(most)));
  geometry.fetched = std::move(fetched);
}

void PlaceMeetings(const Kernel& kernel, Geometry& geometry) {
  for (const Reduction& reduction : kernel.reductions) {
    const int reducer_bytes = ReducerBytes(kernel, reduction);
    int64_t results = 1;
    int64_t counters = 1;
    int64_t pieces = geometry.blocks.value;
    int shared_reducers = kBlockThreads / kWarpThreads;
    if (reduction.extent == Reduction::Extent::kRow) {
      results = counters = kernel.rows();
      pieces = geometry.pieces.value;
    } else if (reduction.extent == Reduction::Extent::kColumn) {
      results = kernel.columns();
      counters = geometry.strips.value;
      pieces = geometry.pieces.value;
      shared_reducers = kBlockThreads * geometry.lanes;
      if (kernel.schedule == Kernel::Schedule::kRow) {
        const int64_t groups = CeilDiv(geometry.blocks.value, kBlocksPerGroup);
        counters = groups + (groups > 1 ? 1 : 0);
        pieces = geometry.blocks.value + (groups > 1 ? groups : 0);
      }
    }
    // Reductions finish after the last tile, so they reuse the staging memory.
    geometry.shared_bytes = std::max(geometry.shared_bytes, shared_reducers * reducer_bytes);
    const bool moves = SizesVary(geometry) && !geometry.meetings.empty();
    geometry.meetings.push_back({{geometry.scratch_bytes, moves}, {geometry.num_counters, moves}});
    if (pieces == 1) continue;
    const int64_t bytes = results * pieces * reducer_bytes;
    geometry.scratch_bytes += RoundUp(bytes, 16);
    geometry.num_counters += counters;
    geometry.traffic.bytes_read += bytes + 4 * counters;
    geometry.traffic.bytes_written += bytes + 4 * counters;
  }
}

// What every schedule starts from.
Geometry Outline(const Kernel& kernel, const Variation& variation) {
  Geometry geometry;
  geometry.wide_index = NeedsWideIndex(kernel);
  geometry.rows = variation.Extent(kernel, 0, kernel.num_row_dims);
  geometry.columns =
      variation.Extent(kernel, kernel.num_row_dims, static_cast<int>(kernel.dims.size()));
  geometry.kept.resize(kernel.instrs.size());
  geometry.fetched.resize(kernel.instrs.size());
  return geometry;
}

}  // namespace

Geometry ChooseGeometry(const Kernel& kernel, const Variation& variation) {
  Geometry geometry = Outline(kernel, variation);
  geometry.lanes =
      LanesAlong(kernel, variation, static_cast<int>(kernel.dims.size()) - 1, MostLanes(kernel),
                 [](const Access& access) { return access.strides.back() == 1; });
  geometry.traffic = LeastTraffic(kernel);
  if (kernel.schedule == Kernel::Schedule::kTile) {
    LayOutTiles(kernel, variation, geometry);
  } else {
    LayOutRows(kernel, variation, geometry);
    KeepLoads(kernel, geometry);
  }
  FetchAhead(kernel, geometry);
  PlaceMeetings(kernel, geometry);
  if (kernel.gate >= 0) geometry.traffic = LeastTraffic(kernel);
  return geometry;
}

Geometry ChooseMemberGeometry(const Kernel& kernel, const Variation& variation) {
  Geometry geometry = Outline(kernel, variation);
  geometry.lanes = MostLanes(kernel);
  FetchAhead(kernel, geometry);
  for (const Reduction& reduction : kernel.reductions) {
    geometry.shared_bytes = std::max(
        geometry.shared_bytes, kBlockThreads / kWarpThreads * ReducerBytes(kernel, reduction));
  }
  return geometry;
}

int64_t MemberBlocks(const Geometry& geometry, int64_t size) {
  return std::min(CeilDiv(size, kBlockThreads * kVectorsPerThread * geometry.lanes),
                  kResidentBlocks);
}

int ReducerBytes(const Kernel& kernel, const Reduction& reduction) {
  return SizeBytes(kernel.instrs[reduction.value].dtype) *
         (reduction.kind == Reduction::Kind::kVariance ? 4
          : reduction.kind == Reduction::Kind::kExpSum ? 2
                                                       : 1);
}

int PowerOfTwoAtLeast(int64_t count, int cap) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(count, cap))));
}

bool IsVectorAccess(const Access& access, int dim, int lanes) {
  for (int i = 0; i < std::ssize(access.strides); ++i) {
    if (i == dim ? access.strides[i] != 1 : access.strides[i] % lanes != 0) return false;
  }
  return access.offset % lanes == 0;
}

}  // namespace graphopt::cuda
