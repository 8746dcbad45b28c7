#include "runtime/src/backends/cpu/product_program.h"

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#include "kernels/internal/cpu/product_loops.h"

namespace graphopt::cpu {
namespace {

using enum Blocking::Method;

// Rows of b that are packed at a time, so that they are read in the order in which they lie.
constexpr int64_t kPackedRows = 32;

}  // namespace

// One thread's share.
template <typename Real>
class ProductWorker {
 public:
  ProductWorker(const ProductProgram& program, std::span<void* const> buffers, std::byte* scratch)
      : program_(program),
        problem_(program.problem_),
        blocking_(program.blocking_),
        places_(program.places_),
        buffers_(buffers),
        shared_(reinterpret_cast<Real*>(scratch)),
        own_(scratch + program.SharedBytes()),
        a_(problem_.a, program.isa_),
        b_(problem_.b, program.isa_),
        scale_(FindScalingLoop(program.isa_)) {}

  void SetThread(int thread) { own_ += thread * places_.end; }

  // Before any task is run. Where groups cut the rows, the count depends on their sizes.
  int64_t CountTasks() {
    if (problem_.cut != GroupCut::kRows) return blocking_.tasks;
    for (int64_t item = 0, begin = 0; item <= problem_.batch; ++item) {
      const int64_t end = GroupEnd(item, begin, problem_.m);
      row_blocks_ += CeilDiv(end - std::exchange(begin, end), blocking_.rows);
    }
    return row_blocks_ * blocking_.column_blocks;
  }

  absl::Status RunTask(int64_t number) {
    const Task task = TaskAt(number);
    item_ = task.item;
    part_ = task.part;
    const auto [row, column, rows, columns] = task.area;
    const int64_t pitch = program_.SumPitch(columns);
    if (task.begin == task.end) DeliverZeros(task.area, pitch);
    for (int64_t term = task.begin; term < task.end;) {
      const Block of_b = DepthBlock(term, task.end, column, columns);
      const bool first = term == task.begin;
      const bool last = (term += of_b.rows) == task.end;
      const void* b = PlaceB(of_b);
      if (!problem_.scales.empty())
        PlaceScales(1, column, columns, of_b.row, Own<float>(places_.scales));
      if (blocking_.fetches) {
        const Task next = last ? TaskAt((number + 1) % blocking_.tasks) : task;
        const Block next_b =
            DepthBlock(last ? next.begin : term, next.end, next.area.column, next.area.columns);
        ahead_[kOfB] = blocking_.packs_ahead ? PackedStripes(next.item, next_b)
                                             : StripesOf(b_, next.item, next_b);
      }
      for (int64_t top = row; top < row + rows; top += blocking_.strip) {
        const Block strip{top, column, std::min(blocking_.strip, row + rows - top), columns};
        Real* sums = Own<Real>(places_.sums) + (first && last ? 0 : (top - row) * pitch);
        if (blocking_.fetches) {
          const int64_t below = top + strip.rows;
          ahead_[kOfA] = StripesOf(
              a_, item_, {below, of_b.row, std::min(strip.rows, row + rows - below), of_b.rows});
          ahead_[kOfResult] =
              !last || blocking_.parts > 1
                  ? Stripes{}
                  : program_.finish_.Stored(
                        buffers_, {item_ * problem_.m + top, column, strip.rows, columns});
        }
        GO_RETURN_IF_ERROR(MultiplyAndScale(strip, of_b, b, sums, pitch, !first));
        if (last) Deliver(strip, sums, pitch);
      }
    }
    return absl::OkStatus();
  }

  // Adds the parts of a row, in order.
  void MergeParts(int64_t row) const {
    const int64_t pitch = Pitch(problem_.n);
    Real* const total = shared_ + row * blocking_.parts * pitch;
    for (int64_t part = 1; part < blocking_.parts; ++part)
      std::transform(total, total + problem_.n, total + part * pitch, total, std::plus());
    std::fill(total + problem_.n, total + pitch, Real{0});
    Finish({row, 0, 1, problem_.n}, total, pitch);
  }

  // One panel of one item, in every block of depth.
  void PackAhead(int64_t item, int64_t column, const std::byte* b, std::byte* packed) const {
    for (int64_t term = 0; term < problem_.k; term += blocking_.depth) {
      const Block of_b =
          DepthBlock(term, problem_.k, column, std::min(blocking_.panel, problem_.n - column));
      PackB(b_.Item(b, item), of_b, packed + PackedOffset(item, of_b));
    }
  }

