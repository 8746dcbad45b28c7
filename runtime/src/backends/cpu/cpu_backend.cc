// The CPU: block programs for kernels, and product programs for gemms and convolutions.
#include <omp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/internal/cpu/block_program.h"
#include "kernels/internal/cpu/bundle_program.h"
#include "kernels/internal/cpu/fused_loops.h"
#include "kernels/internal/cpu/routines.h"
#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cpu/cpu_attention.h"
#include "runtime/src/backends/cpu/cpu_convolution.h"
#include "runtime/src/backends/cpu/cpu_gemm.h"
#include "runtime/src/backends/cpu/product_program.h"
#include "runtime/src/plan/gemms.h"
#include "runtime/src/run/host_memory.h"

namespace graphopt {
namespace {

// A smaller copy is over before another thread would wake.
constexpr int64_t kLeastSharedCopyBytes = int64_t{256} * 1024;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads)
      : threads_(std::min(threads > 0 ? threads : omp_get_max_threads(), omp_get_thread_limit())) {}

  bool HasLargeCaches() const override { return true; }

  std::string name() const override {
    constexpr std::array kNames = {"baseline", "AVX2", "AVX-512"};
    return Cat(threads_, threads_ == 1 ? " thread, " : " threads, ",
               kNames[static_cast<size_t>(cpu::BestIsa())],
               cpu::CanGenerateCode() ? "" : " without generated code");
  }

  absl::StatusOr<Selection> Select(const Work& work) override {
    return std::visit([this](const auto& one) -> absl::StatusOr<Selection> { return For(one); },
                      work);
  }

  // A refusal needs none of what a selection plans.
  Refusal Ask(const Work& work) override {
    const auto refusal = [&](const auto& one) -> Refusal {
      if constexpr (requires { CpuRefusal(one); }) return {CpuRefusal(one)};
      return Backend::Ask(work);
    };
    return std::visit(refusal, work);
  }

