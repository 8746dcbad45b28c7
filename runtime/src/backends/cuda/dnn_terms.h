// How attention is put to cuDNN. The module, the rules and the emulator all go by this.
#pragma once

#include <string_view>

#include "ir/internal/core/views.h"
#include "runtime/src/plan/attention.h"

namespace graphopt::cuda {

// Of each tensor's address, in bytes.
inline constexpr int64_t kDnnAlignment = 16;

inline constexpr std::string_view kMaskedRowsDiffer =
    "cuDNN gives another result where a mask hides every key";

// The causal masks that cuDNN knows.
enum class Diagonal : uint8_t { kNone, kTopLeft, kBottomRight, kShifted };

inline Diagonal DiagonalOf(const Attention& problem) {
  if (!problem.lead) return Diagonal::kNone;
  if (*problem.lead == 0) return Diagonal::kTopLeft;
  // It does not take the second kind beside an additive mask.
  return *problem.lead == problem.keys - problem.queries && !problem.mask ? Diagonal::kBottomRight
                                                                          : Diagonal::kShifted;
}

// A mask is shared among batches and heads by a size of 1, and among queries by a stride of 0.
inline StridedView DnnLayoutOf(const Attention& problem, Attention::Role role) {
  const Attention::Dims shape = problem.ShapeOf(role);
  const Attention::Dims& strides = problem.layouts[role].strides;
  StridedView layout{{shape.begin(), shape.end()}, {strides.begin(), strides.end()}};
  for (int dim = 3; role == Attention::kMask && dim >= 0; --dim) {
    if (dim < 2 && layout.strides[dim] == 0) layout.shape[dim] = 1;
    if (layout.shape[dim] > 1) continue;
    layout.strides[dim] =
        dim == 3 ? 1 : std::max(layout.strides[dim + 1] * layout.shape[dim + 1], problem.keys);
  }
  return layout;
}

}  // namespace graphopt::cuda
