// The host for a caller that has no allocator, or none on the device.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "runtime/src/run/program.h"

namespace graphopt {

// It keeps its blocks from run to run, and shares them among the plans of its program.
class OwnMemory final : public Host {
 public:
  explicit OwnMemory(Program& program) : program_(program) {}

  // Starts a run. Blocks keep their contents if the plan is that of the run before.
  void Begin(std::shared_ptr<const LoadedPlan> plan);
  // For this run, the block is the caller's memory.
  void Lend(int block, void* address) { addresses_[block] = address; }
  // Gives the block's address, if it has one in this run, and else gives it one.
  absl::StatusOr<void*> Allocate(int block) override;

  // As Program::Take().
  absl::Status Take(size_t first, size_t end, std::optional<CudaStream> stream = std::nullopt);
  // Takes all steps, but unless `judged` not the verdict. Without a caller's stream, steps that
  // come a second time with the same addresses are recorded, and from then on replayed. The first
  // run is the warm-up that the libraries want, and a graph that runs only once never pays for a
  // recording.
  absl::Status TakeAll(std::optional<CudaStream> stream, bool judged = true);

 private:
  Program& program_;
  std::shared_ptr<const LoadedPlan> plan_;
  std::vector<void*> addresses_;
  // By block.
  std::vector<Memory> memory_;
  std::vector<int64_t> sizes_;
  std::vector<void*> last_addresses_;
  // The steps before the verdict, for which the host waits, and those after it.
  std::array<Backend::Action, 2> replays_;
};

}  // namespace graphopt
