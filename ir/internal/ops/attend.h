// The arguments of graphopt.attend and graphopt.attend_backward.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"

namespace graphopt {

// Positions in a call. Tensors are [batch, length, heads, width], but the sums are [batch, heads,
// queries], and a mask broadcasts to [batch, heads, queries, keys].
struct AttendArgs {
  static constexpr int kQuery = 0;
  static constexpr int kKey = 1;
  static constexpr int kValue = 2;
  // Only in the backward pass.
  static constexpr int kGrad = 3;
  static constexpr int kOut = 4;
  static constexpr int kSums = 5;
  static constexpr int kMaskGrad = 12;

  explicit AttendArgs(Op op) : backward(op == Op::kAttendBackward) {}

  double ScaleOf(const Call& call) const {
    const int64_t width = std::max<int64_t>(call.type(kQuery).shape.back(), 1);
    return call[scale].is_none() ? 1 / std::sqrt(static_cast<double>(width)) : call[scale].number();
  }

  bool backward;
  int mask = backward ? 6 : 3;
  int lead = mask + 1;
  int scale = mask + 2;
  int dropout = mask + 3;
  int seed = mask + 4;
  int counter = mask + 5;
};

inline bool IsAttention(Op op) { return op == Op::kAttend || op == Op::kAttendBackward; }

inline OpId AbsorbedOp() {
  static const OpId kOp = OpTable::Builtin()->Find("graphopt.absorbed");
  return kOp;
}
inline OpId StopGradientOp() {
  static const OpId kOp = OpTable::Builtin()->Find("graphopt.stop_gradient");
  return kOp;
}

// A mask that adds less than this costs a score some of its digits.
inline constexpr double kFarFromZero = -256;
// A mask that adds less than this absorbs ordinary scores, since neighbouring numbers are 8 apart.
// In bf16 they are 64 apart, so that the position biases of 8,192 tokens stay above it.
inline double AbsorbingNumber(DType dtype) {
  return -std::max(std::ldexp(8.0, Info(dtype).digits - 1), 8192.0);
}

// A weight is kept if the lowest kChanceBits of its random bits are below ChanceBound(1 - p).
// Integers are compared, so that no device can round differently.
inline constexpr int kChanceBits = 53;
inline int64_t ChanceBound(double chance) {
  return static_cast<int64_t>(std::ldexp(chance, kChanceBits));
}
// What dropout multiplies the kept elements by.
inline double KeptScale(double p) { return p == 1 ? 0 : 1 / (1 - p); }

}  // namespace graphopt