 private:
  // What is fetched while tiles are multiplied, the most urgent first.
  enum Ahead : uint8_t { kOfResult, kOfA, kOfB };

  struct Task {
    int64_t item;
    int64_t part;
    Block area;
    // Terms of the sum.
    int64_t begin;
    int64_t end;
  };

  // What lies beyond the last group is one more. A run with bad offsets fails later, so they need
  // only be kept within the operands.
  int64_t GroupEnd(int64_t item, int64_t begin, int64_t size) const {
    if (item == problem_.batch) return size;
    const auto* ends = static_cast<const int32_t*>(buffers_[problem_.offsets_buffer]);
    return std::clamp<int64_t>(ends[item], begin, size);
  }

  Task TaskInRowsOfGroup(int64_t number) const {
    const int64_t column = number / row_blocks_ * blocking_.columns;
    int64_t block = number % row_blocks_;
    for (int64_t item = 0, begin = 0;; ++item) {
      const int64_t end = GroupEnd(item, begin, problem_.m);
      if (const int64_t row = begin + block * blocking_.rows; row < end) {
        const Block area{row, column, std::min(blocking_.rows, end - row),
                         std::min(blocking_.columns, problem_.n - column)};
        return {item, 0, area, 0, item < problem_.batch ? problem_.k : 0};
      }
      block -= CeilDiv(end - std::exchange(begin, end), blocking_.rows);
    }
  }

  Task TaskAt(int64_t number) const {
    if (problem_.cut == GroupCut::kRows) return TaskInRowsOfGroup(number);
    const auto take = [&](int64_t count) { return std::exchange(number, number / count) % count; };
    // The groups of a convolution lie side by side, and share cache lines.
    const int64_t group =
        take(problem_.a.batch_stride < problem_.a.axes.back().stride ? problem_.batch : 1);
    const int64_t row = take(blocking_.row_blocks) * blocking_.rows;
    const int64_t column = take(blocking_.column_blocks) * blocking_.columns;
    const int64_t part = take(blocking_.parts);
    const auto start = [&](int64_t of_part) {
      return std::min(blocking_.depth_blocks * of_part / blocking_.parts * blocking_.depth,
                      problem_.k);
    };
    Task task{number + group,
              part,
              {row, column, std::min(blocking_.rows, problem_.m - row),
               std::min(blocking_.columns, problem_.n - column)},
              start(part),
              problem_.cut == GroupCut::kSum ? 0 : start(part + 1)};
    for (int64_t item = 0; problem_.cut == GroupCut::kSum && item <= task.item; ++item) {
      task.begin = task.end;
      task.end = GroupEnd(item, task.begin, problem_.k);
    }
    return task;
  }

  struct Source {
    Source(const OperandMatrix& matrix, Isa isa)
        : matrix(matrix),
          size(SizeBytes(matrix.dtype)),
          loops(FindProductLoops<Real>(matrix.dtype, isa)),
          copy(FindCopyLoop(matrix.dtype, isa)) {}

    const std::byte* Item(const void* buffer, int64_t item) const {
      return static_cast<const std::byte*>(buffer) +
             (matrix.offset + item * matrix.batch_stride) * size;
    }
    // Of a plain matrix.
    const std::byte* Corner(const std::byte* data, const Block& block) const {
      const auto [row_stride, column_stride] = matrix.grid();
      return data +
             (matrix.taps[0].offset + block.row * row_stride + block.column * column_stride) * size;
    }

    const OperandMatrix& matrix;
    int size;
    ProductLoops<Real> loops;
    CopyLoop copy;
  };

  template <typename T = std::byte>
  T* Own(int64_t place) const {
    return reinterpret_cast<T*>(own_ + place);
  }
  const std::byte* Data(const Source& source) const {
    return source.Item(buffers_[source.matrix.buffer], item_);
  }

  // A group may start within a block that shares a scale.
  Block DepthBlock(int64_t term, int64_t end, int64_t column, int64_t columns) const {
    const int64_t passed = problem_.ScalesBlocks() ? term % blocking_.depth : 0;
    return {term, column, std::min(blocking_.depth - passed, end - term), columns};
  }

