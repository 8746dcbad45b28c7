#include "runtime/src/cuda/cuda_backend.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kernels/src/cuda/generator.h"

namespace graphopt::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::unique_ptr<Seam> seam) : seam_(std::move(seam)) {}

  std::string name() const override { return seam_->name(); }

  // Any failure to prepare counts as a refusal: which status means "no kernel" is not documented.
  std::string Refusal(const Gemm& gemm) override {
    const LtProblem problem = DescribeForLt(gemm);
    const std::string rule = BrokenRule(problem, seam_->compute_capability());
    return !rule.empty() ? rule : Cat(seam_->PrepareMatmul(problem).status().message());
  }

  KernelCost CostOf(const Kernel& kernel) const override {
    const Geometry geometry = ChooseGeometry(kernel);
    return {geometry.traffic, geometry.scratch_bytes};
  }

  bool sees_host_memory() const override { return false; }
  absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) override {
    return seam_->Allocate(size_bytes);
  }
  absl::Status Upload(void* to, const Tensor& from) override {
    return seam_->Upload(to, from.data(), from.bytes().size());
  }
  absl::Status Download(Tensor& to, const void* from) override {
    return seam_->Download(to.data(), from, to.bytes().size());
  }
  absl::Status Finish() override { return seam_->Synchronize(); }

  absl::StatusOr<std::vector<Launcher>> Prepare(std::span<const Step* const> steps) override {
    const Source source = GenerateSource(steps);
    if (!source.names.empty()) {
      GO_RETURN_IF_ERROR(seam_->Load(
          (seam_->is_gpu() ? GpuPlatform() : EmuPlatform()) + source.text, source.names));
    }
    std::vector<Launcher> launchers;
    int64_t num_counters = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      if (const auto* gemm = std::get_if<Gemm>(&steps[i]->work)) {
        GO_ASSIGN_OR_RETURN(launchers.emplace_back(), PrepareGemm(*gemm));
        continue;
      }
      const auto& kernel = std::get<Kernel>(steps[i]->work);
      const Geometry geometry = ChooseGeometry(kernel);
      num_counters = std::max(num_counters, geometry.num_counters);
      launchers.emplace_back([this, number = source.kernel_of[i],
                              shape = LaunchShape{geometry.blocks, geometry.shared_bytes},
                              pointers = std::vector<void*>(kernel.num_buffers + 2)](
                                 std::span<void* const> buffers) mutable {
        std::ranges::copy(buffers, pointers.begin());
        pointers.back() = counters_;
        return seam_->Launch(number, shape, pointers);
      });
    }
    // Each kernel leaves the counters at zero, so this is the only time that they are cleared.
    const Tensor zeros({DType::kU32, {num_counters}});
    GO_ASSIGN_OR_RETURN(counters_, Allocate(zeros.type().size_bytes()));
    GO_RETURN_IF_ERROR(Upload(counters_, zeros));
    GO_RETURN_IF_ERROR(Finish());
    return launchers;
  }

 private:
  absl::StatusOr<Launcher> PrepareGemm(const Gemm& gemm) {
    GO_ASSIGN_OR_RETURN(const int matmul, seam_->PrepareMatmul(DescribeForLt(gemm)));
    return Launcher([this, matmul, &gemm](std::span<void* const> buffers) {
      const auto start = [&](const Gemm::Operand& operand, Gemm::Buffer buffer) {
        return static_cast<std::byte*>(buffers[buffer]) + operand.offset * SizeBytes(operand.dtype);
      };
      // Swapped, as in DescribeForLt().
      LtOperands operands{start(gemm.b, Gemm::kB), start(gemm.a, Gemm::kA), buffers[Gemm::kResult]};
      if (gemm.scaled) {
        operands.scale_a = static_cast<const float*>(buffers[Gemm::kScaleB]);
        operands.scale_b = static_cast<const float*>(buffers[Gemm::kScaleA]);
      }
      return seam_->Matmul(matmul, operands);
    });
  }

  const std::unique_ptr<Seam> seam_;
  std::byte* counters_ = nullptr;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(std::unique_ptr<Seam> seam) {
  return std::make_unique<CudaBackend>(std::move(seam));
}

Source GenerateSource(std::span<const Step* const> steps) {
  Source source{Skeletons(), {}, {}};
  std::map<std::string, int> known;
  for (const Step* step : steps) {
    const auto* kernel = std::get_if<Kernel>(&step->work);
    if (kernel == nullptr) {
      source.kernel_of.push_back(-1);
      continue;
    }
    const Geometry geometry = ChooseGeometry(*kernel);
    const auto [entry, added] =
        known.try_emplace(GenerateKernel("", *kernel, geometry), source.names.size());
    source.kernel_of.push_back(entry->second);
    if (!added) continue;
    source.names.push_back(Cat("kernel_", entry->second));
    Append(source.text, "\n", GenerateKernel(source.names.back(), *kernel, geometry));
  }
  return source;
}

}  // namespace graphopt::cuda
