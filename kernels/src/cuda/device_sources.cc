// The texts of device/, embedded at build time.
#include <initializer_list>
#include <utility>

#include "ir/internal/support/status.h"
#include "kernels/internal/cuda/generator.h"

namespace graphopt::cuda {
namespace {

std::string Text(std::initializer_list<std::string_view> wanted) {
  const std::initializer_list<std::pair<std::string_view, std::string_view>> files = {
#include "device_sources.inc"
  };
  std::string joined;
  for (const std::string_view name : wanted) {
    for (const auto& [file, text] : files) {
      if (file == name) Append(joined, "#line 1 \"", name, "\"\n", text);
    }
  }
  return joined;
}

}  // namespace

std::string GpuPlatform() { return Text({"platform_gpu.cuh"}); }
std::string EmuPlatform() { return Text({"emu_host.h", "platform_emu.cuh"}); }

std::string Skeletons() {
  return Text({"scalar_ops.h", "arguments.cuh", "lanes.cuh", "vectors.cuh", "reductions.cuh",
               "meetings.cuh", "schedules.cuh", "routines.cuh"}) +
         "#line 1 \"kernels\"\nusing namespace graphopt::ops;\n";
}

}  // namespace graphopt::cuda
