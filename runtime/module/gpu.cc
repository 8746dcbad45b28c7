// The seam on a real GPU.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "kernels/internal/cuda/geometry.h"
#include "runtime/module/module.h"

namespace graphopt::cuda {
namespace {

// Uses the GPU that is current in the thread that opens it, from whichever thread calls.
class Gpu final : public Seam {
 public:
  absl::Status Open() {
    // On an error the count is left as it is.
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver ||
        error == cudaErrorStubLibrary || (error == cudaSuccess && count == 0)) {
      return absl::FailedPreconditionError(
          Cat("no GPU: ", cudaGetErrorString(error != cudaSuccess ? error : cudaErrorNoDevice)));
    }
    GO_RETURN_IF_ERROR(Check(error, "cudaGetDeviceCount"));
    GO_RETURN_IF_ERROR(Check(cudaGetDevice(&device_), "cudaGetDevice"));
    return Check(cudaGetDeviceProperties(&properties_, device_), "cudaGetDeviceProperties");
  }

  std::string name() const override { return Cat(properties_.name, ", sm_", compute_capability()); }
  int compute_capability() const override { return 10 * properties_.major + properties_.minor; }
  bool is_gpu() const override { return true; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t size_bytes) override {
    GO_RETURN_IF_ERROR(MakeCurrent());
    GO_ASSIGN_OR_RETURN(const std::shared_ptr<void> memory, AllocateOnDevice(size_bytes));
    return std::static_pointer_cast<std::byte>(memory);
  }

