// The blocks follow Goto and van de Geijn, "Anatomy of high-performance matrix multiplication"
// (2008), with b's block in the second cache.
#include <unistd.h>

#include <bit>

#include "kernels/internal/cpu/product_loops.h"
#include "runtime/src/backends/cpu/bf16_block.h"
#include "runtime/src/backends/cpu/multiplication.h"

namespace graphopt::cpu {
namespace {

using enum Blocking::Method;

// Below this many multiplications, waking threads takes longer than the work.
constexpr double kLeastSharedWork = 1 << 18;
// With fewer tiles of the result than this, threads also share the sum.
constexpr int64_t kEnoughTiles = 32;
// Deep enough to hide the loads and stores of the sums. oneDNN takes longer to start.
constexpr int64_t kDepthBytes = 1536;
constexpr int64_t kBf16Depth = 1536;
// These bound a thread's sums.
constexpr int64_t kMostRows = 1152;
constexpr int64_t kMostColumns = 1024;
// With more rows, packing b in every run costs too little to keep a copy.
constexpr int64_t kMostRowsToPackAhead = 2048;

// A group's last block of depth is padded, so it must not be deep.
constexpr int64_t kBf16GroupDepth = 256;

// With twice the mean number of rows, most groups take one task for each block of columns.
Multiplication TypicalOf(const Multiplication& problem) {
  Multiplication typical{.form = problem.form,
                         .batch = problem.batch,
                         .m = problem.m,
                         .n = problem.n,
                         .k = problem.k,
                         .a = problem.a,
                         .b = problem.b,
                         .constant_b = problem.constant_b,
                         .finish = {},
                         .cut = problem.cut,
                         .scales = problem.scales};
  const auto mean = [&](int64_t whole, int64_t factor, int64_t least) {
    return std::min(whole, std::max(least, factor * CeilDiv(whole, problem.batch)));
  };
  if (problem.cut == GroupCut::kRows) typical.m = mean(problem.m, 2, 4);
  if (problem.cut == GroupCut::kSum) typical.k = mean(problem.k, 1, 64);
  return typical;
}

double WorkOf(const Multiplication& problem) {
  return static_cast<double>(std::max<int64_t>(problem.m, 4)) * static_cast<double>(problem.n) *
         static_cast<double>(problem.k);
}

Blocking::Method MethodFor(const Multiplication& problem, Isa isa) {
  if (problem.form != Multiplication::Form::kMatrices)
    return problem.form == Multiplication::Form::kFilter ? kFilter : kFilterGradient;
  const auto fits_bf16 = [](DType dtype) { return dtype == DType::kBF16 || SizeBytes(dtype) == 1; };
  const bool in_bf16 = fits_bf16(problem.a.dtype) && fits_bf16(problem.b.dtype) &&
                       problem.k >= 16 && problem.n >= 16 && WorkOf(problem) >= kLeastSharedWork &&
                       Bf16Block::IsAvailable(isa);
  // Up to here, b's bytes take longer than the arithmetic, or packing them would.
  const bool packs_free = problem.constant_b && SizeBytes(problem.b.dtype) >= (in_bf16 ? 2 : 4);
  const int64_t few = packs_free || problem.k < 128 ? 4 : 16;
  const bool short_blocks =
      problem.cut == GroupCut::kSum || (problem.ScalesBlocks() && problem.k % kLoopStep != 0);
  if (problem.m <= few && problem.b.IsPlain() && !short_blocks) {
    const auto [row_stride, column_stride] = problem.b.grid();
    if (row_stride == 1 && problem.k >= kLoopStep) return kByRows;
    if (column_stride == 1 && problem.n >= 4 * kLoopStep) return kInOrder;
  }
  return in_bf16 ? kBf16 : kTiles;
}

// Equal blocks of at most `most`, which is a multiple of `step`.
int64_t EvenBlock(int64_t whole, int64_t most, int64_t step) {
  return RoundUp(CeilDiv(whole, CeilDiv(whole, most)), step);
}

}  // namespace

Blocking::Blocking(const Multiplication& whole, Isa isa, int most_threads)
    : size(whole.a.dtype == DType::kF64 ? 8 : 4), panel(kLoopStep) {
  const Multiplication problem = TypicalOf(whole);
  const bool grouped = problem.cut != GroupCut::kNone;
  method = MethodFor(problem, isa);
  const auto [batch, m, n, k] = std::array{problem.batch, problem.m, problem.n, problem.k};
  int64_t row_step = strip = m;
  depth = EvenBlock(k, 4096, kLoopStep);
  if (method == kTiles) {
    panel = size == 8 ? FindProductLoops<double>(DType::kF64, isa).panel
                      : FindProductLoops<float>(DType::kF32, isa).panel;
    depth = std::min(k, EvenBlock(k, kDepthBytes / size, kLoopStep));
    row_step = 6;
    strip = n <= 2 * kLoopStep ? 192 : 48;
  } else if (method == kBf16) {
    size = 2;
    panel = Bf16Block::kPanel;
    depth = EvenBlock(k, problem.cut == GroupCut::kSum ? kBf16GroupDepth : kBf16Depth,
                      Bf16Block::kDepthStep);
    row_step = strip = std::min(m, EvenBlock(m, 128, 32));
  } else if (method == kFilter) {
    depth = k;
    row_step = 4;
    strip = 32;
  } else if (method == kFilterGradient) {
    depth = std::min<int64_t>(k, 64);
  }
  if (problem.ScalesBlocks()) depth = kBlockwiseSide;
  depth_blocks = CeilDiv(k, depth);

  const int64_t tiles = batch * CeilDiv(m, 96) * CeilDiv(n, method == kByRows ? kLoopStep : 64);
  parts = static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(
      kEnoughTiles / tiles, 1, std::clamp<int64_t>(k / 1024, 1, depth_blocks))));
  if (grouped) parts = 1;
  revisits = depth_blocks > parts || problem.cut == GroupCut::kSum;
  threads = static_cast<double>(batch) * WorkOf(problem) < kLeastSharedWork ? 1 : most_threads;
  fetches = method == kTiles && !grouped && WorkOf(problem) >= 16 * kLeastSharedWork;
  const bool grows = size > SizeBytes(problem.b.dtype);
  packs_ahead = problem.constant_b && PacksB() && !grows && m <= kMostRowsToPackAhead &&
                problem.cut != GroupCut::kSum;

  static const int64_t cache_bytes =
      std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), int64_t{512} * 1024);
  const int64_t fitting =
      std::clamp(cache_bytes * 3 / 8 / (depth * size) / panel * panel, panel, kMostColumns);
  const int64_t least_column_blocks =
      CeilDiv(n, PacksB()                                  ? fitting
                 : method == kByRows || method == kInOrder ? 4 * kMostColumns
                                                           : 256);
  const int64_t least_row_blocks = CeilDiv(m, kMostRows);
  // In about the time of one row or column of sums: what a task spends on getting its operands.
  const int64_t b_cost = packs_ahead ? 8 : 24;
  const int64_t a_cost = problem.a.IsPlain() ? 8 : 24;
  double least = 0;
  for (int64_t across = 0; across < 2 * threads - 1; ++across) {
    for (int64_t down = 0; (down + 1) * (across + 1) < 4 * threads; ++down) {
      const int64_t height = RoundUp(CeilDiv(m, least_row_blocks + down), row_step);
      const int64_t width = RoundUp(CeilDiv(n, least_column_blocks + across), panel);
      const int64_t count = batch * parts * CeilDiv(m, height) * CeilDiv(n, width);
      const double cost = static_cast<double>(CeilDiv(count, threads)) *
                          static_cast<double>(height * width + b_cost * width + a_cost * height);
      if (least > 0 && cost >= least) continue;
      least = cost;
      rows = std::min(height, m);
      columns = width;
      tasks = count;
    }
  }
  strip = std::min(strip, rows);
  row_blocks = CeilDiv(m, rows);
  column_blocks = CeilDiv(n, columns);
  threads = tasks == 1 ? 1 : threads;
}

}  // namespace graphopt::cpu
