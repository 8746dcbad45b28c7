#include <nvrtc.h>

#include <array>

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

}  // namespace

absl::StatusOr<Module::Binary> CompileWithNvrtc(const std::string& source, int compute_capability) {
  nvrtcProgram program = nullptr;
  GO_RETURN_IF_ERROR(
      Check(nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr),
            "nvrtcCreateProgram"));
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  const std::string architecture = Cat("-arch=sm_", compute_capability);
  // Without --fmad=false, a * b + c would round once where the graph rounds twice. Warning 177
  // is for a lambda's unused parameter.
  const std::array options = {architecture.c_str(), "--std=c++17",        "--fmad=false",
                              "-default-device",    "--ptxas-options=-v", "-diag-suppress=177"};
  const nvrtcResult compiled = nvrtcCompileProgram(program, options.size(), options.data());
  Module::Binary binary;
  GO_ASSIGN_OR_RETURN(binary.log, Fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
  GO_RETURN_IF_ERROR(Check(compiled, Cat(binary.log.c_str(), "nvrtcCompileProgram")));
  GO_ASSIGN_OR_RETURN(binary.cubin, Fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN));
  GO_ASSIGN_OR_RETURN(binary.ptx, Fetch(program, nvrtcGetPTXSize, nvrtcGetPTX));
  return binary;
}

}  // namespace graphopt::cuda
