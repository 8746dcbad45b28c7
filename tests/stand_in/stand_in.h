// What the stand-in's versions of NVIDIA's calls share.
#pragma once

#include <cuda_runtime_api.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/src/backends/cuda/library_log.h"
#include "runtime/src/backends/emulator/device.h"
#include "runtime/src/backends/emulator/streams.h"

namespace graphopt::stand_in {

using cuda::EmuStreams;

// It is in every report, and in the key of each cached kernel.
inline constexpr const char* kGpuName = "stand-in (no GPU)";

// The objects behind one type of handle.
template <typename Handle, typename Object>
class Handles {
 public:
  Handle Add(std::shared_ptr<Object> object) {
    const auto handle = reinterpret_cast<Handle>(object.get());
    objects_[handle] = std::move(object);
    return handle;
  }
  absl::StatusOr<std::shared_ptr<Object>> Find(Handle handle) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) return Invalid("a handle is not valid");
    return found->second;
  }
  absl::Status Remove(Handle handle) {
    return objects_.erase(handle) == 1 ? absl::OkStatus() : Invalid("a handle is not valid");
  }

 private:
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

// The one GPU of the process. All but Get() need its mutex.
struct Gpu {
  // It is never destroyed, since others' destructors call it.
  static Gpu& Get();

  void Set(std::string_view settings);
  // The default stream does its work at once, so that a test's own code on the host is in its
  // order. Every other waits until it must.
  absl::StatusOr<std::shared_ptr<EmuStreams::Stream>> StreamOf(cudaStream_t handle) const;
  // Counts a launch.
  absl::Status Launch(cudaStream_t stream, EmuStreams::Work work);
  // For a kernel that is not graphopt's: an error, except in a dry run.
  absl::Status LaunchForeign() const;
  // Unimplemented if the settings refuse the problem of this ProblemText().
  absl::Status Answer(const std::string& problem) const;
  bool DropsNan(const std::string& problem) const;

  std::mutex mutex;
  cuda::EmuDevice device{{}};
  EmuStreams streams;
  std::shared_ptr<EmuStreams::Stream> default_stream = streams.Create(false);
  Handles<cudaStream_t, EmuStreams::Stream> created_streams;
  std::map<std::string, int64_t, std::less<>> counts;

  std::set<std::string, std::less<>> failing;
  std::vector<std::string> refusing;
  std::map<std::string, cuda::LibraryAnswer> answers;  // by problem
  bool drops_nan = false;
  bool masked_rows_nan = false;
};

// Runs one call under the mutex, unless the settings make it fail. A fault in the caller's use of
// it is also printed, because a status code cannot name that.
absl::Status Run(std::string_view call, const std::function<absl::Status(Gpu&)>& body);
// The same for a call of the CUDA runtime.
cudaError_t RunCuda(std::string_view call, const std::function<absl::Status(Gpu&)>& body);

// NVIDIA's own function, in a library that the caller has loaded.
void* Original(const std::string& library, const char* name);
#define GO_ORIGINAL(library, function) \
  reinterpret_cast<decltype(&function)>(::graphopt::stand_in::Original(library, #function))

absl::StatusOr<DType> DTypeOf(int code, std::initializer_list<std::pair<int, DType>> known);

}  // namespace graphopt::stand_in
