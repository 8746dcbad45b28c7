#include "runtime/src/plan/block_scales.h"

#include <algorithm>
#include <array>
#include <utility>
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

ScaleLayout::ScaleLayout(const Gemm& gemm, int side) {
  constexpr int64_t kTileStrideStep = 4;
  const bool by_blocks = gemm.scaling == Gemm::Scaling::kBlockwise;
  const int64_t blocks = by_blocks ? CeilDiv(gemm.k, kBlockwiseSide) : 1;
  if (gemm.tiled[side]) lines_per_scale = kBlockwiseSide;
  const int64_t lines = CeilDiv(side == 0 ? gemm.m : gemm.n, lines_per_scale);
  if (gemm.tiled[side]) line_stride = RoundUp(blocks, kTileStrideStep);
  if (by_blocks) block_stride = gemm.tiled[side] ? 1 : lines;
  const int64_t of_item = lines * std::max(line_stride, blocks);
  const bool shared =
      gemm.cut == GroupCut::kSum ? by_blocks : gemm.cut == GroupCut::kRows && side == 0;
  if (!shared) item_stride = of_item;
  const int64_t bytes = (shared ? 1 : gemm.batch) * SizeBytes(DType::kF32);
  size_bytes = of_item * bytes;
  needed_bytes = lines * blocks * bytes;
}

ValueId Transposed(NodeWriter& add, ValueId matrices, int rank) {
  return add(Op::kPermute, {matrices, rank == 2 ? Ints{1, 0} : Ints{0, 2, 1}});
}

// It works on lines as rows, which is how a library will want them.
ValueId Dequantized(NodeWriter& add, const Args& args, const ProductTypes& types, int side,
                    DType dtype) {
  Ints shape = types.operands[side].shape;
  Ints scale_shape = types.scales[side].shape;
  std::array<int64_t, 2> block = types.Block(side);
  const int rank = static_cast<int>(shape.size());
  const auto flip = [&](ValueId value) { return side == 0 ? value : Transposed(add, value, rank); };
  if (side == 1) {
    for (Ints* dims : {&shape, &scale_shape}) std::swap((*dims)[rank - 2], (*dims)[rank - 1]);
    std::swap(block[0], block[1]);
  }
  Ints apart(shape.begin(), shape.end() - 2);
  Ints split = apart;
  Ints spread = apart;
  for (const int i : {0, 1}) {
    const int64_t count = scale_shape[rank - 2 + i];
    apart.insert(apart.end(), {count, 1});
    split.insert(split.end(), {count, block[i]});
    spread.push_back(count * block[i]);
  }
  const auto wide = [&](ValueId value) { return add(Op::kCast, {value, DType::kF32}); };
  const ValueId data = flip(args[side].value());
  ValueId scales = wide(add(Op::kReshape, {flip(args[gemm_arg::kScaleA + side].value()), apart}));
  const auto rounded = [&](ValueId value) {
    return dtype == DType::kF32 ? value : add(Op::kCast, {value, dtype});
  };
  if (spread == shape) {
    const ValueId scaled = add(Op::kMul, {wide(add(Op::kReshape, {data, split})), scales});
    return flip(add(Op::kReshape, {rounded(scaled), shape}));
  }
  scales = add(Op::kReshape, {add(Op::kExpand, {scales, split}), spread});
  for (const int dim : {rank - 2, rank - 1}) scales = add(Op::kSlice, {scales, dim, 0, shape[dim]});
  return flip(rounded(add(Op::kMul, {wide(data), scales})));
}

}  // namespace graphopt