  // One for each of some lines of a or b, padded with zeros.
  void PlaceScales(int side, int64_t first, int64_t count, int64_t term, float* to) const {
    const ScaleLayout& layout = problem_.scales[side];
    const float* scales = static_cast<const float*>(buffers_[Gemm::kScaleA + side]) +
                          item_ * layout.item_stride + term / kBlockwiseSide * layout.block_stride;
    if (layout.lines_per_scale == 1) {
      std::copy_n(scales + first, count, to);
    } else {
      for (int64_t i = 0; i < count; ++i)
        to[i] = scales[(first + i) / kBlockwiseSide * layout.line_stride];
    }
    std::fill(to + count, to + Padded(count), 0.0F);
  }

  // Gives a block the type that is multiplied. Its lines are `pitch` apart, and are its columns if
  // it runs `down`. It is padded with zeros to `lines` of `length`.
  void Fetch(const Source& source, const std::byte* data, const Block& block, bool down,
             std::byte* to, int64_t pitch, int64_t lines = 0, int64_t length = 0) const {
    const int size = blocking_.size;
    const auto [given_lines, given] =
        down ? std::pair(block.columns, block.rows) : std::pair(block.rows, block.columns);
    const Grid grid = down ? Grid{1, pitch} : Grid{pitch, 1};
    const auto widen = size == 2 ? source.loops.widen_to_bf16 : source.loops.widen;
    if (source.size == size) {
      source.matrix.Gather(data, block, to, grid, source.copy);
    } else {
      source.matrix.Gather(data, block, Own(places_.stored), grid, source.copy);
      widen(to, Own(places_.stored), (given_lines - 1) * pitch + given);
    }
    for (int64_t line = length > given ? 0 : given_lines; line < std::max(lines, given_lines);
         ++line) {
      const int64_t kept = line < given_lines ? given : 0;
      std::memset(to + (line * pitch + kept) * size, 0, (std::max(length, given) - kept) * size);
    }
  }

  void PackB(const std::byte* data, const Block& block, std::byte* to) const {
    const int64_t panel = blocking_.panel;
    const int64_t depth = blocking_.depth;
    const int size = blocking_.size;
    const bool pairs = blocking_.method == kBf16;
    const CopyLoop copy = FindCopyLoop(size == 8 ? DType::kF64 : DType::kF32, program_.isa_);
    std::byte* const widened = Own(places_.widened);
    if (problem_.b.RunsDown() || (!pairs && block.columns <= panel)) {
      for (int64_t column = 0; column < block.columns;
           column += panel, to += depth * panel * size) {
        const Block part{block.row, block.column + column, block.rows,
                         std::min(panel, block.columns - column)};
        if (!pairs) {
          Fetch(b_, data, part, false, to, panel, 0, Padded(part.columns));
          continue;
        }
        Fetch(b_, data, part, true, widened, depth + Bf16Block::kDepthStep, panel, depth);
        copy(to, {panel, 1}, widened, {1, (depth + Bf16Block::kDepthStep) / 2}, depth / 2, panel);
      }
      return;
    }
    const int64_t pitch = RoundUp(block.columns, panel);
    for (int64_t row = 0; row < (pairs ? depth : block.rows); row += kPackedRows) {
      const int64_t rows = std::min(kPackedRows, block.rows - row);
      if (rows > 0) {
        Fetch(b_, data, {block.row + row, block.column, rows, block.columns}, false, widened, pitch,
              pairs ? kPackedRows : 0, pitch);
      } else {
        std::memset(widened, 0, kPackedRows * pitch * size);
      }
      for (int64_t column = 0; column < pitch; column += panel) {
        std::byte* const target = to + (column * depth + row * panel) * size;
        const std::byte* const source = widened + column * size;
        if (!pairs) copy(target, {panel, 1}, source, {pitch, 1}, rows, panel);
        for (int64_t i = 0; pairs && i < kPackedRows; i += 2)
          b_.loops.interleave(target + i * panel * size, source + i * pitch * size,
                              source + (i + 1) * pitch * size, panel);
      }
    }
  }

  int64_t PackedOffset(int64_t item, const Block& block) const {
    return (problem_.b.batch_stride == 0 ? 0 : item) * program_.PackedItemBytes() +
           (block.row * RoundUp(problem_.n, blocking_.panel) + block.column * blocking_.depth) *
               blocking_.size;
  }

