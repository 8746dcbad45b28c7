// The seam without a GPU: the same kernels, compiled for the host, and the libraries by their
// definitions.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <tuple>
#include <utility>

#include "runtime/src/cuda/cuda_backend.h"
#include "runtime/src/cuda/emu_block.h"
#include "runtime/src/cuda/emu_stream.h"
#include "runtime/src/cuda/host_compiler.h"
#include "runtime/src/host_memory.h"
#include "runtime/src/host_timer.h"

namespace graphopt::cuda {
namespace {

// Fills memory that nothing has written. It is a NaN in every signed float type but the fnuz ones.
constexpr int kPoison = 0xFF;
// Follows a block's shared memory, to show writes past its end.
constexpr int kSharedGuardBytes = 4096;

class Emulator final : public Seam, private EmuHost {
 public:
  explicit Emulator(const EmulatorOptions& options)
      : EmuHost{}, options_(options), stream_(options.calls) {
    barrier = [](EmuHost* host) { Self(host).block_->Barrier(); };
    shuffle_xor = [](EmuHost* host, unsigned value, int mask) {
      return Self(host).block_->ShuffleXor(value, mask);
    };
    touch = [](EmuHost* host, const void* address, unsigned size, unsigned alignment, int site,
               bool write) { return Self(host).Touch(address, size, alignment, site, write); };
  }

  std::string name() const override {
    return Cat("sm_", options_.compute_capability, " emulated on the host");
  }
  int compute_capability() const override { return options_.compute_capability; }
  bool is_gpu() const override { return false; }

  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) override {
    GO_RETURN_IF_ERROR(stream_.Outside("Allocate"));
    GO_ASSIGN_OR_RETURN(HostMemory memory, AllocateOnHost(size_bytes));
    std::byte* start = memory.get();
    std::memset(start, kPoison, size_bytes);
    allocations_[start] = {std::move(memory), size_bytes};
    return start;
  }

  absl::Status Upload(void* to, const void* from, size_t size_bytes) override {
    return Transfer("Upload", to, from, size_bytes, {to});
  }
  absl::Status Download(void* to, const void* from, size_t size_bytes) override {
    return Transfer("Download", to, from, size_bytes, {from});
  }
  absl::Status Copy(void* to, const void* from, size_t size_bytes) override {
    return Transfer("Copy", to, from, size_bytes, {to, from});
  }
  absl::Status Synchronize() override { return stream_.Outside("Synchronize"); }

  absl::Status EnterStream(void* /*stream*/,
                           std::span<const std::span<const std::byte>> memory) override {
    lent_.assign(memory.begin(), memory.end());
    return stream_.Outside("EnterStream");
  }
  absl::Status LeaveStream(void* /*stream*/) override {
    lent_.clear();
    return stream_.Outside("LeaveStream");
  }

  absl::Status Mark() override {
    timer_.Mark();
    return stream_.Outside("Mark");
  }
  absl::StatusOr<std::vector<double>> TakeIntervalsMs() override {
    GO_RETURN_IF_ERROR(stream_.Outside("TakeIntervalsMs"));
    return timer_.TakeIntervalsMs();
  }

  absl::Status BeginCapture() override { return stream_.BeginCapture(); }
  absl::StatusOr<int> EndCapture() override { return stream_.EndCapture(); }
  absl::Status Replay(int graph) override { return stream_.Replay(graph); }

  // Every GPU is emulated with the same code.
  std::string toolchain() const override { return HostToolchain(); }
  absl::StatusOr<std::string> Compile(const std::string& source) override {
    GO_RETURN_IF_ERROR(stream_.Outside("Compile"));
    return CompileForHost(source);
  }

