// The CPU: block programs for kernels, and oneDNN for products and convolutions.
#include <omp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/internal/cpu/block_program.h"
#include "kernels/internal/cpu/bundle_program.h"
#include "kernels/internal/cpu/routines.h"
#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cpu/cpu_attention.h"
#include "runtime/src/backends/cpu/cpu_convolution.h"
#include "runtime/src/backends/cpu/cpu_gemm.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt {
namespace {

// A smaller copy is over before another thread would wake.
constexpr int64_t kLeastSharedCopyBytes = int64_t{256} * 1024;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : threads_(std::min(threads > 0 ? threads : omp_get_max_threads(), omp_get_thread_limit())) {}

  bool ReusesLongRows() const override { return true; }

  std::string name() const override {
    constexpr std::array kNames = {"baseline", "AVX2", "AVX-512"};
    return Cat(threads_, threads_ == 1 ? " thread, " : " threads, ",
               kNames[static_cast<size_t>(cpu::BestIsa())]);
  }

  absl::StatusOr<Selection> Select(const Work& work) override {
    return std::visit([this](const auto& one) -> absl::StatusOr<Selection> { return For(one); },
                      work);
  }

  absl::Status Prepare() override {
    std::erase_if(kept_weights_, [](const auto& entry) { return entry.second.expired(); });
    for (const std::weak_ptr<CpuConvolution>& chosen : std::exchange(uncompiled_, {})) {
      if (const auto convolution = chosen.lock()) GO_RETURN_IF_ERROR(convolution->Compile());
    }
    return absl::OkStatus();
  }

  bool sees_host_memory() const override { return true; }

  absl::StatusOr<Memory> Allocate(int64_t size_bytes) override {
    return AllocateOnHost(size_bytes);
  }
  absl::Status Upload(void* to, const void* from, int64_t size_bytes) override {
    return Copy(to, from, size_bytes);
  }
  absl::Status Download(void* to, const void* from, int64_t size_bytes) override {
    return Copy(to, from, size_bytes);
  }

  absl::Status Copy(void* to, const void* from, int64_t size_bytes) override {
    const int parts = size_bytes < kLeastSharedCopyBytes || new_threads_ > 0 ? 1 : threads_;
#pragma omp parallel for num_threads(threads_) if (parts > 1)
    for (int part = 0; part < parts; ++part) {
      const int64_t start = size_bytes * part / parts;
      std::copy_n(static_cast<const std::byte*>(from) + start,
                  size_bytes * (part + 1) / parts - start, static_cast<std::byte*>(to) + start);
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  Selection For(const Kernel& kernel) {
    if (kernel.gate < 0) return Interpreted<cpu::BlockProgram>(kernel);
    // The opening's last buffer is the scratch memory, which starts with room for the gate.
    auto opening = std::make_shared<const cpu::BlockProgram>(kernel.Opening(), cpu::BestIsa());
    auto whole = std::make_shared<const cpu::BlockProgram>(kernel, cpu::BestIsa());
    const int64_t scratch_bytes =
        std::max(kBufferAlignment + opening->ScratchBytes(1), whole->ScratchBytes(threads_));
    return OneLaunch({LeastTraffic(kernel), scratch_bytes}, false,
                     [this, opening, whole](std::span<void* const> buffers) {
                       auto* scratch = static_cast<std::byte*>(buffers.back());
                       opening->Run(buffers, scratch + kBufferAlignment, 1);
                       if (*scratch != std::byte{0}) whole->Run(buffers, scratch, threads_);
                       return absl::OkStatus();
                     });
  }
  Selection For(const Bundle& bundle) { return Interpreted<cpu::BundleProgram>(bundle); }

  template <typename Program, typename Kernels>
  Selection Interpreted(const Kernels& kernels) {
    auto program = std::make_shared<const Program>(kernels, cpu::BestIsa());
    const int64_t scratch_bytes = program->ScratchBytes(threads_);
    return OneLaunch({LeastTraffic(kernels), scratch_bytes}, false,
                     [this, program = std::move(program)](std::span<void* const> buffers) {
                       program->Run(buffers, static_cast<std::byte*>(buffers.back()), threads_);
                       return absl::OkStatus();
                     });
  }

  Selection For(const Routine& routine) {
    return OneLaunch({LeastTraffic(routine), cpu::ScratchBytes(routine, threads_)}, false,
                     [this, routine](std::span<void* const> buffers) {
                       cpu::Run(routine, buffers, threads_);
                       return absl::OkStatus();
                     });
  }

  Selection For(const Gemm& gemm) {
    if (std::string reason = CpuRefusal(gemm); !reason.empty())
      return {.refusal = {std::move(reason)}};
    return OneLaunch(CpuCost(gemm, threads_), true, [this, gemm](std::span<void* const> buffers) {
      return RunOnCpu(gemm, buffers, threads_);
    });
  }

  absl::StatusOr<Selection> For(const Convolution& convolution) {
    auto chosen = CpuConvolution::Choose(convolution, threads_);
    if (absl::IsUnimplemented(chosen.status()))
      return Selection{.refusal = {Cat(chosen.status().message())}};
    GO_RETURN_IF_ERROR(chosen.status());
    uncompiled_.push_back(*chosen);
    return OneLaunch((*chosen)->cost(), true,
                     [this, chosen = *chosen](std::span<void* const> buffers) {
                       return chosen->Run(buffers, kept_weights_);
                     });
  }

  Selection For(const Attention& attention) {
    if (std::string reason = CpuRefusal(attention); !reason.empty())
      return {.refusal = {std::move(reason)}};
    return OneLaunch({LeastTraffic(attention), CpuScratchBytes(attention, threads_)}, false,
                     [this, attention](std::span<void* const> buffers) {
                       RunOnCpu(attention, buffers, threads_);
                       return absl::OkStatus();
                     });
  }

  static Selection For(const Verdict& verdict) {
    return {{{{}, [verdict](std::span<void* const> buffers) {
                return Judge(verdict, *static_cast<const int64_t*>(buffers[0]));
              }}}};
  }

  template <typename Other>
  static Selection For(const Other& /*work*/) {
    return {.refusal = {"the CPU has no such step"}};
  }

  // A step's first launch is when all the buffers have their memory.
  template <typename F>
  Selection OneLaunch(const Cost& cost, bool in_library, F launch) {
    Launcher checking = [this, in_library, launch = std::move(launch),
                         checked = false](std::span<void* const> buffers) mutable {
      if (!checked) {
        GO_RETURN_IF_ERROR(in_library ? CheckRoomForOneDnn(new_threads_)
                                      : CheckRoomForThreads(new_threads_));
        checked = true;
        new_threads_ = 0;
      }
      return launch(buffers);
    };
    return {{{cost.traffic, std::move(checking)}}, cost.scratch_bytes};
  }

  const int threads_;
  int new_threads_ = threads_ - 1;  // that no check has counted
  std::vector<std::weak_ptr<CpuConvolution>> uncompiled_;
  KeptWeights kept_weights_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace graphopt
