// Gives a program's inputs and results their names, and runs it in memory of its own.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/internal/interface.h"
#include "runtime/src/run/own_memory.h"

namespace graphopt {

// Its calls are those of Executable.
class NamedProgram {
 public:
  // Plans the example sizes.
  static absl::StatusOr<std::unique_ptr<NamedProgram>> Make(const Graph& graph,
                                                            const Registry& registry,
                                                            ChosenDevice device,
                                                            ProgramOptions options = {});
  // For Make() alone.
  explicit NamedProgram(std::unique_ptr<Program> program);

  absl::StatusOr<TensorMap> Run(const TensorMap& inputs, int64_t steps = 1,
                                const Executable::StepCallback& after_step = nullptr);
  absl::Status RunInto(const TensorMap& inputs, TensorMap& results,
                       std::optional<CudaStream> stream);

  Program& program() { return *program_; }
  // Of the latest run.
  const Plan& plan() const { return plan_->plan; }
  const PlanSummary& summary();
  // After Run(), it can take the steps again while the caller holds the inputs.
  OwnMemory& memory() { return memory_; }

 private:
  absl::Status Bind(const TensorMap& inputs);
  absl::Status RunOnce(std::span<Tensor> results, std::optional<CudaStream> stream, bool is_first);
  absl::Status PlaceInput(int input, bool direct, bool is_first);

  const std::unique_ptr<Program> program_;
  const Interface interface_;
  const bool symbolic_;
  std::map<std::string_view, int> supplied_;    // positions among the inputs
  std::map<std::string_view, size_t> visible_;  // and among the results
  std::shared_ptr<const LoadedPlan> plan_;
  std::vector<const Tensor*> inputs_;  // by position, during a run
  OwnMemory memory_;
  std::vector<Tensor> held_;  // by result: the latest, whose memory serves again once it is let go
  PlanSummary summary_;
  const LoadedPlan* summarized_ = nullptr;
};

// An executable's own.
struct ExecutableInternals {
  static NamedProgram& Of(Executable& executable);
};

}  // namespace graphopt
