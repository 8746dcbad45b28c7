// The CUDA runtime's device, memory, streams, events and graphs.
#include <algorithm>
#include <cstring>
#include <utility>

#include "tests/stand_in/stand_in.h"

namespace graphopt::stand_in {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

auto& events = *new Handles<cudaEvent_t, EmuStreams::Event>;
auto& capture_ids = *new std::map<cudaStream_t, uint64_t>;  // by the stream that began the capture
auto& graphs = *new Handles<cudaGraph_t, EmuStreams::Graph>;
auto& instances = *new Handles<cudaGraphExec_t, EmuStreams::Graph>;

cudaError_t ErrorOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk: return cudaSuccess;
    case absl::StatusCode::kInvalidArgument: return cudaErrorInvalidValue;
    case absl::StatusCode::kResourceExhausted: return cudaErrorMemoryAllocation;
    case absl::StatusCode::kFailedPrecondition: return cudaErrorStreamCaptureUnsupported;
    case absl::StatusCode::kAborted: return cudaErrorStreamCaptureInvalidated;
    case absl::StatusCode::kInternal: return cudaErrorLaunchFailure;
    default: return cudaErrorUnknown;
  }
}

absl::Status WaitFor(Gpu& gpu, cudaStream_t stream, std::string_view call) {
  ++gpu.counts["waits"];
  GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
  return gpu.streams.Synchronize(*queue, call);
}

}  // namespace

cudaError_t RunCuda(std::string_view call, const std::function<absl::Status(Gpu&)>& body) {
  const cudaError_t error = ErrorOf(Run(call, body));
  return error == cudaSuccess ? error : last_error = error;
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* count) {
  return RunCuda(__func__, [&](Gpu&) {
    *count = 1;
    return absl::OkStatus();
  });
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return RunCuda(__func__, [&](Gpu& gpu) {
    *properties = {};
    std::strcpy(properties->name, kGpuName);
    properties->major = gpu.device.options().compute_capability / 10;
    properties->minor = gpu.device.options().compute_capability % 10;
    properties->totalGlobalMem = gpu.device.options().memory_bytes;
    // An H100's, for PyTorch.
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->sharedMemPerBlock = 48 << 10;
    std::ranges::copy(std::array{1024, 1024, 64}, properties->maxThreadsDim);
    std::ranges::copy(std::array{INT32_MAX, 65535, 65535}, properties->maxGridSize);
    return absl::OkStatus();
  });
}

cudaError_t cudaMalloc(void** memory, size_t size_bytes) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    if (thread_capture_mode != cudaStreamCaptureModeRelaxed)
      GO_RETURN_IF_ERROR(gpu.streams.CheckMayAllocate("cudaMalloc"));
    GO_ASSIGN_OR_RETURN(*memory, gpu.device.Allocate(static_cast<int64_t>(size_bytes)));
    ++gpu.counts["allocations"];
    gpu.counts["peak_bytes"] = std::max(gpu.counts["peak_bytes"], gpu.device.allocated_bytes());
    return absl::OkStatus();
  });
}

cudaError_t cudaFree(void* memory) {
  return RunCuda(__func__, [&](Gpu& gpu) {
    if (memory == nullptr) return absl::OkStatus();
    ++gpu.counts["waits"];
    GO_RETURN_IF_ERROR(gpu.streams.SynchronizeAll("cudaFree"));
    return gpu.device.Free(memory);
  });
}

// The host's memory is taken to be pageable. It is then read at once, and waited for if written.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    cuda::EmuDevice& device = gpu.device;
    if (kind == cudaMemcpyDeviceToHost) {
      GO_RETURN_IF_ERROR(WaitFor(gpu, stream, "a copy to pageable memory"));
      return device.Copy(to, false, from, true, size_bytes);
    }
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    if (kind == cudaMemcpyDeviceToDevice)
      return gpu.streams.Submit(
          *queue, [=, &device] { return device.Copy(to, true, from, true, size_bytes); });
    if (kind != cudaMemcpyHostToDevice) return Internal("this kind of copy is not modelled");
    GO_RETURN_IF_ERROR(gpu.streams.CheckNotCapturing(*queue, "a copy from pageable memory"));
    if (device.options().dry) return device.Copy(to, true, from, false, size_bytes);
    return gpu.streams.Submit(
        *queue, [to, &device, staged = std::string(static_cast<const char*>(from), size_bytes)] {
          return device.Copy(to, true, staged.data(), false, staged.size());
        });
  });
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t size_bytes, cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    return gpu.streams.Submit(*queue, [=, &gpu] { return gpu.device.Fill(to, byte, size_bytes); });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return RunCuda(__func__, [&](Gpu& gpu) {
    if (flags != cudaStreamNonBlocking) return Internal("a blocking stream is not modelled");
    *stream = gpu.created_streams.Add(gpu.streams.Create(true));
    return absl::OkStatus();
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.created_streams.Find(stream));
    GO_RETURN_IF_ERROR(gpu.created_streams.Remove(stream));
    // Its work is still done, although the host does not wait for that.
    return gpu.streams.Synchronize(*queue, "cudaStreamDestroy");
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) { return WaitFor(gpu, stream, "cudaStreamSynchronize"); });
}