  const std::byte* Packed(int64_t item, const Block& block) const {
    return static_cast<const std::byte*>(buffers_[problem_.b.buffer]) + PackedOffset(item, block);
  }

  Stripes PackedStripes(int64_t item, const Block& block) const {
    constexpr int64_t kBytes = 8 * kLineBytes;
    return {Packed(item, block),
            RoundUp(block.columns, blocking_.panel) * blocking_.depth * blocking_.size / kBytes,
            kBytes, kBytes};
  }

  Stripes StripesOf(const Source& source, int64_t item, const Block& block) const {
    const OperandMatrix& matrix = source.matrix;
    if (!matrix.IsPlain() || block.rows == 0) return {};
    const auto [row_stride, column_stride] = matrix.grid();
    const std::byte* corner = source.Corner(source.Item(buffers_[matrix.buffer], item), block);
    return matrix.RunsDown()
               ? Stripes{corner, block.columns, block.rows * source.size,
                         column_stride * source.size}
               : Stripes{corner, block.rows, block.columns * source.size, row_stride * source.size};
  }

  const void* PlaceB(const Block& block) {
    if (blocking_.packs_ahead) return Packed(item_, block);
    if (blocking_.method == kByRows || blocking_.method == kInOrder)
      return b_.Corner(Data(b_), block);
    // The next task often wants the same block.
    const std::tuple wanted(Data(b_), block.row, block.column);
    if (std::exchange(held_, wanted) == wanted) return Own(places_.b);
    if (blocking_.PacksB()) {
      PackB(Data(b_), block, Own(places_.b));
    } else {
      Fetch(b_, Data(b_), block, false, Own(places_.b), Pitch(block.columns));
    }
    return Own(places_.b);
  }

  std::pair<const Real*, Grid> PlaceA(const Block& block) const {
    const OperandMatrix& a = problem_.a;
    const Blocking::Method method = blocking_.method;
    const int64_t length = method == kBf16     ? blocking_.depth
                           : method == kByRows ? Padded(block.columns)
                                               : block.columns;
    const int64_t rows = program_.PaddedRows(block.rows);
    if (a.IsPlain() && a_.size == blocking_.size && !a.RunsDown() && length == block.columns &&
        rows == block.rows && (method != kBf16 || a.grid().row_stride == length)) {
      return {reinterpret_cast<const Real*>(a_.Corner(Data(a_), block)), a.grid()};
    }
    const bool down = method == kTiles && a.RunsDown();
    const int64_t pitch = method == kBf16 ? length : Pitch(down ? block.rows : length);
    Fetch(a_, Data(a_), block, down, Own(places_.a), pitch, down ? 0 : rows, down ? 0 : length);
    return {Own<Real>(places_.a), down ? Grid{1, pitch} : Grid{pitch, 1}};
  }

  absl::Status MultiplyAndScale(const Block& strip, const Block& of_b, const void* b, Real* sums,
                                int64_t pitch, bool accumulates) {
    if (problem_.scales.empty()) return Multiply(strip, of_b, b, sums, pitch, accumulates);
    GO_RETURN_IF_ERROR(Multiply(strip, of_b, b, Own<Real>(places_.unscaled), pitch, false));
    float* const of_columns = Own<float>(places_.scales);
    float* const of_rows = of_columns + Padded(strip.columns);
    PlaceScales(0, strip.row, strip.rows, of_b.row, of_rows);
    // Only FP8 has scales, so the sums are f32.
    scale_({strip.rows, Padded(strip.columns), Own<float>(places_.unscaled), of_rows, of_columns,
            reinterpret_cast<float*>(sums), pitch, accumulates});
    return absl::OkStatus();
  }

