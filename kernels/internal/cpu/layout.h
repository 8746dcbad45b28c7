// Where the blocks of a kernel lie in one of its buffers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/internal/cpu/loops.h"

namespace graphopt::cpu {

// A rectangle of a kernel's points.
struct Block {
  int64_t row;
  int64_t column;
  int64_t rows;
  int64_t columns;

  int64_t size() const { return rows * columns; }
};

// A part of a block over which an access has fixed strides.
struct Piece {
  Block part;  // from the block's corner
  int64_t offset;
  Grid grid;
};

// An access, with the dims merged that it steps through evenly, so that its pieces are large.
class Layout {
 public:
  Layout() = default;
  Layout(const Kernel& kernel, const Access& access) : offset_(access.offset), end_(offset_ + 1) {
    for (int i = 0; i < std::ssize(kernel.dims); ++i) {
      std::vector<Dim>& dims = i < kernel.num_row_dims ? rows_ : columns_;
      Dim dim{kernel.dims[i], access.strides[i]};
      end_ += std::max<int64_t>(dim.stride, 0) * (dim.size - 1);
      if (!dims.empty() && dims.back().stride == dim.stride * dim.size) {
        dim.size *= dims.back().size;
        dims.pop_back();
      }
      dims.push_back(dim);
    }
    if (rows_.empty()) rows_.push_back({1, 0});
  }

  // One past the last element that it touches.
  int64_t end() const { return end_; }

  // The piece that starts at a point of the block.
  Piece PieceAt(const Block& block, int64_t row = 0, int64_t column = 0) const {
    const auto [row_offset, rows] = Locate(rows_, block.row + row);
    const auto [column_offset, columns] = Locate(columns_, block.column + column);
    return {
        {row, column, std::min(rows, block.rows - row), std::min(columns, block.columns - column)},
        offset_ + row_offset + column_offset,
        {rows_.back().stride, columns_.back().stride}};
  }

  template <typename F>
  void ForEachPiece(const Block& block, const F& visit) const {
    Piece piece{};
    for (int64_t row = 0; row < block.rows; row += piece.part.rows) {
      for (int64_t column = 0; column < block.columns; column += piece.part.columns) {
        piece = PieceAt(block, row, column);
        visit(piece);
      }
    }
  }

 private:
  struct Dim {
    int64_t size;
    int64_t stride;
  };

  // The offset of a point, and how many points lie in a line from it on.
  [[gnu::always_inline]] static std::pair<int64_t, int64_t> Locate(const std::vector<Dim>& dims,
                                                                   int64_t index) {
    if (dims.size() == 1) return {index * dims[0].stride, dims[0].size - index};
    const int64_t run = dims.back().size - index % dims.back().size;
    int64_t offset = 0;
    for (size_t i = dims.size() - 1; i > 0; index /= dims[i--].size)
      offset += index % dims[i].size * dims[i].stride;
    return {offset + index * dims[0].stride, run};
  }

  std::vector<Dim> rows_;
  std::vector<Dim> columns_;
  int64_t offset_ = 0;
  int64_t end_ = 0;
};

// Whether the piece is the whole block, with each row dense.
inline bool HasDenseRows(const Piece& piece, const Block& block) {
  return piece.part.size() == block.size() && piece.grid.column_stride == 1;
}

}  // namespace graphopt::cpu
