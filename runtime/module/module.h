// The parts of libgraphopt_cuda.so, the only code that links NVIDIA's libraries.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/src/backends/cuda/seam.h"

namespace graphopt::cuda {

// Calls `Destroy` on a handle when it goes out of scope.
template <auto Destroy>
struct Destroyer {
  template <typename T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

// Calls `create(&handle, args...)`, and hands the result to `owner`.
template <typename Owner, typename Create, typename... Args>
auto CreateInto(Owner& owner, Create create, Args... args) {
  typename Owner::pointer handle = nullptr;
  const auto status = create(&handle, args...);
  owner.reset(handle);
  return status;
}

absl::Status Check(cudaError_t error, std::string_view call);

using DeviceMemory = Owned<void*, cudaFree>;
absl::StatusOr<DeviceMemory> AllocateOnDevice(int64_t size_bytes);

// NVRTC's version and options.
std::string NvrtcToolchain(int compute_capability);
absl::StatusOr<Module::Binary> CompileWithNvrtc(const std::string& source, int compute_capability);

// Matmuls on the current GPU.
class LtMatmuls {
 public:
  using Launch = std::function<absl::Status(const LtOperands&, cudaStream_t)>;
  struct Chosen {
    int64_t workspace_bytes;
    Launch launch;
  };

  // `seam` gives the stream for trying a kernel, if that is needed.
  absl::StatusOr<Chosen> Prepare(const LtProblem& problem, Seam& seam);

 private:
  std::shared_ptr<cublasLtContext> handle_;
  // By algorithm: whether its relu keeps a NaN.
  std::map<std::string, bool> keeps_nan_;
};

// cuDNN, which the module does not link, and which the first problem loads. Errors are as for the
// seam. FailedPrecondition also means that it is missing, or was when the module was built.
class Dnn {
 public:
  virtual ~Dnn() = default;
  virtual absl::StatusOr<DnnCall> Prepare(const Convolution& problem) = 0;
  virtual absl::StatusOr<DnnCall> Prepare(const Attention& problem) = 0;
};
// The calls use the seam's stream.
std::unique_ptr<Dnn> MakeDnn(Seam& seam);

}  // namespace graphopt::cuda
