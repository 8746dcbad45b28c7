#include "runtime/src/backends/cpu/operand_matrix.h"

#include <functional>
#include <utility>

namespace graphopt::cpu {

void OperandMatrix::Simplify() {
  const auto is_free = [&](size_t axis) {
    return std::ranges::all_of(taps, [&](const Tap& tap) {
      return tap.first[axis] <= 0 && tap.end[axis] >= axes[axis].size;
    });
  };
  for (size_t i = axes.size(); i-- > 1;) {
    const auto [outer, inner] = std::pair(axes[i - 1], axes[i]);
    if (!is_free(i - 1) || !is_free(i) ||
        (outer.size > 1 && inner.size > 1 && outer.stride != inner.stride * inner.size))
      continue;
    axes[i - 1] = {outer.size * inner.size, inner.size > 1 ? inner.stride : outer.stride};
    axes.erase(axes.begin() + i);
    for (Tap& tap : taps) {
      for (size_t j = i; j + 1 < kMostAxes; ++j) {
        tap.first[j] = tap.first[j + 1];
        tap.end[j] = tap.end[j + 1];
      }
      tap.first[i - 1] = tap.first.back() = 0;
      tap.end[i - 1] = tap.end.back() = INT64_MAX;
    }
  }
  if (width == 1) stride = 1;
  const auto follows = [&](const Tap& one, const Tap& next) {
    return next.offset == one.offset + width * stride && next.first == one.first &&
           next.end == one.end;
  };
  if (std::ranges::adjacent_find(taps, std::not_fn(follows)) == taps.end()) {
    width *= std::ssize(taps);
    taps.resize(1);
  }
}

void OperandMatrix::Gather(const std::byte* data, Block block, std::byte* to, Grid to_grid,
                           CopyLoop copy) const {
  static constexpr int64_t kZero = 0;
  if (transposed) {
    block = {block.column, block.row, block.columns, block.rows};
    std::swap(to_grid.row_stride, to_grid.column_stride);
  }
  const int size = SizeBytes(dtype);
  const int64_t end = block.column + block.columns;
  const int64_t first_tap = block.column / width;
  const int64_t end_tap = CeilDiv(end, width);
  ForEachSegment(block.row, block.row + block.rows, first_tap, end_tap,
                 [&](const Segment& segment) {
                   // Taps that follow one another in memory, or in the padding, are copied as one.
                   for (int64_t tap = first_tap, next = 0; tap < end_tap; tap = next) {
                     const bool inside = taps[tap].Covers(segment.point);
                     for (next = tap + 1;
                          next < end_tap && taps[next].Covers(segment.point) == inside &&
                          (!inside || taps[next].offset == taps[next - 1].offset + width * stride);)
                       ++next;
                     const int64_t column = std::max(block.column, tap * width);
                     const int64_t source =
                         segment.offset + taps[tap].offset + (column - tap * width) * stride;
                     const int64_t target = (segment.line - block.row) * to_grid.row_stride +
                                            (column - block.column) * to_grid.column_stride;
                     copy(to + target * size, to_grid,
                          inside ? static_cast<const void*>(data + source * size) : &kZero,
                          inside ? Grid{axes.back().stride, stride} : Grid{0, 0}, segment.count,
                          std::min(end, next * width) - column);
                   }
                 });
}

}  // namespace graphopt::cpu
