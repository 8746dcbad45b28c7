// The scales and the groups of graphopt.gemm and graphopt.grouped_gemm. docs/ops.md defines them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "ir/internal/ops/ops.h"

namespace graphopt {

// A grouped gemm's arguments are a gemm's up to here.
inline constexpr int kOffsArg = gemm_arg::kFastAccum + 1;
// How many terms, and in a tile how many rows or columns, share an f32 scale.
inline constexpr int64_t kBlockwiseSide = 128;

inline constexpr std::string_view kBadOffsets =
    "the offsets of a grouped product must not fall, and must lie within the dim that they cut";

// kOuter scales are constant along the sum.
enum class ScaleKind : uint8_t { kNone, kOuter, kMx, kBlockwise };

struct ProductTypes {
  // Side 0 is a, whose *lines* are its rows. Those of b are its columns.
  std::array<TensorType, 2> operands;
  std::array<TensorType, 2> scales;
  bool grouped = false;

  ScaleKind Kind() const;
  // How many rows, and how many columns, of an operand share a scale.
  std::array<int64_t, 2> Block(int side) const;
};

// For a call that has scales.
ProductTypes TypesOfProduct(Op op, const Call& call);
ScaleKind ScaleKindOf(Op op, const Call& call);

// The dim that the offsets of a grouped product divide.
enum class GroupCut : uint8_t { kNone, kRows, kColumns, kSum };

constexpr GroupCut CutOf(int rank_a, int rank_b) {
  if (rank_a == 3) return rank_b == 3 ? GroupCut::kNone : GroupCut::kColumns;
  return rank_b == 3 ? GroupCut::kRows : GroupCut::kSum;
}

// Groups that have been moved apart, so that each starts a *chunk* of positions. All are i64 but
// `filled`.
struct AlignedGroups {
  ValueId ends;    // [groups]
  ValueId shifts;  // [groups]: how far each has moved
  ValueId owners;  // [chunks]: the group of each. Unused chunks go to the last
  // [chunks, chunk]: whether a position holds anything, and where that was, or else 0.
  ValueId filled;
  ValueId sources;
};

struct Chunking {
  int64_t groups;
  int64_t chunk;   // a power of two
  int64_t chunks;  // which must be enough, and may be symbolic
  // Whether an empty group gets a chunk too.
  bool fills_empty;
};

// Uses only ops that both kernels and PyTorch have.
AlignedGroups AlignGroups(const std::function<ValueId(Op, Args)>& add, ValueId offs,
                          const Chunking& chunking);

}  // namespace graphopt
