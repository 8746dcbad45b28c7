// The elements of the inputs on which a rule is tried.
#pragma once

#include <cstdint>
#include <span>

#include "graphopt/ir/graph.h"
#include "runtime/src/check/random.h"

namespace graphopt {

enum class Values : uint8_t {
  kOrdinary,         // near 1
  kNonFinite,        // the same, with some zeros, NaNs and infinities
  kScaled,           // tiny or large, but so that a product of four does not overflow
  kNear,             // at and around the given numbers, and what simple arithmetic makes of them
  kExtreme,          // at the limits of each dtype, and random bits
  kExtremeIntegers,  // the same for integers, and floats near 1
  kEvery,            // each bit pattern in turn
};

// A tensor for each input that has no data.
TensorMap DrawInputs(const Graph& graph, Values values, std::span<const Arg> numbers,
                     Random& random);

void SetElement(Tensor& tensor, int64_t index, const Arg& number);

}  // namespace graphopt
