// How the tensor cores of Ada and Hopper sum FP8 products.
#pragma once

#include <span>

namespace graphopt {

inline bool HasNarrowFp8Sums(int compute_capability) {
  return compute_capability == 89 || compute_capability == 90;
}

// The sum of a[i] * b[i]. One instruction adds 32 products to its accumulator, and cuts each of
// those, and the result, to the 14 leading bits of the largest. Unless `fast_accum`, the
// accumulator is emptied into an f32 after every 128 terms. NVIDIA documents only that there are
// two modes. The figures were measured for DeepSeek-V3 and for SageAttention2 (arXiv 2411.10958).
double NarrowFp8Sum(std::span<const double> a, std::span<const double> b, bool fast_accum);

}  // namespace graphopt