  absl::Status Upload(void* to, const void* from, size_t size_bytes) override {
    return Transfer(to, from, size_bytes, cudaMemcpyHostToDevice);
  }
  absl::Status Download(void* to, const void* from, size_t size_bytes) override {
    return Transfer(to, from, size_bytes, cudaMemcpyDeviceToHost);
  }
  absl::Status Copy(void* to, const void* from, size_t size_bytes) override {
    return Transfer(to, from, size_bytes, cudaMemcpyDeviceToDevice);
  }
  absl::Status Clear(void* to, size_t size_bytes) override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    return Check(cudaMemsetAsync(to, 0, size_bytes, stream), "cudaMemsetAsync");
  }
  absl::Status Synchronize() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    return Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  }

  void UseStream(std::optional<void*> stream) override { callers_ = stream; }
  absl::StatusOr<void*> Stream() override { return Current(); }

  absl::StatusOr<bool> IsCapturing() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    GO_RETURN_IF_ERROR(Check(cudaStreamIsCapturing(stream, &capture), "cudaStreamIsCapturing"));
    return capture != cudaStreamCaptureStatusNone;
  }

  // A wait takes the event as it then is, so one event serves all.
  absl::Status Signal() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    if (!signal_) {
      GO_RETURN_IF_ERROR(
          Check(CreateInto(signal_, cudaEventCreateWithFlags, cudaEventDisableTiming),
                "cudaEventCreateWithFlags"));
    }
    return Check(cudaEventRecord(signal_.get(), stream), "cudaEventRecord");
  }
  absl::Status AwaitSignal() override {
    if (!signal_) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    return Check(cudaStreamWaitEvent(stream, signal_.get(), 0), "cudaStreamWaitEvent");
  }

  absl::Status Mark() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    if (num_marks_ == events_.size()) {
      Event event;
      GO_RETURN_IF_ERROR(Check(CreateInto(event, cudaEventCreateWithFlags, cudaEventDefault),
                               "cudaEventCreateWithFlags"));
      events_.push_back(std::move(event));
    }
    return Check(cudaEventRecord(events_[num_marks_++].get(), stream), "cudaEventRecord");
  }

  absl::StatusOr<std::vector<double>> TakeIntervalsMs() override {
    const size_t count = std::exchange(num_marks_, 0);
    GO_RETURN_IF_ERROR(Synchronize());
    std::vector<double> intervals(count == 0 ? 0 : count - 1);
    for (size_t i = 0; i < intervals.size(); ++i) {
      float elapsed_ms = 0;
      GO_RETURN_IF_ERROR(
          Check(cudaEventElapsedTime(&elapsed_ms, events_[i].get(), events_[i + 1].get()),
                "cudaEventElapsedTime"));
      intervals[i] = elapsed_ms;
    }
    return intervals;
  }

  // In the global mode, another thread's allocation would spoil the capture.
  absl::Status BeginCapture() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    return Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
                 "cudaStreamBeginCapture");
  }

  absl::StatusOr<std::function<absl::Status()>> EndCapture() override {
    GO_ASSIGN_OR_RETURN(cudaStream_t captured, Current());
    cudaGraph_t handle = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(captured, &handle);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(handle);
    GO_RETURN_IF_ERROR(Check(ended, "cudaStreamEndCapture"));
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> created;
    GO_RETURN_IF_ERROR(Check(CreateInto(created, cudaGraphInstantiateWithFlags, graph.get(), 0ULL),
                             "cudaGraphInstantiateWithFlags"));
    return [this, ready = std::shared_ptr<CUgraphExec_st>(std::move(created))]() -> absl::Status {
      GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
      return Check(cudaGraphLaunch(ready.get(), stream), "cudaGraphLaunch");
    };
  }

  std::string toolchain() const override {
    return Cat(NvrtcToolchain(compute_capability()), "\n", name());
  }

  absl::StatusOr<std::string> Compile(const std::string& source) override {
    GO_ASSIGN_OR_RETURN(Module::Binary binary, CompileWithNvrtc(source, compute_capability()));
    return std::move(binary.cubin);
  }

  absl::StatusOr<std::vector<KernelCall>> Load(const std::string& binary,
                                               const std::vector<std::string>& names) override {
    GO_RETURN_IF_ERROR(MakeCurrent());
    // The driver copies the image.
    Library library;
    GO_RETURN_IF_ERROR(Check(CreateInto(library, cudaLibraryLoadData, binary.data(), nullptr,
                                        nullptr, 0U, nullptr, nullptr, 0U),
                             "cudaLibraryLoadData"));
    std::vector<KernelCall> calls;
    for (const std::string& name : names) {
      cudaKernel_t kernel = nullptr;
      GO_RETURN_IF_ERROR(Check(cudaLibraryGetKernel(&kernel, library.get(), name.c_str()),
                               "cudaLibraryGetKernel"));
      calls.emplace_back(std::bind_front(&Gpu::Launch, this, kernel));
    }
    // A caller's queue or CUDA graph may hold its kernels for any length of time.
    std::ignore = library.release();
    return calls;
  }

  absl::StatusOr<MatmulCall> PrepareMatmul(const LtProblem& problem) override {
    GO_RETURN_IF_ERROR(MakeCurrent());
    GO_ASSIGN_OR_RETURN(const LtMatmuls::Chosen chosen, matmuls_.Prepare(problem, *this));
    return MatmulCall{chosen.workspace_bytes,
                      [this, launch = chosen.launch](const LtOperands& operands) -> absl::Status {
                        GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
                        return launch(operands, stream);
                      }};
  }

  absl::StatusOr<DnnCall> PrepareConvolution(const Convolution& problem) override {
    GO_RETURN_IF_ERROR(MakeCurrent());
    return dnn_->Prepare(problem);
  }

  absl::StatusOr<DnnCall> PrepareAttention(const Attention& problem) override {
    GO_RETURN_IF_ERROR(MakeCurrent());
    return dnn_->Prepare(problem);
  }

 private:
  using Event = Owned<cudaEvent_t, cudaEventDestroy>;
  using Library = Owned<cudaLibrary_t, cudaLibraryUnload>;

  absl::Status MakeCurrent() const { return Check(cudaSetDevice(device_), "cudaSetDevice"); }

  // Also makes the GPU current.
  absl::StatusOr<cudaStream_t> Current() {
    GO_RETURN_IF_ERROR(MakeCurrent());
    if (callers_) return static_cast<cudaStream_t>(*callers_);
    if (!own_) {
      GO_RETURN_IF_ERROR(Check(CreateInto(own_, cudaStreamCreateWithFlags, cudaStreamNonBlocking),
                               "cudaStreamCreateWithFlags"));
    }
    return own_.get();
  }

  absl::Status Launch(cudaKernel_t kernel, LaunchShape shape, std::span<void* const> words) {
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    // The one parameter is the whole array, by value.
    std::array<void*, 1> parameters = {const_cast<void*>(static_cast<const void*>(words.data()))};
    return Check(cudaLaunchKernel(kernel, dim3(shape.blocks), dim3(kBlockThreads),
                                  parameters.data(), shape.shared_bytes, stream),
                 "cudaLaunchKernel");
  }

  absl::Status Transfer(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind) {
    if (size_bytes == 0) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(cudaStream_t stream, Current());
    return Check(cudaMemcpyAsync(to, from, size_bytes, kind, stream), "cudaMemcpyAsync");
  }

  int device_ = 0;
  cudaDeviceProp properties_{};
  std::optional<void*> callers_;
  Owned<cudaStream_t, cudaStreamDestroy> own_;
  LtMatmuls matmuls_;
  const std::unique_ptr<Dnn> dnn_ = MakeDnn(*this);
  Event signal_;
  std::vector<Event> events_;
  size_t num_marks_ = 0;
};

class NvidiaModule final : public Module {
  absl::StatusOr<Binary> Compile(const std::string& source, int compute_capability) const override {
    return CompileWithNvrtc(source, compute_capability);
  }

  absl::StatusOr<std::unique_ptr<Seam>> OpenGpu() const override {
    auto gpu = std::make_unique<Gpu>();
    GO_RETURN_IF_ERROR(gpu->Open());
    return gpu;
  }
};

}  // namespace

absl::Status Check(cudaError_t error, std::string_view call) {
  if (error == cudaSuccess) return absl::OkStatus();
  // The runtime also keeps the error, and a library that looks there would take it for its own.
  cudaGetLastError();
  const std::string message = Cat(call, ": ", cudaGetErrorString(error));
  return error == cudaErrorMemoryAllocation ? absl::ResourceExhaustedError(message)
                                            : absl::InternalError(message);
}

absl::StatusOr<DeviceMemory> AllocateOnDevice(int64_t size_bytes) {
  DeviceMemory memory;
  GO_RETURN_IF_ERROR(Check(CreateInto(memory, cudaMalloc, std::max<size_t>(size_bytes, 1)),
                           Cat("cudaMalloc of ", size_bytes, " bytes")));
  return memory;
}

extern "C" __attribute__((visibility("default"))) const Module* GO_CUDA_MODULE_ENTRY() {
  static const NvidiaModule kModule;
  return &kModule;
}

}  // namespace graphopt::cuda
