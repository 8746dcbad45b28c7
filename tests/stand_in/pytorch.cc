// The further calls with which a CUDA build of PyTorch takes the stand-in for a GPU. It can then
// trace, allocate and copy as it does on one. Its own kernels cannot run: they are errors, except
// in a dry run.
#include <cuda.h>

#include "tests/stand_in/stand_in.h"

namespace graphopt::stand_in {

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier)
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return RunCuda(__func__, [&](Gpu& gpu) {
    *total_bytes = gpu.device.options().memory_bytes;
    *free_bytes = *total_bytes - gpu.device.allocated_bytes();
    return absl::OkStatus();
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

// As on a GPU, the function must make no call of CUDA's.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    return gpu.streams.Submit(*queue, [=] {
      function(data);
      return absl::OkStatus();
    });
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(instance, graph, flags);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }

cudaError_t cudaHostAlloc(void** memory, size_t size_bytes, unsigned /*flags*/) {
  *memory = std::malloc(size_bytes);
  return *memory != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

// What nvcc makes of a launch with <<< >>>.
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return RunCuda(__func__, &Gpu::LaunchForeign);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)
}  // namespace graphopt::stand_in
