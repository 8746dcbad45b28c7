// Inputs for a graph that is run without any.
#include "graphopt/runtime/executable.h"
#include "ir/internal/sizes/size_expr.h"
#include "runtime/internal/interface.h"
#include "runtime/src/check/random.h"

namespace graphopt {

TensorMap RandomInputs(const Graph& graph, uint64_t seed) {
  Random random(seed);
  TensorMap inputs;
  for (const Input& input : graph.inputs()) {
    if (!Interface::IsSupplied(input)) continue;
    Tensor tensor({graph.type(input.value).dtype, Evaluate(graph.type(input.value).shape)});
    // A scalar is often a scale, and a negative variance would turn whole results into NaN. This
    // looks only at the input, so that a graph gets the same tensors before and after rewriting.
    const bool positive = tensor.numel() == 1 || input.name.find("var") != std::string::npos;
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
