// The parts of libgraphopt_cuda.so, the only code that links NVIDIA's libraries.
#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <memory>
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

// Matmuls for one stream.
class LtMatmuls {
 public:
  absl::StatusOr<int> Prepare(const LtProblem& problem, cudaStream_t stream);
  absl::Status Run(int matmul, const LtOperands& operands, cudaStream_t stream);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  struct Prepared {
    LtProblem problem;
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description;
    Layout a;
    Layout b;
    Layout d;
    cublasLtMatmulAlgo_t algorithm{};
  };

  absl::Status Describe(Prepared& prepared) const;
  absl::Status ChooseAlgorithm(Prepared& prepared) const;
  absl::Status CheckThatReluKeepsNan(const Prepared& prepared, cudaStream_t stream) const;
  absl::Status Call(const Prepared& prepared, const LtOperands& operands,
                    cudaStream_t stream) const;

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;
  DeviceMemory workspace_;
  std::vector<Prepared> prepared_;
};

// Convolutions for one stream.
class DnnConvolutions {
 public:
  virtual ~DnnConvolutions() = default;
  virtual absl::StatusOr<PreparedConvolution> Prepare(const Convolution& problem) = 0;
  virtual absl::Status Run(int convolution, std::span<void* const> buffers) = 0;
};

// The first call of either loads cuDNN, which the module does not link. They give
// FailedPrecondition if it is missing now, or was when the module was built.
absl::StatusOr<std::unique_ptr<DnnConvolutions>> OpenDnn(cudaStream_t stream);
absl::StatusOr<Ints> DnnOutputShape(const Convolution& problem);

}  // namespace graphopt::cuda
