#include "graphopt/runtime/run_into.h"

#include <algorithm>

#include "ir/internal/support/out_of_memory.h"
#include "runtime/src/run/session.h"

namespace graphopt {

absl::Status Engine::RunInto(std::span<const Tensor> inputs, std::span<Tensor> results,
                             std::optional<CudaStream> stream) {
  if (stream) return Invalid("only cuda and cuda-emu take a stream");
  std::vector<bool> wanted(results.size());
  for (size_t i = 0; i < results.size(); ++i) wanted[i] = static_cast<bool>(results[i]);
  GO_RETURN_IF_ERROR(SetInputs(inputs));
  GO_ASSIGN_OR_RETURN(const std::vector<Tensor> computed, Run(wanted));
  for (size_t i = 0; i < results.size(); ++i) {
    if (wanted[i]) std::ranges::copy(computed[i].bytes(), results[i].data());
  }
  return absl::OkStatus();
}

absl::Status RunInto(Executable& executable, const TensorMap& inputs, TensorMap& results,
                     std::optional<CudaStream> stream) try {
  GO_ASSIGN_OR_RETURN(Session* const session, BoundEngine::SessionFor(executable, inputs));
  return session->RunInto(inputs, results, stream);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
