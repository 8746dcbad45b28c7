// Compiles generated kernels with NVRTC.
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "runtime/module/module.h"

namespace graphopt::cuda {
namespace {

absl::Status Check(nvrtcResult result, std::string_view call) {
  return result == NVRTC_SUCCESS ? absl::OkStatus()
                                 : Internal(call, ": ", nvrtcGetErrorString(result));
}

template <typename GetSize, typename Get>
absl::StatusOr<std::string> Fetch(nvrtcProgram program, GetSize get_size, Get get) {
  size_t size = 0;
  GO_RETURN_IF_ERROR(Check(get_size(program, &size), "NVRTC's output size"));
  std::string bytes(size, '\0');
  GO_RETURN_IF_ERROR(Check(get(program, bytes.data()), "NVRTC's output"));
  return bytes;
}

// Without --fmad=false, a * b + c would round once where the graph rounds twice. Warning 177 is for
// a lambda's unused parameter.
std::vector<std::string> Options(int compute_capability) {
  return {Cat("-arch=sm_", compute_capability),
          "--std=c++17",
          "--fmad=false",
          "-default-device",
          "--ptxas-options=-v",
          "-diag-suppress=177"};
}

}  // namespace

std::string NvrtcToolchain(int compute_capability) {
  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  // Only the library's file tells its patch releases apart.
  Dl_info library{};
  std::error_code ignored;
  const std::filesystem::path file = dladdr(reinterpret_cast<void*>(nvrtcVersion), &library) != 0
                                         ? std::filesystem::canonical(library.dli_fname, ignored)
                                         : "";
  return Cat("NVRTC ", major, ".", minor, " ", file.filename().string(), " ",
             std::filesystem::file_size(file, ignored), " ",
             Join(Options(compute_capability), " "));
}

absl::StatusOr<Module::Binary> CompileWithNvrtc(const std::string& source, int compute_capability) {
  nvrtcProgram program = nullptr;
  GO_RETURN_IF_ERROR(
      Check(nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr),
            "nvrtcCreateProgram"));
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  const std::vector<std::string> words = Options(compute_capability);
  std::vector<const char*> options(words.size());
  std::ranges::transform(words, options.begin(), [](const auto& word) { return word.c_str(); });
  const nvrtcResult compiled = nvrtcCompileProgram(program, options.size(), options.data());
  Module::Binary binary;
  GO_ASSIGN_OR_RETURN(binary.log, Fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
  GO_RETURN_IF_ERROR(Check(compiled, Cat(binary.log.c_str(), "nvrtcCompileProgram")));
  GO_ASSIGN_OR_RETURN(binary.cubin, Fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN));
  GO_ASSIGN_OR_RETURN(binary.ptx, Fetch(program, nvrtcGetPTXSize, nvrtcGetPTX));
  return binary;
}

}  // namespace graphopt::cuda