  absl::Status Multiply(const Block& strip, const Block& of_b, const void* b, Real* sums,
                        int64_t pitch, bool accumulates) {
    const Blocking::Method method = blocking_.method;
    if (!blocking_.PacksB() && !accumulates) {
      const int64_t kept = method == kFilterGradient ? 0 : strip.columns;
      for (int64_t row = 0; kept < Padded(strip.columns) && row < strip.rows; ++row)
        std::fill(sums + row * pitch + kept, sums + row * pitch + Padded(strip.columns), Real{0});
    }
    if (method == kFilter || method == kFilterGradient) {
      Filter(strip, of_b, sums, pitch);
      return absl::OkStatus();
    }
    const auto [a, grid] = PlaceA({strip.row, of_b.row, strip.rows, of_b.rows});
    if (method == kBf16) {
      return program_.blocks_
          .at({program_.PaddedRows(strip.rows), pitch, blocking_.depth, accumulates})
          .Run(a, b, reinterpret_cast<float*>(sums), Own(places_.rest));
    }
    TileProduct<Real> product{strip.rows, strip.columns, of_b.rows, a,          grid, b,
                              0,          sums,          pitch,     accumulates};
    if (method != kTiles) {
      product.b_stride =
          method == kByRows ? problem_.b.grid().column_stride : problem_.b.grid().row_stride;
      (method == kByRows ? b_.loops.multiply_by_rows : b_.loops.multiply_in_order)(product);
      return absl::OkStatus();
    }
    const int64_t panel = product.b_stride = blocking_.panel;
    product.ahead = ahead_;
    for (int64_t column = 0; column < strip.columns; column += panel) {
      product.n = RoundUp(std::min(panel, strip.columns - column), kLoopStep);
      product.b = static_cast<const Real*>(b) + column * blocking_.depth;
      product.result = sums + column;
      b_.loops.multiply(product);
    }
    return absl::OkStatus();
  }

  void Filter(const Block& strip, const Block& of_b, Real* sums, int64_t pitch) const {
    using Tap = typename cpu::Filter<Real>::Tap;
    const OperandMatrix& a = problem_.a;
    const bool forward = blocking_.method == kFilter;
    const Block& pixels = forward ? strip : of_b;
    Real* const by_tap = forward ? Own<Real>(places_.b) : sums;
    Real* const by_pixel = forward ? sums : Own<Real>(places_.b);
    Tap* const taps = Own<Tap>(places_.rest);
    const std::byte* const data = Data(a_);
    a.ForEachSegment(
        pixels.row, pixels.row + pixels.rows, 0, std::ssize(a.taps),
        [&](const OperandMatrix::Segment& segment) {
          size_t count = 0;
          for (int64_t i = 0; i < std::ssize(a.taps); ++i) {
            if (a.taps[i].Covers(segment.point))
              taps[count++] = {data + (segment.offset + a.taps[i].offset + strip.column) * a_.size,
                               by_tap + i * pitch};
          }
          (forward ? a_.loops.filter
                   : a_.loops.filter_gradient)({{taps, count},
                                                a.axes.back().stride,
                                                by_pixel + (segment.line - pixels.row) * pitch,
                                                pitch,
                                                segment.count,
                                                strip.columns});
        });
  }

  void DeliverZeros(const Block& area, int64_t pitch) const {
    const int64_t end = area.row + area.rows;
    for (int64_t top = area.row; top < end; top += blocking_.strip) {
      const int64_t rows = std::min(blocking_.strip, end - top);
      std::fill_n(Own<Real>(places_.sums), rows * pitch, Real{0});
      Deliver({top, area.column, rows, area.columns}, Own<Real>(places_.sums), pitch);
    }
  }

  void Deliver(Block strip, Real* sums, int64_t pitch) const {
    if (problem_.cut != GroupCut::kRows) strip.row += item_ * problem_.m;
    if (blocking_.parts == 1) return Finish(strip, sums, pitch);
    for (int64_t i = 0; i < strip.rows; ++i)
      std::copy_n(
          sums + i * pitch, strip.columns,
          shared_ + ((strip.row + i) * blocking_.parts + part_) * Pitch(problem_.n) + strip.column);
  }

  void Finish(const Block& area, Real* sums, int64_t pitch) const {
    program_.finish_.RunArea(buffers_, Own(places_.rest), area,
                             {reinterpret_cast<std::byte*>(sums), pitch * int64_t{sizeof(Real)}});
  }

