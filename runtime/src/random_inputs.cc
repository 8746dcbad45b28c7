#include "graphopt/runtime/executable.h"
#include "runtime/src/engine.h"
#include "runtime/src/random.h"

namespace graphopt {

TensorMap RandomInputs(const Graph& graph, uint64_t seed) {
  Random random(seed);
  TensorMap inputs;
  for (const Input& input : graph.inputs()) {
    if (!Interface::IsSupplied(input)) continue;
    Tensor tensor(graph.type(input.value));
    // Scalars and vectors are often scales or variances. Negative ones would turn whole results
    // into NaN, and a comparison of those shows nothing.
    const bool positive = tensor.type().rank() <= 1;
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
      if (IsFloat(tensor.dtype())) {
        tensor.SetFloat(i, positive ? 0.5 + random.Uniform() : random.Normal());
      } else {
        tensor.SetInt(i, random.Between(0, tensor.dtype() == DType::kBool ? 1 : 9));
      }
    }
    inputs[input.name] = tensor;
  }
  return inputs;
}

}  // namespace graphopt
