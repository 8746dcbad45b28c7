// A graph on a device: its weights and state, and a plan for each shape of its inputs.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/internal/guest.h"
#include "runtime/src/run/constants.h"
#include "runtime/src/run/devices.h"

namespace graphopt {

// It is valid while its program is.
struct LoadedPlan : Contract {
  Plan plan;
  // By block: those of the weights, the state and the constants.
  std::vector<void*> addresses;
  std::vector<Memory> constants;  // and weights
};

struct ProgramOptions {
  PlanOptions plan = {};
  // Whether graphopt.opaque nodes are host steps.
  bool has_host = false;
  // Without a seed, each run is given its key.
  std::optional<uint64_t> seed = 0;
  // As in Executable::CompileCarrying().
  TensorMap carried = {};
  // For the reference device, as in reference::EvaluateNode().
  bool narrow_fp8_sums = false;
  // As in GuestOptions.
  bool borrows_weights = false;
};

// Any number of threads may plan and take steps. Whoever uses the back end holds mutex().
class Program {
 public:
  // It neither plans nor allocates yet.
  static absl::StatusOr<std::unique_ptr<Program>> Make(Graph graph, const Registry& registry,
                                                       ChosenDevice device, ProgramOptions options);
  // For Make() alone.
  Program(Graph graph, const Registry& registry, ChosenDevice device, ProgramOptions options);

  // With its generator.
  const Graph& graph() const { return graph_; }
  Device device() const { return device_.device; }
  Backend& backend() const { return *device_.backend; }
  std::recursive_mutex& mutex() const { return mutex_; }
  // Whether the program holds this input from one run to the next, and runs write it.
  bool IsState(int input) const { return state_.contains(input); }
  bool has_state() const { return !state_.empty(); }

  // Compiles and allocates nothing.
  absl::StatusOr<std::shared_ptr<LoadedPlan>> Draft(const Shapes& shapes);
  absl::StatusOr<std::shared_ptr<const LoadedPlan>> PlanFor(const Shapes& shapes);

  // Takes the steps from `first` to before `end`, each after its exchange. A host step is only its
  // exchange, and so is the step after the last. `addresses` is by block.
  absl::Status Take(const LoadedPlan& loaded, size_t first, size_t end, std::span<void*> addresses,
                    Host& host, std::optional<CudaStream> stream);

  absl::StatusOr<TensorMap> GetState();
  absl::Status SetState(const TensorMap& state);

 private:
  absl::Status Load(LoadedPlan& loaded);
  absl::StatusOr<void*> StateMemory(int input);

  Graph graph_;  // only its weights' data is ever replaced
  const Registry registry_;
  const ChosenDevice device_;
  const ProgramOptions options_;
  bool borrows_weights_;
  mutable std::recursive_mutex mutex_;
  std::map<int, Tensor> state_;  // by input: its first contents
  std::map<int, Memory> state_memory_;
  Constants constants_;
  std::list<std::pair<Shapes, std::shared_ptr<const LoadedPlan>>> plans_;  // the latest first
  std::vector<void*> arguments_;
};

}  // namespace graphopt
