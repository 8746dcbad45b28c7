// Compiling, loading and launching. NVRTC compiles each source as usual. Its cubin cannot run here,
// so the image that it gives also holds the source, which the emulator compiles for the host.
#include <nvrtc.h>

#include <cstring>

#include "kernels/internal/cuda/generator.h"
#include "runtime/src/backends/emulator/host_compiler.h"
#include "tests/stand_in/stand_in.h"

namespace graphopt::stand_in {
namespace {

#define GO_NVRTC(function) GO_ORIGINAL(Cat("libnvrtc.so.", CUDART_VERSION / 1000), function)

// An image is this, the source without its platform, a zero byte, and the cubin.
constexpr std::string_view kMagic = "graphopt stand-in\n";

struct Library {
  std::string source;
  std::shared_ptr<void> on_host = {};  // from its first launch
};

struct LoadedKernel {
  std::weak_ptr<Library> library;
  std::string name;
  size_t num_pointers;
};

// What comes before each program's cubin. Empty for one that is not graphopt's.
auto& prefixes = *new std::map<nvrtcProgram, std::string>;
auto& libraries = *new Handles<cudaLibrary_t, Library>;
auto& kernels = *new Handles<cudaKernel_t, LoadedKernel>;

std::string PrefixOf(nvrtcProgram program) {
  const std::scoped_lock lock(Gpu::Get().mutex);
  return prefixes[program];
}

absl::StatusOr<cuda::EmuKernel> OnHost(const LoadedKernel& kernel, bool dry) {
  const std::shared_ptr<Library> library = kernel.library.lock();
  if (!library) return Invalid("the kernel's library was unloaded");
  if (dry) return cuda::EmuKernel{};
  if (!library->on_host) {
    GO_ASSIGN_OR_RETURN(const std::string binary,
                        cuda::CompileForHost(cuda::EmuPlatform() + library->source));
    GO_ASSIGN_OR_RETURN(library->on_host, cuda::LoadOnHost(binary));
  }
  return cuda::EmuKernel::Find(library->on_host, kernel.name);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int num_headers, const char* const* headers,
                               const char* const* header_names) {
  const nvrtcResult result =
      GO_NVRTC(nvrtcCreateProgram)(program, source, name, num_headers, headers, header_names);
  if (result != NVRTC_SUCCESS) return result;
  const std::string platform = cuda::GpuPlatform();
  const std::scoped_lock lock(Gpu::Get().mutex);
  prefixes[*program] = std::string_view(source).starts_with(platform)
                           ? Cat(kMagic, source + platform.size(), '\0')
                           : "";
  return result;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int num_options, const char* const* options) {
  const absl::Status counted = Run(__func__, [](Gpu& gpu) {
    ++gpu.counts["compilations"];
    return absl::OkStatus();
  });
  return counted.ok() ? GO_NVRTC(nvrtcCompileProgram)(program, num_options, options)
                      : NVRTC_ERROR_INTERNAL_ERROR;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  const nvrtcResult result = GO_NVRTC(nvrtcGetCUBINSize)(program, size);
  // With only PTX there is nothing to load, and there must be nothing here either.
  if (*size > 0) *size += PrefixOf(program).size();
  return result;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  size_t size = 0;
  const nvrtcResult sized = nvrtcGetCUBINSize(program, &size);
  if (sized != NVRTC_SUCCESS || size == 0) return sized;
  return GO_NVRTC(nvrtcGetCUBIN)(program, std::ranges::copy(PrefixOf(program), image).out);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* /*jit*/,
                                void** /*jit_values*/, unsigned /*num_jit*/,
                                cudaLibraryOption* /*options*/, void** /*values*/,
                                unsigned /*num_options*/) {
  return RunCuda(__func__, [&](Gpu&) {
    const std::string_view prefix = static_cast<const char*>(code);
    if (!prefix.starts_with(kMagic) || std::memcmp(prefix.end() + 1, "\177ELF", 4) != 0)
      return Invalid("the image is no cubin that NVRTC made under the stand-in");
    *library = libraries.Add(std::make_shared<Library>(Library{Cat(prefix.substr(kMagic.size()))}));
    return absl::OkStatus();
  });
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  return RunCuda(__func__, [&](Gpu&) { return libraries.Remove(library); });
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  return RunCuda(__func__, [&](Gpu&) -> absl::Status {
    GO_ASSIGN_OR_RETURN(const auto loaded, libraries.Find(library));
    const std::string start = Cat("GO_KERNEL(", name, ", ");
    const size_t at = loaded->source.find(start);
    if (at == std::string::npos) return Invalid("the library has no kernel ", name);
    const size_t num_pointers = std::strtoul(&loaded->source[at + start.size()], nullptr, 10);
    *kernel = kernels.Add(std::make_shared<LoadedKernel>(LoadedKernel{loaded, name, num_pointers}));
    return absl::OkStatus();
  });
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** parameters,
                             size_t shared_bytes, cudaStream_t stream) {
  return RunCuda(__func__, [&](Gpu& gpu) -> absl::Status {
    const auto kernel =
        kernels.Find(static_cast<cudaKernel_t>(const_cast<void*>(function))).value_or(nullptr);
    if (!kernel) return gpu.LaunchForeign();
    if (block.x != cuda::kBlockThreads || block.y * block.z * grid.y * grid.z != 1)
      return Internal("this shape of a launch is not modelled");
    const cuda::LaunchShape shape{grid.x, static_cast<int>(shared_bytes)};
    GO_RETURN_IF_ERROR(cuda::EmuDevice::CheckShape(shape));
    GO_ASSIGN_OR_RETURN(const auto on_host, OnHost(*kernel, gpu.device.options().dry));
    void* const* pointers = static_cast<void* const*>(parameters[0]);
    return gpu.Launch(stream,
                      [=, &gpu, frozen = std::vector(pointers, pointers + kernel->num_pointers)] {
                        return gpu.device.Launch(on_host, shape, frozen);
                      });
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
}  // namespace graphopt::stand_in