  const ProductProgram& program_;
  const Multiplication& problem_;
  const Blocking& blocking_;
  const ProductProgram::Places& places_;
  const std::span<void* const> buffers_;
  Real* const shared_;  // [batch * m, parts, pitch]
  std::byte* own_;
  const Source a_;
  const Source b_;
  const ScalingLoop scale_;
  int64_t row_blocks_ = 0;  // of all groups
  int64_t item_ = 0;
  int64_t part_ = 0;
  std::tuple<const std::byte*, int64_t, int64_t> held_ = {};  // which block of b
  std::array<Stripes, 3> ahead_ = {};
};

namespace {

template <typename Real>
absl::Status RunTasks(ProductWorker<Real> first, const Blocking& blocking,
                      const Multiplication& problem) {
  const int64_t tasks = first.CountTasks();
  const int64_t rows = problem.batch * problem.m;
  absl::Status status;
  if (blocking.threads == 1) {
    for (int64_t task = 0; task < tasks; ++task) GO_RETURN_IF_ERROR(first.RunTask(task));
    for (int64_t row = 0; blocking.parts > 1 && row < rows; ++row) first.MergeParts(row);
    return status;
  }
#pragma omp parallel num_threads(blocking.threads)
  {
    ProductWorker<Real> worker = first;
    worker.SetThread(omp_get_thread_num());
    absl::Status own;
    // NOLINTNEXTLINE(bugprone-branch-clone): groups differ in size, and so do their tasks.
    if (problem.cut == GroupCut::kNone) {
#pragma omp for schedule(static) nowait
      for (int64_t task = 0; task < tasks; ++task) own.Update(worker.RunTask(task));
    } else {
#pragma omp for schedule(dynamic) nowait
      for (int64_t task = 0; task < tasks; ++task) own.Update(worker.RunTask(task));
    }
    if (!own.ok()) {
#pragma omp critical
      status = own;
    }
    if (blocking.parts > 1) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
      for (int64_t row = 0; row < rows; ++row) worker.MergeParts(row);
    }
  }
  return status;
}

}  // namespace

ProductProgram::ProductProgram(Multiplication problem, Isa isa, int threads)
    : problem_(std::move(problem)),
      isa_(isa),
      blocking_(problem_, isa, threads),
      finish_(problem_.finish, isa) {}

absl::StatusOr<ProductProgram> ProductProgram::Make(Multiplication problem, Isa isa, int threads) {
  ProductProgram program(std::move(problem), isa, threads);
  const Blocking& blocking = program.blocking_;
  const auto last = [](int64_t whole, int64_t block) { return (whole - 1) % block + 1; };
  std::vector heights = {blocking.strip, last(program.problem_.m, blocking.strip)};
  if (program.problem_.cut == GroupCut::kRows) {
    heights.pop_back();
    for (int64_t rows = Blocking::kGroupRowStep; rows < blocking.strip;
         rows += Blocking::kGroupRowStep)
      heights.push_back(rows);
  }
  const int variants = blocking.revisits && program.problem_.scales.empty() ? 4 : 2;
  for (const int64_t rows : heights) {
    for (int variant = 0; blocking.method == kBf16 && variant < variants; ++variant) {
      const Bf16Block::Shape shape{
          rows,
          program.SumPitch((variant & 1) != 0 ? last(program.problem_.n, blocking.columns)
                                              : blocking.columns),
          blocking.depth, variant >= 2};
      if (program.blocks_.contains(shape)) continue;
      GO_ASSIGN_OR_RETURN(program.blocks_[shape], Bf16Block::Choose(shape));
    }
  }
  program.PlaceArrays();
  return program;
}

absl::Status ProductProgram::Compile() {
  for (auto& [shape, block] : blocks_) GO_RETURN_IF_ERROR(block.Compile());
  return absl::OkStatus();
}

int64_t ProductProgram::SumPitch(int64_t columns) const {
  return blocking_.method == kBf16 ? RoundUp(columns, blocking_.panel) : Pitch(columns);
}

int64_t ProductProgram::PaddedRows(int64_t rows) const {
  return blocking_.method == kBf16 && problem_.cut == GroupCut::kRows
             ? std::min(RoundUp(rows, Blocking::kGroupRowStep), blocking_.strip)
             : rows;
}

