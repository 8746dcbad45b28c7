#include "kernels/internal/cuda/geometry.h"

#include <algorithm>
#include <bit>

namespace graphopt::cuda {
namespace {

// Vectors for each thread in a row, before more threads are spent on it.
constexpr int64_t kVectorsPerThread = 4;
// Of the 255 that a thread may have, the registers for loads kept between passes.
constexpr int64_t kKeptRegisters = 96;
// Staging in device/schedules.cuh.
constexpr int kStagingSide = 64;
// One thread merges a column's pieces in turn.
constexpr int64_t kMaxColumnPieces = 256;
// kBlocksPerGroup and kBlockMaxThreads in device/schedules.cuh.
constexpr int64_t kBlocksPerGroup = 16;
constexpr int kBlockMaxThreads = kBlockThreads / kBlockSide;

bool HasBlockMax(const Kernel& kernel) {
  return std::ranges::any_of(kernel.instrs, &Instr::IsBlockMax);
}

int LanesDividing(int64_t size, int most) {
  return std::min(most, 1 << std::min(std::countr_zero(static_cast<uint64_t>(size)), 8));
}

int ReducerBytes(const Kernel& kernel, const Reduction& reduction) {
  return SizeBytes(kernel.instrs[reduction.value].dtype) *
         (reduction.kind == Reduction::Kind::kVariance ? 4
          : reduction.kind == Reduction::Kind::kExpSum ? 2
                                                       : 1);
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

// Eight lanes make a 16-byte load of 16-bit elements. Long programs, 64-bit elements and many
// reductions along columns would run out of registers with so many.
int MostLanes(const Kernel& kernel) {
  // A line of threads must span a block.
  if (HasBlockMax(kernel)) return 8;
  int64_t registers = 0;
  for (const Instr& instr : kernel.instrs) {
    if (instr.scope != Scope::kElement) continue;
    if (SizeBytes(instr.dtype) == 8) return 2;
    registers += instr.primitive == Primitive::kLoad ? 1 : 0;
  }
  for (const Reduction& reduction : kernel.reductions) {
    if (reduction.extent != Reduction::Extent::kColumn) continue;
    if (SizeBytes(kernel.instrs[reduction.value].dtype) == 8) return 2;
    registers += ReducerBytes(kernel, reduction) / 4;
  }
  if (registers > 24) return 2;
  if (registers <= 2 && kernel.instrs.size() <= 40 && StreamsBytes(kernel)) return 16;
  return registers > 10 || kernel.instrs.size() > 120 || StreamsWords(kernel) ? 4 : 8;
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

// Each thread keeps its columns' partial results in registers, and each block leaves a row of them,
// which should be small beside the rows that it covers.
void LayOutRowsAndColumns(const Kernel& kernel, Geometry& geometry) {
  constexpr int64_t kLeastRowsPerBlock = 32;
  geometry.line_threads = PowerOfTwoAtLeast(kernel.columns() / geometry.lanes, kBlockThreads);
  geometry.blocks = geometry.row_blocks =
      std::min(CeilDiv(kernel.rows(), kLeastRowsPerBlock), kResidentBlocks / 2);
}

void LayOutRows(const Kernel& kernel, Geometry& geometry) {
  if (kernel.ReducesColumns()) return LayOutRowsAndColumns(kernel, geometry);
  const int64_t vectors = kernel.columns() / geometry.lanes;
  geometry.line_threads =
      std::max(PowerOfTwoAtLeast(vectors, kWarpThreads),
               PowerOfTwoAtLeast(CeilDiv(vectors, kVectorsPerThread), kBlockThreads));
  if (kernel.num_passes == 1 && geometry.line_threads == kBlockThreads) {
    geometry.pieces = std::clamp<int64_t>(vectors / (kBlockThreads * kVectorsPerThread), 1,
                                          std::max<int64_t>(kResidentBlocks / kernel.rows(), 1));
  }
  geometry.row_blocks =
      std::min(CeilDiv(kernel.rows(), kBlockThreads / geometry.line_threads), kResidentBlocks);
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
  const int64_t steps = CeilDiv(kernel.columns(), int64_t{geometry.line_threads} * geometry.lanes);
  int64_t registers = 0;
  for (int i = 0; i < std::ssize(passes); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (!instr.ReadsMemory() || passes[i] < 2) continue;
    if (instr.primitive == Primitive::kLoad) {
      registers += steps * geometry.lanes * CeilDiv(SizeBytes(instr.dtype), 4);
      geometry.kept[i] = registers <= kKeptRegisters && steps <= kMostUnrolledSteps;
    }
    if (!geometry.kept[i]) geometry.traffic.bytes_read += (passes[i] - 1) * kernel.BytesRead(i);
  }
}

// What does not fit shared memory is gathered or scattered directly.
void StageTransposes(const Kernel& kernel, Geometry& geometry) {
  // A sum of one term leaves a tile with no rows to run down.
  if (kernel.num_row_dims == 0) return;
  int widest_bytes = 1;
  const auto stage = [&](std::map<int, int>& staged, int key, const Access& access, DType dtype) {
    const int bytes =
        kStagingSide * (kStagingSide * SizeBytes(dtype) + std::max(4, SizeBytes(dtype)));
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
  geometry.down_lanes = LanesDividing(kernel.dims[kernel.num_row_dims - 1], 16 / widest_bytes);
}

void LayOutTiles(const Kernel& kernel, Geometry& geometry) {
  // The warps meet at the start of shared memory for a maximum down the columns.
  if (HasBlockMax(kernel)) geometry.shared_bytes = kBlockThreads / kWarpThreads * kStagingSide * 4;
  StageTransposes(kernel, geometry);
  if (geometry.shared_bytes > 0) {
    geometry.line_threads = HasBlockMax(kernel) ? kBlockMaxThreads : kStagingSide / geometry.lanes;
    geometry.tile_rows = kStagingSide;
  } else {
    geometry.line_threads = PowerOfTwoAtLeast(kernel.columns() / geometry.lanes, kWarpThreads);
    geometry.tile_rows =
        kBlockThreads / geometry.line_threads * static_cast<int>(kVectorsPerThread);
  }
  const int64_t strips = CeilDiv(kernel.columns(), int64_t{geometry.line_threads} * geometry.lanes);
  geometry.pieces =
      std::min(CeilDiv(kernel.rows(), geometry.tile_rows), CeilDiv(kResidentBlocks, strips));
  if (kernel.ReducesColumns()) {
    // Each piece writes and reads back a row of partial results, which should be small beside the
    // rows that it covers.
    constexpr int64_t kLeastRowsPerPiece = 128;
    geometry.pieces =
        std::min({geometry.pieces, kMaxColumnPieces, CeilDiv(kernel.rows(), kLeastRowsPerPiece)});
  }
  geometry.blocks = strips * geometry.pieces;
}

// The compiler cannot move a load above a store, since the two might overlap. An H100's memory is
// kept busy by some 14 KB of loads from each multiprocessor, which one word a thread gives only
// near full occupancy, and not in a last wave of blocks.
void FetchAhead(const Kernel& kernel, Geometry& geometry) {
  constexpr int64_t kBytesInFlight = 64;
  // Below this, the longer code costs more to compile than it can save.
  constexpr int64_t kLeastElements = 1 << 15;
  const bool tiled = kernel.schedule == Kernel::Schedule::kTile;
  const bool unrolled =
      !tiled && (std::ranges::count(geometry.kept, true) > 0 || kernel.ReducesColumns());
  if (unrolled || HasBlockMax(kernel) || Product(kernel.dims) < kLeastElements) return;
  std::vector<bool> fetched(kernel.instrs.size());
  int64_t bytes = 0;
  for (int i = 0; i < std::ssize(fetched); ++i) {
    const Instr& instr = kernel.instrs[i];
    if (instr.primitive != Primitive::kLoad || instr.scope != Scope::kElement) continue;
    // What is broadcast, such as a norm's weight, comes from the cache.
    const bool streams = 2 * kernel.BytesRead(i) >= Product(kernel.dims) * SizeBytes(instr.dtype);
    fetched[i] = streams && !geometry.staged_loads.contains(i) &&
                 IsVectorAccess(instr.access, std::ssize(kernel.dims) - 1, geometry.lanes);
    if (fetched[i]) bytes += int64_t{geometry.lanes} * SizeBytes(instr.dtype);
  }
  if (bytes == 0) return;
  const int64_t steps =
      tiled ? geometry.tile_rows * geometry.line_threads / kBlockThreads
            : CeilDiv(kernel.columns(), geometry.line_threads * geometry.pieces * geometry.lanes);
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
    int64_t pieces = geometry.blocks;
    int shared_reducers = kBlockThreads / kWarpThreads;
    if (reduction.extent == Reduction::Extent::kRow) {
      results = counters = kernel.rows();
      pieces = geometry.pieces;
    } else if (reduction.extent == Reduction::Extent::kColumn) {
      results = kernel.columns();
      counters = geometry.blocks / geometry.pieces;
      pieces = geometry.pieces;
      shared_reducers = kBlockThreads * geometry.lanes;
      if (kernel.schedule == Kernel::Schedule::kRow) {
        const int64_t groups = CeilDiv(geometry.blocks, kBlocksPerGroup);
        counters = groups + (groups > 1 ? 1 : 0);
        pieces = geometry.blocks + (groups > 1 ? groups : 0);
      }
    }
    // Reductions finish after the last tile, so they reuse the staging memory.
    geometry.shared_bytes = std::max(geometry.shared_bytes, shared_reducers * reducer_bytes);
    geometry.meetings.push_back({geometry.scratch_bytes, geometry.num_counters});
    if (pieces == 1) continue;
    const int64_t bytes = results * pieces * reducer_bytes;
    geometry.scratch_bytes += RoundUp(bytes, 16);
    geometry.num_counters += counters;
    geometry.traffic.bytes_read += bytes + 4 * counters;
    geometry.traffic.bytes_written += bytes + 4 * counters;
  }
}

}  // namespace

Geometry ChooseGeometry(const Kernel& kernel) {
  Geometry geometry;
  geometry.wide_index = NeedsWideIndex(kernel);
  geometry.lanes = LanesDividing(kernel.dims.back(), MostLanes(kernel));
  geometry.traffic = LeastTraffic(kernel);
  geometry.kept.resize(kernel.instrs.size());
  if (kernel.schedule == Kernel::Schedule::kTile) {
    LayOutTiles(kernel, geometry);
  } else {
    LayOutRows(kernel, geometry);
    KeepLoads(kernel, geometry);
  }
  geometry.fetched.resize(kernel.instrs.size());
  FetchAhead(kernel, geometry);
  PlaceMeetings(kernel, geometry);
  return geometry;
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
