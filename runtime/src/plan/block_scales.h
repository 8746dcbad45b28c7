// The layout in which matrix hardware reads the e8m0 scales of an operand's blocks.
#pragma once

#include <cstdint>

#include "ir/internal/core/node_writer.h"

namespace graphopt {

// The scales of `lines` rows of a, or columns of b, of `blocks` blocks each. They are padded with
// zero bytes to whole tiles, which follow each other in row-major order. Within a tile, lines that
// are kLinesPerBand apart are neighbours.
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

}  // namespace graphopt
