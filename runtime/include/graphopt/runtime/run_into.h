// Running on the caller's memory, and on its CUDA stream.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "graphopt/runtime/executable.h"

namespace graphopt {

// A cudaStream_t. Null is the default stream.
struct CudaStream {
  void* handle = nullptr;
};

// As Executable::Run(), but it writes into `results`, which holds a tensor for each result that is
// wanted. One that overlaps another, an input or a weight is refused. After any other error their
// contents are undefined.
//
// Without a stream the tensors are on the host, where kCpu uses them without a copy. With one, for
// kCuda and kCudaEmu, they borrow device memory that is aligned to 16 bytes. The run is then
// queued on the stream, and the call waits only for the graph's checks, if it has any. After one
// run with these shapes, the caller may capture another in a CUDA graph, which is valid while the
// executable is. There a failed check is a device assert.
absl::Status RunInto(Executable& executable, const TensorMap& inputs, TensorMap& results,
                     std::optional<CudaStream> stream = std::nullopt);

}  // namespace graphopt
