// The work that no fused kernel can do, and that each back end has hand-written code for.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/internal/kernel.h"

namespace graphopt {

// graphopt.argsort or scan, on a dense [rows, columns] tensor that is not empty, or graphopt.put,
// in place on an [outer, rows, columns] one. Its buffers are the op's other operands, then its
// result, then scratch memory if the back end asks for any.
struct Routine {
  enum class Kind : uint8_t { kArgsort, kScan, kPut };
  enum class Merge : uint8_t { kSet, kSum, kProd, kMax, kMin };

  Kind kind = Kind::kArgsort;
  DType dtype = DType::kF32;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t outer = 1;
  int64_t updates = 0;  // the length of a put's index, which is not 0
  Merge merge = Merge::kSet;
  bool descending = false;
  // Nothing reads the places of a sorted row from this one on.
  int64_t needed = INT64_MAX;

  // Without the scratch memory.
  int num_buffers() const { return kind == Kind::kPut ? 3 : 2; }
  bool operator==(const Routine&) const = default;
};

// With each operand read once, in full. A put moves less if its index repeats or skips rows.
inline Traffic LeastTraffic(const Routine& routine) {
  const int64_t size = SizeBytes(routine.dtype);
  if (routine.kind == Routine::Kind::kPut) {
    const int64_t row_bytes = routine.outer * routine.columns * size;
    const int64_t written = std::min(routine.updates, routine.rows) * row_bytes;
    const int64_t merged = routine.merge == Routine::Merge::kSet ? 0 : written;
    return {routine.updates * (8 + row_bytes) + merged, written};
  }
  const int64_t numel = routine.rows * routine.columns;
  return {numel * size, numel * (routine.kind == Routine::Kind::kArgsort ? 8 : size)};
}

}  // namespace graphopt
