#include "graphopt/runtime/executable.h"

#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/support/out_of_memory.h"
#include "runtime/src/run/named_program.h"

namespace graphopt {

absl::StatusOr<PlanSummary> DescribePlan(const Graph& graph, const Registry& registry,
                                         const RunOptions& options) try {
  GO_ASSIGN_OR_RETURN(ChosenDevice device,
                      ChooseDevice(options, false, {.sizes_vary = HasSymbolicSizes(graph)}));
  GO_ASSIGN_OR_RETURN(const std::unique_ptr<Program> program,
                      Program::Make(graph, registry, std::move(device), {}));
  GO_ASSIGN_OR_RETURN(const std::shared_ptr<LoadedPlan> draft, program->Draft({}));
  return std::move(draft->summary);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

ConstantEvaluator FoldOnCpu(const Registry& registry) {
  return [&registry](const Graph& graph) -> absl::StatusOr<std::vector<Tensor>> {
    GO_ASSIGN_OR_RETURN(Executable executable,
                        Executable::Compile(graph, registry, {.device = Device::kCpu}));
    GO_ASSIGN_OR_RETURN(const TensorMap results, executable.Run({}));
    std::vector<Tensor> outputs;
    for (size_t i = 0; results.contains(Cat("output_", i)); ++i)
      outputs.push_back(results.at(Cat("output_", i)));
    return outputs;
  };
}

NamedProgram& ExecutableInternals::Of(Executable& executable) { return *executable.program_; }

absl::StatusOr<Executable> Executable::Compile(const Graph& graph, const Registry& registry,
                                               const RunOptions& options) {
  return CompileCarrying(graph, registry, {}, options);
}

absl::StatusOr<Executable> Executable::CompileCarrying(const Graph& graph, const Registry& registry,
                                                       const TensorMap& carried,
                                                       const RunOptions& options) try {
  GO_ASSIGN_OR_RETURN(ChosenDevice device,
                      ChooseDevice(options, true, {.sizes_vary = HasSymbolicSizes(graph)}));
  GO_ASSIGN_OR_RETURN(std::unique_ptr<NamedProgram> program,
                      NamedProgram::Make(graph, registry, std::move(device),
                                         {.seed = options.seed, .carried = carried}));
  return Executable(std::move(program));
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

Executable::Executable(std::unique_ptr<NamedProgram> program) : program_(std::move(program)) {}
Executable::Executable(Executable&& other) noexcept = default;
Executable& Executable::operator=(Executable&& other) noexcept = default;
Executable::~Executable() = default;

const PlanSummary& Executable::plan() const { return program_->summary(); }

absl::StatusOr<TensorMap> Executable::Run(const TensorMap& inputs) { return RunSteps(inputs, 1); }

absl::StatusOr<TensorMap> Executable::RunSteps(const TensorMap& inputs, int64_t steps,
                                               const StepCallback& after_step) try {
  return program_->Run(inputs, steps, after_step);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::Status RunInto(Executable& executable, const TensorMap& inputs, TensorMap& results,
                     std::optional<CudaStream> stream) try {
  return ExecutableInternals::Of(executable).RunInto(inputs, results, stream);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::StatusOr<TensorMap> Executable::GetState() try {
  return program_->program().GetState();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::Status Executable::SetState(const TensorMap& state) try {
  return program_->program().SetState(state);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