  absl::Status Prepare() override {
    for (const std::weak_ptr<Products>& chosen : std::exchange(uncompiled_, {})) {
      const std::shared_ptr<Products> products = chosen.lock();
      if (!products) continue;
      GO_RETURN_IF_ERROR(CheckRoomForOneDnn());
      for (cpu::ProductProgram& program : products->programs) GO_RETURN_IF_ERROR(program.Compile());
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
  // What one step multiplies in turn, and the fills for those that have no terms.
  struct Products {
    std::vector<cpu::ProductProgram> programs;
    std::vector<cpu::BlockProgram> fills;
  };

  Selection For(const Kernel& kernel) {
    if (kernel.gate < 0) return Interpreted<cpu::BlockProgram>(kernel);
    // The opening's last buffer is the scratch memory, which starts with room for the gate.
    auto opening = std::make_shared<const cpu::BlockProgram>(kernel.Opening(), cpu::BestIsa());
    auto whole = std::make_shared<const cpu::BlockProgram>(kernel, cpu::BestIsa());
    const int64_t scratch_bytes =
        std::max(kBufferAlignment + opening->ScratchBytes(1), whole->ScratchBytes(threads_));
    return OneLaunch(LeastTraffic(kernel), scratch_bytes,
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
    return OneLaunch(LeastTraffic(kernels), scratch_bytes,
                     [this, program = std::move(program)](std::span<void* const> buffers) {
                       program->Run(buffers, static_cast<std::byte*>(buffers.back()), threads_);
                       return absl::OkStatus();
                     });
  }

  Selection For(const Routine& routine) {
    return OneLaunch(LeastTraffic(routine), cpu::ScratchBytes(routine, threads_),
                     [this, routine](std::span<void* const> buffers) {
                       cpu::Run(routine, buffers, threads_);
                       return absl::OkStatus();
                     });
  }

  absl::StatusOr<Selection> For(const Gemm& gemm, const Kernel* next = nullptr) {
    if (std::string reason = CpuRefusal(gemm); !reason.empty())
      return Selection{.refusal = {std::move(reason)}};
    return Multiplied({MultiplicationOf(gemm, next)}, LeastTraffic(gemm));
  }

  absl::StatusOr<Selection> For(const Convolution& convolution, const Kernel* next = nullptr) {
    if (std::string reason = CpuRefusal(convolution); !reason.empty())
      return Selection{.refusal = {std::move(reason)}};
    return Multiplied(MultiplicationsOf(convolution, next), LeastTraffic(convolution));
  }

  absl::StatusOr<Selection> For(const Chain& chain) {
    GO_ASSIGN_OR_RETURN(
        Selection selection,
        std::visit([&](const auto& one) { return For(one, &chain.kernel); }, chain.product));
    Traffic& traffic = selection.launches[0].traffic;
    const Traffic after = LeastTraffic(chain.kernel);
    traffic = {traffic.bytes_read + after.bytes_read - traffic.bytes_written, after.bytes_written};
    return selection;
  }

  absl::StatusOr<Selection> Multiplied(std::vector<cpu::Multiplication> problems,
                                       const Traffic& traffic) {
    auto products = std::make_shared<Products>();
    int64_t scratch_bytes = 0;
    for (cpu::Multiplication& problem : problems) {
      problem.constant_b = problem.constant_b && problems.size() == 1;
      if (problem.k == 0) {
        scratch_bytes = std::max(
            scratch_bytes, products->fills.emplace_back(std::move(problem.finish), cpu::BestIsa())
                               .ScratchBytes(threads_));
        continue;
      }
      GO_ASSIGN_OR_RETURN(cpu::ProductProgram program,
                          cpu::ProductProgram::Make(std::move(problem), cpu::BestIsa(), threads_));
      scratch_bytes = std::max(scratch_bytes,
                               products->programs.emplace_back(std::move(program)).ScratchBytes());
    }
    if (std::ranges::any_of(products->programs, &cpu::ProductProgram::uses_library))
      uncompiled_.push_back(products);
    Selection selection =
        OneLaunch(traffic, scratch_bytes, [this, products](std::span<void* const> buffers) {
          auto* scratch = static_cast<std::byte*>(buffers.back());
          for (const cpu::BlockProgram& fill : products->fills)
            fill.Run(buffers, scratch, threads_);
          for (const cpu::ProductProgram& program : products->programs)
            GO_RETURN_IF_ERROR(program.Run(buffers, scratch));
          return absl::OkStatus();
        });
    if (products->programs.empty() || products->programs[0].PackedBytes() == 0) return selection;
    const cpu::ProductProgram& program = products->programs[0];
    Selection packing = OneLaunch({}, 0, [products](std::span<void* const> buffers) {
      products->programs[0].Pack(static_cast<std::byte*>(buffers[0]),
                                 static_cast<std::byte*>(buffers[1]),
                                 static_cast<std::byte*>(buffers[2]));
      return absl::OkStatus();
    });
    selection.preparation = {program.problem().b.buffer,
                             {program.PackedLayout()},
                             program.PackedBytes(),
                             std::move(packing.launches[0].start)};
    return selection;
  }

  Selection For(const Attention& attention) {
    if (std::string reason = CpuRefusal(attention); !reason.empty())
      return {.refusal = {std::move(reason)}};
    return OneLaunch(LeastTraffic(attention), CpuScratchBytes(attention, threads_),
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

  // The first launch is when all the buffers have their memory.
  template <typename F>
  Selection OneLaunch(const Traffic& traffic, int64_t scratch_bytes, F launch) {
    Launcher checking = [this, launch = std::move(launch)](std::span<void* const> buffers) {
      if (new_threads_ > 0) GO_RETURN_IF_ERROR(CheckRoomForThreads(new_threads_));
      new_threads_ = 0;
      return launch(buffers);
    };
    return {{{traffic, std::move(checking)}}, scratch_bytes};
  }

  const int threads_;
  int new_threads_ = threads_ - 1;  // that no check has counted
  std::vector<std::weak_ptr<Products>> uncompiled_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace graphopt
