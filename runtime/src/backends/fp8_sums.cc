#include "runtime/src/backends/fp8_sums.h"

#include <algorithm>
#include <cmath>

namespace graphopt {
namespace {

constexpr int kKeptBits = 14;
constexpr size_t kTermsOfInstruction = 32;
constexpr size_t kTermsBeforePromotion = 128;

// The value of the last bit that is kept beside `largest`. Infinities and NaNs pass through.
double LastKeptBit(double largest) {
  return std::isnormal(largest) ? std::ldexp(1, std::ilogb(largest) + 1 - kKeptBits) : 1;
}

double AddInOneInstruction(double accumulator, std::span<const double> a,
                           std::span<const double> b) {
  double largest = std::abs(accumulator);
  for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] * b[i]));
  const double unit = LastKeptBit(largest);
  double units = std::trunc(accumulator / unit);
  for (size_t i = 0; i < a.size(); ++i) units += std::trunc(a[i] * b[i] / unit);
  const double last = LastKeptBit(units);
  return std::trunc(units / last) * last * unit;
}

}  // namespace

double NarrowFp8Sum(std::span<const double> a, std::span<const double> b, bool fast_accum) {
  float promoted = 0;
  double accumulator = 0;
  for (size_t first = 0; first < a.size(); first += kTermsOfInstruction) {
    if (!fast_accum && first % kTermsBeforePromotion == 0) {
      promoted += static_cast<float>(accumulator);
      accumulator = 0;
    }
    const size_t count = std::min(kTermsOfInstruction, a.size() - first);
    accumulator =
        AddInOneInstruction(accumulator, a.subspan(first, count), b.subspan(first, count));
  }
  return promoted + static_cast<float>(accumulator);
}

}  // namespace graphopt
