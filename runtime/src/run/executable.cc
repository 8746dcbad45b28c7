#include "graphopt/runtime/executable.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graphopt/patterns/optimize.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/support/out_of_memory.h"
#include "runtime/internal/plan_limits.h"
#include "runtime/src/backends/backend.h"
#include "runtime/src/backends/cuda/cuda_backend.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/plan/lowering.h"
#include "runtime/src/run/resizer.h"
#include "runtime/src/run/session.h"

namespace graphopt {
namespace {

PlanSummary SummarizeNodes(const Graph& graph) {
  PlanSummary summary;
  int64_t live_bytes = 0;
  for (const Input& input : graph.inputs())
    live_bytes += input.value ? graph.type(input.value).size_bytes() : 0;
  summary.peak_bytes = live_bytes;
  std::vector<int> uses_seen(graph.value_id_limit());
  for (const NodeId node : graph.nodes()) {
    PlanSummary::Step step{IsView(OpOf(graph, node)) ? "copy" : "kernel", graph.op_def(node).name};
    for (int i = 0; i < graph.num_results(node); ++i)
      step.bytes_written += graph.type(graph.result(node, i)).size_bytes();
    summary.peak_bytes = std::max(summary.peak_bytes, live_bytes += step.bytes_written);
    for (int i = 0; i < graph.num_operands(node); ++i) {
      const ValueId operand = graph.operand(node, i);
      step.bytes_read += graph.type(operand).size_bytes();
      if (graph.producer(operand) && ++uses_seen[operand.index] == graph.num_uses(operand))
        live_bytes -= graph.type(operand).size_bytes();
    }
    summary.steps.push_back(std::move(step));
  }
  return summary;
}

struct Choice {
  Device device;
  std::unique_ptr<Backend> backend;  // none for the reference device
  std::string name;
};

absl::StatusOr<Choice> ChooseDevice(const RunOptions& options, bool will_run) {
  const auto named = [](Device device, std::unique_ptr<Backend> backend,
                        std::string_view remark = "") {
    std::string name = Cat(backend->name(), remark);
    return Choice{device, std::move(backend), std::move(name)};
  };
  const auto emulated = [&] {
    return cuda::MakeBackend(
        cuda::MakeEmulator({.compute_capability = options.compute_capability}));
  };
  switch (options.device) {
    case Device::kReference: return Choice{Device::kReference, nullptr, "one node at a time"};
    case Device::kCpu: return named(Device::kCpu, MakeCpuBackend(options.threads));
    case Device::kCudaEmu: return named(Device::kCudaEmu, emulated());
    default: break;
  }
  absl::StatusOr<std::unique_ptr<cuda::Seam>> gpu = cuda::OpenGpu();
  if (gpu.ok()) return named(Device::kCuda, cuda::MakeBackend(*std::move(gpu)));
  if (!absl::IsFailedPrecondition(gpu.status())) return At(gpu.status(), "the GPU failed");
  if (options.device == Device::kAuto)
    return named(Device::kCpu, MakeCpuBackend(options.threads), Cat("; ", gpu.status().message()));
  if (will_run) return At(gpu.status(), "cannot run on cuda");
  return Choice{Device::kCuda, emulated(),
                Cat("planned for sm_", options.compute_capability, " without a GPU")};
}

// A lowered graph with its plan, before anything is compiled or allocated.
struct Draft {
  Graph graph;
  std::unique_ptr<Backend> backend;
  Plan plan;
  PlanSummary summary;
};

absl::StatusOr<Draft> MakeDraft(const Graph& graph, const Registry& registry,
                                const RunOptions& options, bool will_run,
                                const TensorMap& carried = {}) {
  GO_ASSIGN_OR_RETURN(Choice choice, ChooseDevice(options, will_run));
  Draft draft;
  draft.backend = std::move(choice.backend);
  GO_ASSIGN_OR_RETURN(draft.graph, Lowered(graph, registry, choice.device, options.seed));
  GO_RETURN_IF_ERROR(CheckGraphBytes(draft.graph));
  GO_RETURN_IF_ERROR(MarkCarriedInputs(draft.graph, carried));
  if (draft.backend) {
    GO_ASSIGN_OR_RETURN(draft.plan, MakePlan(draft.graph, *draft.backend));
  } else {
    // The reference device stores every value.
    for (const NodeId node : draft.graph.nodes()) {
      for (int i = 0; i < draft.graph.num_results(node); ++i)
        GO_RETURN_IF_ERROR(
            CheckStoredBytes(draft.graph.type(draft.graph.result(node, i)).size_bytes()));
    }
  }
  draft.summary = draft.backend ? Summarize(draft.plan) : SummarizeNodes(draft.graph);
  if (draft.backend) {
    draft.summary.warnings = draft.backend->warnings();
    draft.summary.narrow_fp8_sums = draft.backend->has_narrow_fp8_sums();
  }
  draft.summary.device = choice.device;
  draft.summary.device_name = choice.name;
  return draft;
}

}  // namespace

std::string ToString(Device device) {
  return std::array{"auto", "cuda", "cuda-emu", "cpu", "reference"}[static_cast<size_t>(device)];
}

absl::StatusOr<PlanSummary> DescribePlan(const Graph& graph, const Registry& registry,
                                         const RunOptions& options) try {
  GO_ASSIGN_OR_RETURN(Draft draft, MakeDraft(graph, registry, options, false));
  return std::move(draft.summary);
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

struct Executable::State {
  // The second stands in for the first when sizes are symbolic.
  std::unique_ptr<Session> session;
  std::unique_ptr<Resizer> resizer;
  PlanSummary summary;
};

absl::StatusOr<Executable> Executable::Compile(const Graph& graph, const Registry& registry,
                                               const RunOptions& options) {
  return CompileCarrying(graph, registry, {}, options);
}

absl::StatusOr<Executable> Executable::CompileCarrying(const Graph& graph, const Registry& registry,
                                                       const TensorMap& carried,
                                                       const RunOptions& options) try {
  auto state = std::make_unique<State>();
  if (HasSymbolicSizes(graph)) {
    state->resizer = std::make_unique<Resizer>(graph, registry, carried, options);
    SizeBindings examples;
    for (const Symbol& symbol : SymbolsOf(graph)) examples[symbol.name] = symbol.example;
    GO_RETURN_IF_ERROR(state->resizer->Select(examples));
    return Executable(std::move(state));
  }
  GO_ASSIGN_OR_RETURN(Draft draft, MakeDraft(graph, registry, options, true, carried));
  state->summary = std::move(draft.summary);
  state->session = std::make_unique<Session>(draft.graph);
  GO_ASSIGN_OR_RETURN(
      std::unique_ptr<Engine> engine,
      draft.backend ? MakeInterpreter(draft.graph, std::move(draft.plan), std::move(draft.backend))
                    : reference::MakeEngine(std::move(draft.graph)));
  GO_RETURN_IF_ERROR(state->session->Start(std::move(engine), carried));
  return Executable(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

Executable::Executable(std::unique_ptr<State> state) : state_(std::move(state)) {}
Executable::Executable(Executable&& other) noexcept = default;
Executable& Executable::operator=(Executable&& other) noexcept = default;
Executable::~Executable() = default;

const PlanSummary& Executable::plan() const {
  if (state_->resizer) return state_->resizer->current().plan();
  state_->summary.warnings = state_->session->warnings();
  return state_->summary;
}

absl::StatusOr<TensorMap> Executable::Run(const TensorMap& inputs) { return RunSteps(inputs, 1); }

absl::StatusOr<TensorMap> Executable::RunSteps(const TensorMap& inputs, int64_t steps,
                                               const StepCallback& after_step) try {
  if (!state_->resizer) return state_->session->Run(inputs, steps, after_step);
  GO_RETURN_IF_ERROR(state_->resizer->SelectFor(inputs));
  return state_->resizer->current().RunSteps(inputs, steps, after_step);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::StatusOr<Session*> BoundEngine::SessionFor(Executable& executable, const TensorMap& inputs) {
  const Executable::State& state = *executable.state_;
  if (!state.resizer) return state.session.get();
  GO_RETURN_IF_ERROR(state.resizer->SelectFor(inputs));
  return SessionFor(state.resizer->current(), inputs);
}

absl::StatusOr<BoundEngine> BoundEngine::Of(Executable& executable, const TensorMap& inputs) {
  GO_ASSIGN_OR_RETURN(Session* const session, SessionFor(executable, inputs));
  return session->Bind(inputs);
}

absl::StatusOr<TensorMap> Executable::GetState() try {
  return state_->resizer ? state_->resizer->current().GetState() : state_->session->GetState();
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

absl::Status Executable::SetState(const TensorMap& state) try {
  return state_->resizer ? state_->resizer->current().SetState(state)
                         : state_->session->SetState(state);
} catch (const std::bad_alloc&) {
  return OutOfMemory();
}

}  // namespace graphopt
