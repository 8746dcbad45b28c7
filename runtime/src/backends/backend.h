// What a run needs of a device.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "graphopt/runtime/run_into.h"
#include "runtime/src/plan/plan.h"
#include "runtime/src/run/host_timer.h"

namespace graphopt {

// Of a device. It may be let go of while work that uses it is still queued.
using Memory = std::shared_ptr<std::byte>;

// One back end serves all the plans of a graph, and one thread at a time.
class Backend : public Target {
 public:
  using Action = std::function<absl::Status()>;

  virtual std::string name() const = 0;
  virtual bool has_narrow_fp8_sums() const { return false; }
  // Whether steps can use a Tensor's own memory. If not, the device has streams.
  virtual bool sees_host_memory() const = 0;

  // Compiles what the launchers that were selected so far, and are still held, need.
  virtual absl::Status Prepare() = 0;

  // Aligned to kBufferAlignment.
  virtual absl::StatusOr<Memory> Allocate(int64_t size_bytes) = 0;
  virtual absl::Status Upload(void* to, const void* from, int64_t size_bytes) = 0;
  virtual absl::Status Download(void* to, const void* from, int64_t size_bytes) = 0;
  // Within the device, as fast as it can.
  virtual absl::Status Copy(void* to, const void* from, int64_t size_bytes) = 0;
  // Waits for all steps and copies, and reports any that failed.
  virtual absl::Status Finish() = 0;

  // Later work goes to the caller's stream, or else to one of the back end's own.
  virtual void UseStream(std::optional<CudaStream> /*stream*/) {}
  // For work on memory that outlives a run: it comes after that of earlier turns, whichever streams
  // they had. It may use the caller's `memory`.
  virtual absl::Status TakeTurn(std::span<const std::span<const std::byte>> /*memory*/,
                                const Action& work) {
    return work();
  }
  // The caller's CUDA graph would hold these addresses, so they then live as long as the back end.
  virtual absl::Status KeepIfCaptured(std::span<const Memory> /*memory*/) {
    return absl::OkStatus();
  }
  // Gives what starts all that `work` would, with the same arguments, in one call. Empty if the
  // device has no such thing, or if it failed, which is then a warning.
  virtual Action Record(const Action& /*work*/) { return {}; }

  // Notes the time at which the device gets this far.
  virtual absl::Status Mark() {
    timer_.Mark();
    return absl::OkStatus();
  }
  // Waits for the marks, gives the time from each to the next, and forgets them.
  virtual absl::StatusOr<std::vector<double>> TakeIntervalsMs() { return timer_.TakeIntervalsMs(); }

  // For PlanSummary::warnings.
  const std::vector<std::string>& warnings() const { return warnings_; }

 protected:
  // Keeps the message of an error, once.
  void Warn(const absl::Status& status) {
    if (!status.ok() && std::ranges::count(warnings_, Cat(status.message())) == 0)
      warnings_.emplace_back(status.message());
  }

 private:
  HostTimer timer_;
  std::vector<std::string> warnings_;
};

// The outcome of a run, given the number in a verdict's buffer.
inline absl::Status Judge(const Verdict& verdict, int64_t first_failed) {
  return first_failed < std::ssize(verdict.messages) ? Invalid(verdict.messages[first_failed])
                                                     : absl::OkStatus();
}

std::unique_ptr<Backend> MakeCpuBackend(int threads);

}  // namespace graphopt
