// The seam without a GPU.
#include <utility>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/backends/emulator/device.h"
#include "runtime/src/backends/emulator/host_compiler.h"
#include "runtime/src/backends/emulator/streams.h"
#include "runtime/src/run/host_timer.h"

namespace graphopt::cuda {
namespace {

// Its one stream does work at once, so that a fault is reported by the step that has it.
class Emulator final : public Seam {
 public:
  explicit Emulator(const EmulatorOptions& options) : device_(options) {}

  std::string name() const override {
    return Cat("sm_", compute_capability(), " emulated on the host");
  }
  int compute_capability() const override { return device_.options().compute_capability; }
  bool is_gpu() const override { return false; }
  void* stream() const override { return nullptr; }

  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) override {
    GO_RETURN_IF_ERROR(Outside("Allocate"));
    return device_.Allocate(size_bytes);
  }

  absl::Status Upload(void* to, const void* from, size_t size_bytes) override {
    GO_RETURN_IF_ERROR(Outside("Upload"));
    return device_.Copy(to, true, from, false, size_bytes);
  }
  absl::Status Download(void* to, const void* from, size_t size_bytes) override {
    GO_RETURN_IF_ERROR(Outside("Download"));
    return device_.Copy(to, false, from, true, size_bytes);
  }
  absl::Status Copy(void* to, const void* from, size_t size_bytes) override {
    return Submit("Copy", [=, this] { return device_.Copy(to, true, from, true, size_bytes); });
  }
  absl::Status Synchronize() override { return Outside("Synchronize"); }

  absl::Status EnterStream(void* /*stream*/,
                           std::span<const std::span<const std::byte>> memory) override {
    device_.Lend(memory);
    return Outside("EnterStream");
  }
  absl::Status LeaveStream(void* /*stream*/) override {
    device_.Lend({});
    return Outside("LeaveStream");
  }

  absl::Status Mark() override {
    timer_.Mark();
    return Outside("Mark");
  }
  absl::StatusOr<std::vector<double>> TakeIntervalsMs() override {
    GO_RETURN_IF_ERROR(Outside("TakeIntervalsMs"));
    return timer_.TakeIntervalsMs();
  }

  absl::Status BeginCapture() override {
    Note("BeginCapture");
    return streams_.BeginCapture(*stream_, EmuStreams::CaptureMode::kThreadLocal);
  }
  absl::StatusOr<int> EndCapture() override {
    Note("EndCapture");
    GO_ASSIGN_OR_RETURN(graphs_.emplace_back(), streams_.EndCapture(*stream_));
    return static_cast<int>(graphs_.size()) - 1;
  }
  absl::Status Replay(int graph) override {
    Note("Replay");
    return streams_.Replay(*stream_, graphs_[graph]);
  }

  // Every GPU is emulated with the same code.
  std::string toolchain() const override { return HostToolchain(); }
  absl::StatusOr<std::string> Compile(const std::string& source) override {
    GO_RETURN_IF_ERROR(Outside("Compile"));
    return CompileForHost(source);
  }

  absl::Status Load(const std::string& binary, const std::vector<std::string>& names) override {
    GO_RETURN_IF_ERROR(Outside("Load"));
    kernels_.clear();
    GO_ASSIGN_OR_RETURN(const std::shared_ptr<void> library, LoadOnHost(binary));
    for (const std::string& name : names) {
      GO_ASSIGN_OR_RETURN(kernels_.emplace_back(), EmuKernel::Find(library, name));
    }
    return absl::OkStatus();
  }

  absl::Status Launch(int kernel, LaunchShape shape, std::span<void* const> pointers) override {
    return Submit("Launch", [=, this, frozen = std::vector(pointers.begin(), pointers.end())] {
      return device_.Launch(kernels_[kernel], shape, frozen);
    });
  }

  absl::StatusOr<int> PrepareMatmul(const LtProblem& problem) override {
    GO_RETURN_IF_ERROR(Outside("PrepareMatmul"));
    GO_RETURN_IF_ERROR(device_.Accepts(problem));
    matmuls_.push_back(problem);
    return static_cast<int>(matmuls_.size()) - 1;
  }

  absl::Status Matmul(int matmul, const LtOperands& operands) override {
    return Submit("Matmul", [=, this] { return device_.Multiply(matmuls_[matmul], operands); });
  }

  absl::StatusOr<PreparedConvolution> PrepareConvolution(const Convolution& problem) override {
    GO_RETURN_IF_ERROR(Outside("PrepareConvolution"));
    GO_RETURN_IF_ERROR(device_.Accepts(problem));
    convolutions_.push_back(problem);
    return PreparedConvolution{static_cast<int>(convolutions_.size()) - 1};
  }

  absl::Status Convolve(int convolution, std::span<void* const> buffers) override {
    return Submit("Convolve", [=, this, frozen = std::vector(buffers.begin(), buffers.end())] {
      return device_.Convolve(convolutions_[convolution], frozen);
    });
  }

 private:
  void Note(std::string_view call) {
    if (device_.options().calls != nullptr) device_.options().calls->emplace_back(call);
  }
  absl::Status Submit(std::string_view call, EmuStreams::Work work) {
    Note(call);
    return streams_.Submit(*stream_, std::move(work));
  }
  // For a call that cannot be captured.
  absl::Status Outside(std::string_view call) {
    Note(call);
    return streams_.Synchronize(*stream_, call);
  }

  EmuDevice device_;
  EmuStreams streams_;
  const std::shared_ptr<EmuStreams::Stream> stream_ = streams_.Create(false);
  HostTimer timer_;
  std::vector<EmuKernel> kernels_;
  std::vector<EmuStreams::Graph> graphs_;
  std::vector<LtProblem> matmuls_;
  std::vector<Convolution> convolutions_;
};

}  // namespace

std::unique_ptr<Seam> MakeEmulator(const EmulatorOptions& options) {
  return std::make_unique<Emulator>(options);
}

}  // namespace graphopt::cuda
