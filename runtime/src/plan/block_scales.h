// The layouts in which matrix hardware reads the scales of an operand's blocks.
#pragma once

#include <cstdint>

#include "ir/internal/core/node_writer.h"
#include "runtime/src/plan/work.h"

namespace graphopt {

// The e8m0 scales of `lines` rows of a, or columns of b, of `blocks` blocks each. They are padded
// with zero bytes to whole tiles, which follow each other in row-major order. Within a tile, lines
// that are kLinesPerBand apart are neighbours.
struct BlockScales {
  static constexpr int64_t kLinesPerTile = 128;
  static constexpr int64_t kLinesPerBand = 32;
  static constexpr int64_t kBlocksPerTile = 4;

  int64_t lines = 0;
  int64_t blocks = 0;

  int64_t padded_lines() const;
  int64_t padded_blocks() const;
  int64_t size_bytes() const { return padded_lines() * padded_blocks(); }
};

// Gives a value equal to `scales`, of that shape, which is a view of a value in the layout.
ValueId ViewOverTiles(NodeWriter& add, ValueId scales, BlockScales shape);
// That value in the layout, given any view of it.
ValueId TilesOf(const Graph& graph, ValueId view);

// Where the f32 scales of one operand lie, if they are kRow or kBlockwise. As cuBLASLt wants it,
// those of neighbouring lines are neighbours, and those of tiles run along the sum.
struct ScaleLayout {
  ScaleLayout(const Gemm& gemm, int side);

  int64_t lines_per_scale = 1;
  int64_t item_stride = 0;
  int64_t line_stride = 1;
  int64_t block_stride = 0;
  int64_t size_bytes = 0;    // with any padding, which is never read
  int64_t needed_bytes = 0;  // without it
};

// Swaps the last two dims.
ValueId Transposed(NodeWriter& add, ValueId matrices, int rank);
// An operand times its scales, in `dtype`. They must have as many dims as it has.
ValueId Dequantized(NodeWriter& add, const Args& args, const ProductTypes& types, int side,
                    DType dtype);

}  // namespace graphopt