  absl::Status Load(const std::string& binary, const std::vector<std::string>& names) override {
    GO_RETURN_IF_ERROR(stream_.Outside("Load"));
    kernels_.clear();
    GO_ASSIGN_OR_RETURN(library_, LoadOnHost(binary));
    void* host = dlsym(library_.get(), "graphopt_emu_host");
    if (host == nullptr) return Internal("the module lacks the emulator's platform");
    *static_cast<EmuHost**>(host) = this;
    for (const std::string& name : names) {
      kernels_.push_back(reinterpret_cast<Entry>(dlsym(library_.get(), name.c_str())));
      if (kernels_.back() == nullptr) return Internal("the module has no kernel ", name);
    }
    block_ = std::make_unique<EmuBlock>(static_cast<EmuHost&>(*this), options_.reversed);
    return absl::OkStatus();
  }

  absl::Status Launch(int kernel, LaunchShape shape, std::span<void* const> pointers) override {
    return stream_.Submit("Launch",
                          [=, this, frozen = std::vector(pointers.begin(), pointers.end())] {
                            return RunKernel(kernel, shape, frozen);
                          });
  }

  absl::Status RunKernel(int kernel, LaunchShape shape, std::span<void* const> pointers) {
    GO_RETURN_IF_ERROR(fault_);
    if (shape.blocks < 1 || shape.blocks > INT32_MAX || shape.shared_bytes > kMaxSharedBytes) {
      return Internal("cannot launch ", shape.blocks, " blocks with ", shape.shared_bytes,
                      " bytes of shared memory");
    }
    GO_ASSIGN_OR_RETURN(const HostMemory memory,
                        AllocateOnHost(shape.shared_bytes + kSharedGuardBytes));
    shared = reinterpret_cast<char*>(memory.get());
    const std::function<void()> body = [&] { kernels_[kernel](pointers.data()); };
    for (int64_t i = 0; i < shape.blocks && fault_.ok(); ++i) {
      block = options_.reversed ? shape.blocks - 1 - i : i;
      std::memset(shared, kPoison, shape.shared_bytes + kSharedGuardBytes);
      fault_.Update(block_->Run(body));
      if (std::count(shared + shape.shared_bytes, shared + shape.shared_bytes + kSharedGuardBytes,
                     static_cast<char>(kPoison)) != kSharedGuardBytes) {
        fault_.Update(Internal("a write past the end of shared memory"));
      }
    }
    return EndStep();
  }

  absl::StatusOr<int> PrepareMatmul(const LtProblem& problem) override {
    GO_RETURN_IF_ERROR(stream_.Outside("PrepareMatmul"));
    const std::string rule = BrokenRule(problem, options_.compute_capability);
    if (!rule.empty()) return Unimplemented(rule);
    if (options_.lacks_kernel && options_.lacks_kernel(problem))
      return Unimplemented("cuBLASLt has no kernel for it");
    matmuls_.push_back(problem);
    return static_cast<int>(matmuls_.size()) - 1;
  }

  absl::Status Matmul(int matmul, const LtOperands& operands) override {
    return stream_.Submit("Matmul", [=, this] { return RunMatmul(matmul, operands); });
  }

  absl::Status RunMatmul(int matmul, const LtOperands& operands) {
    fault_.Update(
        EvaluateByDefinition(matmuls_[matmul], operands, std::bind_front(&Emulator::Touch, this)));
    return EndStep();
  }

  absl::StatusOr<PreparedConvolution> PrepareConvolution(const Convolution& problem) override {
    GO_RETURN_IF_ERROR(stream_.Outside("PrepareConvolution"));
    const std::string rule = BrokenRule(problem, options_.compute_capability);
    if (!rule.empty()) return Unimplemented(rule);
    convolutions_.push_back(problem);
    return PreparedConvolution{static_cast<int>(convolutions_.size()) - 1};
  }

  absl::Status Convolve(int convolution, std::span<void* const> buffers) override {
    return stream_.Submit("Convolve",
                          [=, this, frozen = std::vector(buffers.begin(), buffers.end())] {
                            return RunConvolution(convolution, frozen);
                          });
  }

