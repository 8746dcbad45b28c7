// An operand of a product where it lies: a strided matrix, or the windows of some images.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "kernels/internal/cpu/layout.h"

namespace graphopt::cpu {

// Each of its *lines* is a point of a grid, such as a pixel, and holds `width` elements for each
// tap. The lines are its rows, or its columns if it is `transposed`.
struct OperandMatrix {
  static constexpr int kMostAxes = 4;
  using Point = std::array<int64_t, kMostAxes>;

  struct Axis {
    int64_t size;
    int64_t stride;
  };
  // Outside a box of the grid it lies in the padding, and is zero.
  struct Tap {
    int64_t offset = 0;
    Point first = {};
    Point end = {INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX};

    bool Covers(const Point& point) const {
      bool inside = true;
      for (int i = 0; i < kMostAxes; ++i) inside &= point[i] >= first[i] && point[i] < end[i];
      return inside;
    }
  };
  // Some lines in a row, over which no tap comes or goes.
  struct Segment {
    int64_t line;
    int64_t count;
    int64_t offset;
    Point point;
  };

  // Joins the axes that no tap tells apart, so that a 1 x 1 convolution is a plain matrix.
  void Simplify();
  bool IsPlain() const {
    return axes.size() == 1 && taps.size() == 1 && taps[0].first[0] <= 0 &&
           taps[0].end[0] >= axes[0].size;
  }
  // From one row and one column to the next, wherever those lie evenly.
  Grid grid() const {
    return transposed ? Grid{stride, axes.back().stride} : Grid{axes.back().stride, stride};
  }
  bool RunsDown() const { return grid().column_stride != 1; }

  template <typename F>
  void ForEachSegment(int64_t line, int64_t end, int64_t first_tap, int64_t end_tap,
                      const F& visit) const {
    const size_t last = axes.size() - 1;
    Point point = {};
    for (int64_t rest = line, i = std::ssize(axes); i-- > 0; rest /= axes[i].size)
      point[i] = rest % axes[i].size;
    while (line < end) {
      int64_t stop = std::min(axes[last].size, point[last] + end - line);
      for (int64_t tap = first_tap; tap < end_tap; ++tap) {
        for (const int64_t edge : {taps[tap].first[last], taps[tap].end[last]})
          stop = edge > point[last] ? std::min(stop, edge) : stop;
      }
      int64_t at = 0;
      for (size_t i = 0; i <= last; ++i) at += point[i] * axes[i].stride;
      visit(Segment{line, stop - point[last], at, point});
      line += stop - point[last];
      point[last] = stop;
      for (size_t i = last; i > 0 && point[i] == axes[i].size; ++point[--i]) point[i] = 0;
    }
  }

  // Copies a block of the matrix at `data`, without changing its dtype.
  void Gather(const std::byte* data, Block block, std::byte* to, Grid to_grid, CopyLoop copy) const;

  DType dtype = DType::kF32;
  int buffer = 0;
  int64_t offset = 0;
  int64_t batch_stride = 0;
  std::vector<Axis> axes;
  std::vector<Tap> taps = {{}};
  int64_t width = 1;
  int64_t stride = 1;  // within a tap
  bool transposed = false;
};

}  // namespace graphopt::cpu