cudaError_t cudaDeviceSynchronize() {
  return RunCuda(__func__, [&](Gpu& gpu) {
    ++gpu.counts["waits"];
    return gpu.streams.SynchronizeAll("cudaDeviceSynchronize");
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return RunCuda(__func__, [&](Gpu&) {
    *event = events.Add(std::make_shared<EmuStreams::Event>());
    return absl::OkStatus();
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return RunCuda(__func__, [&](Gpu&) { return events.Remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto mark, events.Find(event));
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    return gpu.streams.Record(queue, *mark);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto mark, events.Find(event));
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    return gpu.streams.Wait(*queue, *mark);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    ++gpu.counts["waits"];
    GO_ASSIGN_OR_RETURN(const auto mark, events.Find(event));
    return gpu.streams.Synchronize(*mark, "cudaEventSynchronize");
  });
}

cudaError_t cudaEventElapsedTime(float* elapsed_ms, cudaEvent_t start, cudaEvent_t end) {
  return RunCuda(__func__, [&](Gpu&) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto first, events.Find(start));
    GO_ASSIGN_OR_RETURN(const auto last, events.Find(end));
    if (!first->time() || !last->time()) return Invalid("nothing has waited for the events");
    *elapsed_ms = std::chrono::duration<float, std::milli>(*last->time() - *first->time()).count();
    return absl::OkStatus();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    *status = EmuStreams::IsCapturing(*queue) ? cudaStreamCaptureStatusActive
                                              : cudaStreamCaptureStatusNone;
    return absl::OkStatus();
  });
}

// Captures that overlap in time are not told apart, except on the streams that began them.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  const cudaError_t error = cudaStreamIsCapturing(stream, status);
  const std::scoped_lock lock(Gpu::Get().mutex);
  if (id != nullptr && !capture_ids.empty())
    *id = capture_ids.contains(stream) ? capture_ids[stream] : capture_ids.begin()->second;
  return error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    using enum EmuStreams::CaptureMode;
    // The default stream cannot be captured.
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.created_streams.Find(stream));
    static uint64_t num_captures = 0;
    capture_ids.emplace(stream, ++num_captures);
    return gpu.streams.BeginCapture(*queue, mode == cudaStreamCaptureModeGlobal    ? kGlobal
                                            : mode == cudaStreamCaptureModeRelaxed ? kRelaxed
                                                                                   : kThreadLocal);
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    capture_ids.erase(stream);
    GO_ASSIGN_OR_RETURN(EmuStreams::Graph captured, gpu.streams.EndCapture(*queue));
    *graph = graphs.Add(std::make_shared<EmuStreams::Graph>(std::move(captured)));
    return absl::OkStatus();
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return RunCuda(__func__, [&](Gpu&) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto work, graphs.Find(graph));
    *instance = instances.Add(std::make_shared<EmuStreams::Graph>(*work));
    return absl::OkStatus();
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return RunCuda(__func__, [&](Gpu&) -> absl::Status {
    if (nodes != nullptr) return Internal("a graph's nodes can only be counted");
    GO_ASSIGN_OR_RETURN(const auto work, graphs.Find(graph));
    *count = work->size();
    return absl::OkStatus();
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto work, instances.Find(instance));
    GO_ASSIGN_OR_RETURN(const auto queue, gpu.StreamOf(stream));
    return gpu.streams.Replay(*queue, *work);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return RunCuda(__func__, [&](Gpu&) { return graphs.Remove(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return RunCuda(__func__, [&](Gpu&) { return instances.Remove(instance); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
}  // namespace graphopt::stand_in