  absl::Status RunConvolution(int convolution, std::span<void* const> buffers) {
    const Convolution& problem = convolutions_[convolution];
    std::array<Tensor, 3> tensors;
    for (const Convolution::Role role : Convolution::kRoles) {
      tensors[role] = Tensor({problem.dtype, problem.shapes[role]});
      const size_t size = tensors[role].bytes().size();
      if (!Touch(buffers[role], size, 16, role, role == problem.result)) return EndStep();
      std::memcpy(tensors[role].data(), buffers[role], size);
    }
    EvaluateByDefinition(problem, tensors);
    const Tensor& result = tensors[problem.result];
    std::memcpy(buffers[problem.result], result.data(), result.bytes().size());
    return EndStep();
  }

 private:
  using Entry = void (*)(void* const*);
  struct Allocation {
    HostMemory memory;
    int64_t size_bytes = 0;
  };

  static Emulator& Self(EmuHost* host) { return *static_cast<Emulator*>(host); }

  bool IsAllocated(const void* address, size_t size) const {
    const auto* start = static_cast<const std::byte*>(address);
    for (const std::span<const std::byte> lent : lent_) {
      const uintptr_t offset =
          reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(lent.data());
      if (offset < lent.size() && size <= lent.size() - offset) return true;
    }
    const auto after = allocations_.upper_bound(start);
    if (after == allocations_.begin()) return false;
    const auto& [base, allocation] = *std::prev(after);
    return reinterpret_cast<uintptr_t>(start) + size <=
           reinterpret_cast<uintptr_t>(base) + allocation.size_bytes;
  }

  absl::Status Transfer(std::string_view call, void* to, const void* from, size_t size_bytes,
                        std::initializer_list<const void*> on_device) {
    GO_RETURN_IF_ERROR(stream_.Outside(call));
    for (const void* address : on_device) {
      if (!IsAllocated(address, size_bytes))
        return Internal("a copy reaches outside device memory");
    }
    std::memcpy(to, from, size_bytes);
    return absl::OkStatus();
  }

  bool Touch(const void* address, size_t size, unsigned alignment, int site, bool write) {
    const bool aligned = reinterpret_cast<uintptr_t>(address) % alignment == 0;
    if (!aligned || !IsAllocated(address, size)) {
      fault_.Update(Internal(write ? "a write of " : "a read of ", size, " bytes is ",
                             aligned ? "outside device memory" : "misaligned"));
      return false;
    }
    if (options_.watch) {
      options_.watch({block, static_cast<int>(thread), site, write,
                      reinterpret_cast<uintptr_t>(address), size});
    }
    if (options_.traffic != nullptr) touched_.emplace_back(write, site, address, size);
    return true;
  }

  absl::Status EndStep() {
    if (options_.traffic != nullptr) {
      std::ranges::sort(touched_);
      touched_.erase(std::ranges::unique(touched_).begin(), touched_.end());
      Traffic& traffic = options_.traffic->emplace_back();
      for (const auto& [write, site, address, size] : touched_)
        (write ? traffic.bytes_written : traffic.bytes_read) += size;
      touched_.clear();
    }
    return fault_;
  }

  const EmulatorOptions options_;
  EmuStream stream_;
  HostTimer timer_;
  std::map<const std::byte*, Allocation> allocations_;
  std::vector<std::span<const std::byte>> lent_;
  std::shared_ptr<void> library_;
  std::vector<Entry> kernels_;
  std::unique_ptr<EmuBlock> block_;
  std::vector<LtProblem> matmuls_;
  std::vector<Convolution> convolutions_;
  std::vector<std::tuple<bool, int, const void*, size_t>> touched_;
  // As on a GPU, the first fault spoils everything after it.
  absl::Status fault_;
};

}  // namespace

std::unique_ptr<Seam> MakeEmulator(const EmulatorOptions& options) {
  return std::make_unique<Emulator>(options);
}

}  // namespace graphopt::cuda