void ProductProgram::PlaceArrays() {
  const auto [method, depth, strip, columns] =
      std::tuple(blocking_.method, blocking_.depth, blocking_.strip, blocking_.columns);
  const bool filters = method == kFilter || method == kFilterGradient;
  const int64_t of_a = filters            ? 0
                       : method == kTiles ? Pitch(strip) * Pitch(depth)
                                          : strip * Pitch(depth);
  const int64_t of_b = filters                                        ? depth * Pitch(columns)
                       : blocking_.PacksB() && !blocking_.packs_ahead ? depth * columns
                                                                      : 0;
  const int64_t staged =
      filters ? of_b
      : !blocking_.PacksB()
          ? 0
          : std::max(kPackedRows * columns, (depth + Bf16Block::kDepthStep) * blocking_.panel);
  const int narrowest = std::min(SizeBytes(problem_.a.dtype), SizeBytes(problem_.b.dtype));
  int64_t rest =
      std::max(finish_.WorkerBytes(),
               filters ? std::ssize(problem_.a.taps) * int64_t{sizeof(Filter<float>::Tap)} : 0);
  for (const auto& [shape, block] : blocks_) rest = std::max(rest, block.ScratchBytes());
  const auto take = [&](int64_t size_bytes) {
    return std::exchange(places_.end, places_.end + RoundUp(size_bytes, kLineBytes));
  };
  places_.a = take(of_a * blocking_.size);
  places_.b = take(of_b * blocking_.size);
  places_.stored =
      take(narrowest < blocking_.size ? std::max(of_a, staged) * blocking_.size / 2 : 0);
  places_.widened = take(filters ? 0 : staged * blocking_.size);
  // The finishing kernel may read a step past the end.
  places_.sums =
      take(((blocking_.revisits ? RoundUp(blocking_.rows, strip) : strip) * SumPitch(columns) +
            kLoopStep) *
           SumBytes());
  const int64_t scale_bytes = problem_.scales.empty() ? 0 : SumBytes();
  places_.unscaled = take(strip * SumPitch(columns) * scale_bytes);
  places_.scales = take((Padded(columns) + Padded(strip)) * scale_bytes);
  places_.rest = take(rest);
}

int64_t ProductProgram::SharedBytes() const {
  return blocking_.parts == 1
             ? 0
             : problem_.batch * problem_.m * blocking_.parts * Pitch(problem_.n) * SumBytes();
}

int64_t ProductProgram::ScratchBytes() const {
  return SharedBytes() + blocking_.threads * places_.end;
}

absl::Status ProductProgram::Run(std::span<void* const> buffers, std::byte* scratch) const {
  return blocking_.size == 8
             ? RunTasks(ProductWorker<double>(*this, buffers, scratch), blocking_, problem_)
             : RunTasks(ProductWorker<float>(*this, buffers, scratch), blocking_, problem_);
}

int64_t ProductProgram::PackedItemBytes() const {
  return blocking_.depth_blocks * blocking_.depth * RoundUp(problem_.n, blocking_.panel) *
         blocking_.size;
}

int64_t ProductProgram::PackedBytes() const {
  return blocking_.packs_ahead
             ? RoundUp((problem_.b.batch_stride == 0 ? 1 : problem_.batch) * PackedItemBytes(),
                       kLineBytes)
             : 0;
}

Ints ProductProgram::PackedLayout() const {
  const OperandMatrix& b = problem_.b;
  Ints layout = {PackedBytes(),  problem_.n,           problem_.k,
                 blocking_.size, blocking_.depth,      blocking_.panel,
                 b.offset,       b.batch_stride,       b.width,
                 b.stride,       b.transposed ? 1 : 0, std::ssize(b.taps)};
  for (const OperandMatrix::Tap& tap : b.taps) layout.push_back(tap.offset);
  for (const auto [size, stride] : b.axes) layout.insert(layout.end(), {size, stride});
  return layout;
}

void ProductProgram::Pack(const std::byte* b, std::byte* packed, std::byte* scratch) const {
  const int64_t panels = CeilDiv(problem_.n, blocking_.panel);
  const auto pack = [&](auto worker) {
#pragma omp parallel num_threads(blocking_.threads) firstprivate(worker)
    {
      worker.SetThread(omp_get_thread_num());
#pragma omp for schedule(static)
      for (int64_t i = 0; i < (problem_.b.batch_stride == 0 ? 1 : problem_.batch) * panels; ++i)
        worker.PackAhead(i / panels, i % panels * blocking_.panel, b, packed);
    }
  };
  blocking_.size == 8 ? pack(ProductWorker<double>(*this, {}, scratch))
                      : pack(ProductWorker<float>(*this, {}, scratch));
}

}  // namespace graphopt::cpu
