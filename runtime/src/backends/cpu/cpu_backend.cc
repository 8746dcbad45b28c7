// The CPU: block programs for kernels, and oneDNN for products and convolutions.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>

#include "kernels/internal/cpu/block_program.h"
#include "kernels/internal/cpu/routines.h"
#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cpu/cpu_convolution.h"
#include "runtime/src/backends/cpu/cpu_gemm.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads > 0 ? threads : omp_get_max_threads()) {}

  bool ReusesLongRows() const override { return true; }

  std::string name() const override {
    constexpr std::array kNames = {"baseline", "AVX2", "AVX-512"};
    return Cat(threads_, threads_ == 1 ? " thread, " : " threads, ",
               kNames[static_cast<size_t>(cpu::BestIsa())]);
  }

  Refusal Ask(const Gemm& gemm) override { return {CpuRefusal(gemm)}; }

  Refusal Ask(const Convolution& convolution) override {
    const absl::Status chosen = CpuConvolution::Choose(convolution, threads_).status();
    if (!absl::IsUnimplemented(chosen)) Fail(chosen);
    return {Cat(chosen.message())};
  }

  Cost CostOf(const Gemm& gemm) const override { return CpuCost(gemm, threads_); }

  // Its scratch memory is small, stays in the cache, and is not part of the plan.
  Cost CostOf(const Kernel& kernel) const override { return {LeastTraffic(kernel)}; }

  std::vector<Cost> CostOf(const Routine& routine) const override {
    return {{LeastTraffic(routine), cpu::ScratchBytes(routine, threads_)}};
  }

  absl::StatusOr<Cost> CostOf(const Convolution& convolution) override {
    GO_ASSIGN_OR_RETURN(const auto chosen, CpuConvolution::Choose(convolution, threads_));
    return chosen->cost();
  }

  bool sees_host_memory() const override { return true; }

  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) override {
    GO_ASSIGN_OR_RETURN(blocks_.emplace_back(), AllocateOnHost(size_bytes));
    return blocks_.back().get();
  }

  absl::Status Upload(void* to, const Tensor& from) override {
    std::memcpy(to, from.data(), from.bytes().size());
    return absl::OkStatus();
  }

  absl::Status Download(Tensor& to, const void* from) override {
    std::memcpy(to.data(), from, to.bytes().size());
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, int64_t size_bytes) override {
#pragma omp parallel for num_threads(threads_)
    for (int part = 0; part < threads_; ++part) {
      const int64_t start = size_bytes * part / threads_;
      std::memcpy(static_cast<std::byte*>(to) + start, static_cast<const std::byte*>(from) + start,
                  size_bytes * (part + 1) / threads_ - start);
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

  absl::StatusOr<std::vector<Launcher>> Prepare(std::span<const Step* const> steps) override {
    std::vector<Launcher> launchers;
    int64_t scratch_bytes = 0;
    for (const Step* step : steps) {
      if (const auto* gemm = std::get_if<Gemm>(&step->work)) {
        launchers.emplace_back([this, gemm](std::span<void* const> buffers) {
          return RunOnCpu(*gemm, buffers, threads_);
        });
        continue;
      }
      if (const auto* routine = std::get_if<Routine>(&step->work)) {
        launchers.emplace_back([this, routine](std::span<void* const> buffers) {
          cpu::Run(*routine, buffers, threads_);
          return absl::OkStatus();
        });
        continue;
      }
      if (const auto* convolution = std::get_if<Convolution>(&step->work)) {
        GO_ASSIGN_OR_RETURN(const auto chosen, CpuConvolution::Choose(*convolution, threads_));
        GO_RETURN_IF_ERROR(chosen->Compile());
        launchers.emplace_back(
            [chosen](std::span<void* const> buffers) { return chosen->Run(buffers); });
        continue;
      }
      const cpu::BlockProgram& program =
          programs_.emplace_back(std::get<Kernel>(step->work), cpu::BestIsa());
      scratch_bytes = std::max(scratch_bytes, program.ScratchBytes(threads_));
      launchers.emplace_back([this, &program](std::span<void* const> buffers) {
        program.Run(buffers, scratch_, threads_);
        return absl::OkStatus();
      });
    }
    for (size_t i = 0; i < steps.size(); ++i)
      launchers[i] = CheckingRoom(*steps[i], std::move(launchers[i]));
    GO_ASSIGN_OR_RETURN(scratch_, Allocate(scratch_bytes));
    // Loops run past the end of a short block, into whatever is there.
    std::memset(scratch_, 0, scratch_bytes);
    return launchers;
  }

 private:
  // A step's first launch is when all the buffers have their memory.
  Launcher CheckingRoom(const Step& step, Launcher launch) {
    const bool in_library =
        std::holds_alternative<Gemm>(step.work) || std::holds_alternative<Convolution>(step.work);
    return [this, in_library, launch = std::move(launch),
            checked = false](std::span<void* const> buffers) mutable {
      if (!checked) {
        GO_RETURN_IF_ERROR(in_library ? CheckRoomForOneDnn(new_threads_)
                                      : CheckRoomForThreads(new_threads_));
        checked = true;
        new_threads_ = 0;
      }
      return launch(buffers);
    };
  }

  const int threads_;
  int new_threads_ = threads_ - 1;  // that no check has counted
  std::vector<HostMemory> blocks_;
  std::deque<cpu::BlockProgram> programs_;
  std::byte* scratch_ = nullptr;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace graphopt
