#include "runtime/src/run/devices.h"

#include <array>
#include <utility>

namespace graphopt {

std::string ToString(Device device) {
  return std::array{"auto", "cuda", "cuda-emu", "cpu", "reference"}[static_cast<size_t>(device)];
}

absl::StatusOr<ChosenDevice> ChooseDevice(const RunOptions& options, bool will_run,
                                          cuda::BackendOptions for_cuda) {
  for_cuda.tf32_products = options.tf32_products;
  for_cuda.tf32_convolutions = options.tf32_convolutions;
  const auto named = [](Device device, std::unique_ptr<Backend> backend,
                        std::string_view remark = "") {
    std::string name = Cat(backend->name(), remark);
    return ChosenDevice{device, std::move(backend), std::move(name)};
  };
  const auto emulated = [&] {
    return cuda::MakeBackend(cuda::MakeEmulator({.compute_capability = options.compute_capability}),
                             for_cuda);
  };
  switch (options.device) {
    case Device::kReference:
      return ChosenDevice{Device::kReference, MakeCpuBackend(1), "one node at a time"};
    case Device::kCpu: return named(Device::kCpu, MakeCpuBackend(options.threads));
    case Device::kCudaEmu: for_cuda.asserts = false; return named(Device::kCudaEmu, emulated());
    default: break;
  }
  absl::StatusOr<std::unique_ptr<cuda::Seam>> gpu = cuda::OpenGpu();
  if (gpu.ok()) return named(Device::kCuda, cuda::MakeBackend(*std::move(gpu), for_cuda));
  if (!absl::IsFailedPrecondition(gpu.status())) return At(gpu.status(), "the GPU failed");
  if (options.device == Device::kAuto)
    return named(Device::kCpu, MakeCpuBackend(options.threads), Cat("; ", gpu.status().message()));
  if (will_run) return At(gpu.status(), "cannot run on cuda");
  return ChosenDevice{Device::kCuda, emulated(),
                      Cat("planned for sm_", options.compute_capability, " without a GPU")};
}

}  // namespace graphopt
