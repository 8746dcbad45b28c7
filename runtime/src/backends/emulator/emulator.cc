// The seam without a GPU.
#include <utility>

#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/backends/cuda/dnn_attention.h"
#include "runtime/src/backends/emulator/device.h"
#include "runtime/src/backends/emulator/host_compiler.h"
#include "runtime/src/backends/emulator/streams.h"
#include "runtime/src/run/host_timer.h"

namespace graphopt::cuda {
namespace {

// Its one stream does work at once, so that a fault is reported by the step that has it.
class Emulator final : public Seam {
 public:
  explicit Emulator(const EmulatorOptions& options)
      : owned_(std::make_shared<EmuDevice>(options)) {}

  std::string name() const override {
    return Cat("sm_", compute_capability(), " emulated on the host");
  }
  int compute_capability() const override { return device_.options().compute_capability; }
  bool is_gpu() const override { return false; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t size_bytes) override {
    GO_RETURN_IF_ERROR(Outside("Allocate"));
    GO_ASSIGN_OR_RETURN(std::byte* const start, device_.Allocate(size_bytes));
    return std::shared_ptr<std::byte>(
        start, [device = owned_](std::byte* memory) { device->Free(memory).IgnoreError(); });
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
  absl::Status Clear(void* to, size_t size_bytes) override {
    return Submit("Clear", [=, this] { return device_.Fill(to, 0, size_bytes); });
  }
  absl::Status Synchronize() override { return Outside("Synchronize"); }

  void UseStream(std::optional<void*> /*stream*/) override {}
  absl::StatusOr<void*> Stream() override { return nullptr; }
  absl::StatusOr<bool> IsCapturing() override { return EmuStreams::IsCapturing(*stream_); }
  absl::Status Signal() override { return absl::OkStatus(); }
  absl::Status AwaitSignal() override { return absl::OkStatus(); }
  void Lend(std::span<const std::span<const std::byte>> memory) override { device_.Lend(memory); }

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
  absl::StatusOr<std::function<absl::Status()>> EndCapture() override {
    Note("EndCapture");
    GO_ASSIGN_OR_RETURN(EmuStreams::Graph graph, streams_.EndCapture(*stream_));
    return [this, graph = std::move(graph)] {
      Note("Replay");
      return streams_.Replay(*stream_, graph);
    };
  }

  // Every GPU is emulated with the same code.
  std::string toolchain() const override { return HostToolchain(); }
  absl::StatusOr<std::string> Compile(const std::string& source) override {
    GO_RETURN_IF_ERROR(Outside("Compile"));
    return CompileForHost(source);
  }

  absl::StatusOr<std::vector<KernelCall>> Load(const std::string& binary,
                                               const std::vector<std::string>& names) override {
    GO_RETURN_IF_ERROR(Outside("Load"));
    GO_ASSIGN_OR_RETURN(const std::shared_ptr<void> library, LoadOnHost(binary));
    std::vector<KernelCall> calls;
    for (const std::string& name : names) {
      GO_ASSIGN_OR_RETURN(const EmuKernel kernel, EmuKernel::Find(library, name));
      calls.emplace_back([this, kernel](LaunchShape shape, std::span<void* const> words) {
        return Submit("Launch", [=, this, frozen = std::vector(words.begin(), words.end())] {
          return device_.Launch(kernel, shape, frozen);
        });
      });
    }
    return calls;
  }

  absl::StatusOr<MatmulCall> PrepareMatmul(const LtProblem& problem) override {
    GO_RETURN_IF_ERROR(Outside("PrepareMatmul"));
    GO_RETURN_IF_ERROR(device_.Accepts(problem));
    return MatmulCall{0, [this, problem](const LtOperands& operands) {
                        return Submit("Matmul",
                                      [=, this] { return device_.Multiply(problem, operands); });
                      }};
  }

  absl::StatusOr<DnnCall> PrepareConvolution(const Convolution& problem) override {
    GO_RETURN_IF_ERROR(Outside("PrepareConvolution"));
    GO_RETURN_IF_ERROR(device_.Accepts(problem));
    return DnnCall{0, [this, problem](std::span<void* const> buffers) {
                     return Submit("Convolve",
                                   [=, this, frozen = std::vector(buffers.begin(), buffers.end())] {
                                     return device_.Convolve(problem, frozen);
                                   });
                   }};
  }

  absl::StatusOr<DnnCall> PrepareAttention(const Attention& problem) override {
    GO_RETURN_IF_ERROR(Outside("PrepareAttention"));
    GO_RETURN_IF_ERROR(device_.Accepts(problem));
    return DnnCall{
        EstimatedWorkspaceBytes(problem), [this, problem](std::span<void* const> buffers) {
          return Submit("Attend", [=, this, frozen = std::vector(buffers.begin(), buffers.end())] {
            return device_.Attend(problem, frozen);
          });
        }};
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

  const std::shared_ptr<EmuDevice> owned_;  // also by its memory
  EmuDevice& device_ = *owned_;
  EmuStreams streams_;
  const std::shared_ptr<EmuStreams::Stream> stream_ = streams_.Create(false);
  HostTimer timer_;
};

}  // namespace

std::unique_ptr<Seam> MakeEmulator(const EmulatorOptions& options) {
  return std::make_unique<Emulator>(options);
}

}  // namespace graphopt::cuda
