// What the interpreter needs of a device, and the interpreter.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/internal/engine.h"
#include "runtime/src/plan/plan.h"
#include "runtime/src/run/host_timer.h"

namespace graphopt {

class Backend : public Target {
 public:
  // Starts one step, given the addresses of its buffers.
  using Launcher = std::function<absl::Status(std::span<void* const>)>;

  virtual std::string name() const = 0;
  virtual bool has_narrow_fp8_sums() const { return false; }
  // Whether steps can use a Tensor's own memory.
  virtual bool sees_host_memory() const = 0;

  // Aligned to kBufferAlignment, and freed with the back end.
  virtual absl::StatusOr<std::byte*> Allocate(int64_t size_bytes) = 0;
  virtual absl::Status Upload(void* to, const Tensor& from) = 0;
  virtual absl::Status Download(Tensor& to, const void* from) = 0;
  // Within the device, as fast as it can.
  virtual absl::Status Copy(void* to, const void* from, int64_t size_bytes) = 0;
  // Waits for all steps and copies, and reports any that failed.
  virtual absl::Status Finish() = 0;

  // Called once. Launchers are valid while the back end is.
  virtual absl::StatusOr<std::vector<Launcher>> Prepare(std::span<const Step* const> steps) = 0;
  // Called once a run. Given the same `addresses`, `launch_all` always starts the same launchers
  // with the same arguments, so that it can be recorded.
  virtual absl::Status TakeSteps(const std::function<absl::Status()>& launch_all,
                                 [[maybe_unused]] const std::vector<void*>& addresses) {
    return launch_all();
  }
  // Puts what `work` queues into the order of the caller's stream. It may use the caller's
  // `memory`.
  virtual absl::Status OnStream(CudaStream /*stream*/,
                                std::span<const std::span<const std::byte>> /*memory*/,
                                const std::function<absl::Status()>& /*work*/) {
    return Invalid("only cuda and cuda-emu take a stream");
  }

  // Notes the time at which the device gets this far.
  virtual absl::Status Mark() {
    timer_.Mark();
    return absl::OkStatus();
  }
  // Waits for the marks, gives the time from each to the next, and forgets them.
  virtual absl::StatusOr<std::vector<double>> TakeIntervalsMs() { return timer_.TakeIntervalsMs(); }

  // For PlanSummary::warnings.
  const std::vector<std::string>& warnings() const { return warnings_; }

  absl::Status failure() const final { return failure_; }

 protected:
  // For failure().
  void Fail(const absl::Status& status) { failure_.Update(status); }
  // Keeps the message of an error, once.
  void Warn(const absl::Status& status) {
    if (!status.ok() && std::ranges::count(warnings_, Cat(status.message())) == 0)
      warnings_.emplace_back(status.message());
  }

 private:
  HostTimer timer_;
  absl::Status failure_;
  std::vector<std::string> warnings_;
};

std::unique_ptr<Backend> MakeCpuBackend(int threads);

// Takes the plan's setup steps. Runs then allocate only for results that the caller still holds.
absl::StatusOr<std::unique_ptr<Engine>> MakeInterpreter(const Graph& graph, Plan plan,
                                                        std::unique_ptr<Backend> backend);

}  // namespace graphopt
