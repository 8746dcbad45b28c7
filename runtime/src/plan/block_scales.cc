#include "runtime/src/plan/block_scales.h"

#include <vector>

#include "kernels/internal/kernel.h"

namespace graphopt {

int64_t BlockScales::padded_lines() const { return RoundUp(lines, kLinesPerTile); }
int64_t BlockScales::padded_blocks() const { return RoundUp(blocks, kBlocksPerTile); }

ValueId ViewOverTiles(NodeWriter& add, ValueId scales, BlockScales shape) {
  const int64_t lines = shape.padded_lines();
  const int64_t blocks = shape.padded_blocks();
  // As bytes, because e8m0 has no zero.
  ValueId bytes = add(Op::kBitcast, {scales, DType::kU8});
  const auto pad = [&](int dim, const Ints& padding) {
    if (padding[dim] == 0) return;
    bytes = add(Op::kCat, {std::vector{bytes, add(Op::kFull, {padding, 0, DType::kU8})}, dim});
  };
  pad(1, {shape.lines, blocks - shape.blocks});
  pad(0, {lines - shape.lines, blocks});

  const Ints split = {lines / BlockScales::kLinesPerTile,
                      BlockScales::kLinesPerTile / BlockScales::kLinesPerBand,
                      BlockScales::kLinesPerBand, blocks / BlockScales::kBlocksPerTile,
                      BlockScales::kBlocksPerTile};
  const Ints swap = {0, 3, 2, 1, 4};  // its own inverse
  const ValueId tiles = add(
      Op::kBitcast, {add(Op::kPermute, {add(Op::kReshape, {bytes, split}), swap}), DType::kE8M0});
  const ValueId padded = add(Op::kReshape, {add(Op::kPermute, {tiles, swap}), Ints{lines, blocks}});
  return add(Op::kSlice, {add(Op::kSlice, {padded, 0, 0, shape.lines}), 1, 0, shape.blocks});
}

ValueId TilesOf(const Graph& graph, ValueId view) {
  while (IsView(OpOf(graph, graph.producer(view)))) view = graph.operand(graph.producer(view), 0);
  return view;
}

}  // namespace graphopt
