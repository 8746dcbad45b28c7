// Loads libgraphopt_cuda.so when it is first needed.
#include <dlfcn.h>

#include "runtime/src/backends/cuda/cuda_backend.h"

#define GO_STRING(name) #name
#define GO_EXPANDED_STRING(name) GO_STRING(name)

namespace graphopt::cuda {
namespace {

// Neither library is ever unloaded.
absl::StatusOr<const Module*> Load() {
  void* library = dlopen("libgraphopt_cuda.so", RTLD_NOW | RTLD_LOCAL);
  void* entry =
      library == nullptr ? nullptr : dlsym(library, GO_EXPANDED_STRING(GO_CUDA_MODULE_ENTRY));
  if (entry == nullptr) {
    return absl::FailedPreconditionError(
        Cat("the CUDA back end, which is built if the CUDA Toolkit is found, did not load: ",
            dlerror()));
  }
  return reinterpret_cast<const Module* (*)()>(entry)();
}

}  // namespace

absl::StatusOr<const Module*> LoadModule() {
  static const auto* const kModule = new absl::StatusOr<const Module*>(Load());
  return *kModule;
}

absl::StatusOr<std::unique_ptr<Seam>> OpenGpu() {
  // Far cheaper than loading the module only to be told the same.
  static const bool kHasDriver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) != nullptr;
  if (!kHasDriver)
    return absl::FailedPreconditionError("no GPU: the NVIDIA driver is not installed");
  GO_ASSIGN_OR_RETURN(const Module* module, LoadModule());
  return module->OpenGpu();
}

}  // namespace graphopt::cuda
