#include "graphopt/runtime/executable.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "graphopt/patterns/optimize.h"
#include "ir/src/opaque.h"
#include "patterns/src/driver.h"
#include "runtime/src/backend.h"
#include "runtime/src/cuda/cuda_backend.h"
#include "runtime/src/reference/reference.h"
#include "runtime/src/resizer.h"

namespace graphopt {
namespace {

// Names every op that `can_run` refuses, before any work starts.
absl::Status CheckOps(const Graph& graph, Device device, bool (*can_run)(const Graph&, NodeId),
                      const Report& lowering = {}) {
  std::set<std::string> refused;
  for (const NodeId node : graph.nodes()) {
    if (can_run(graph, node)) continue;
    const std::string& target = TargetOf(graph, node);
    const auto reason = graph.metadata().find(ReasonKey(target));
    refused.insert(reason == graph.metadata().end() ? target
                                                    : Cat(target, " (", reason->second, ")"));
  }
  if (refused.empty()) return absl::OkStatus();
  std::string message =
      Cat("no lowering rule takes these ops to what ", device, " runs: ", Join(refused));
  for (const auto& [rule, refusals] : lowering.refusals)
    Append(message, "; ", rule, " was refused: ", refusals.first_reason);
  return Unimplemented(message);
}

// The lowering rules for the ops that the reference device cannot evaluate.
std::vector<const Rule*> DefiningRules(const Registry& registry) {
  std::vector<const Rule*> rules;
  for (const auto& rule : registry.contents().rules) {
    bool defines = false;
    ForEachTopCall(rule->roots[0].pattern, [&](const Pattern& call) {
      defines = defines || (call.op && OpOf(call.op) >= Op::kFirstLibraryOp &&
                            !(*registry.ops())[call.op].evaluate);
    });
    if (defines && rule->InPhase(Phase::kLower)) rules.push_back(rule.get());
  }
  return rules;
}

absl::StatusOr<Graph> Lowered(const Graph& graph, const Registry& registry, Device device) {
  GO_RETURN_IF_ERROR(Verify(graph));
  const auto is_guard = [&](NodeId node) { return OpOf(graph, node) == Op::kAssertScalar; };
  const bool sized =
      graph.symbolic_sizes().empty() && std::ranges::none_of(graph.nodes(), is_guard);
  GO_ASSIGN_OR_RETURN(Graph lowered, sized ? graph : Specialize(graph));
  const auto can_run = device == Device::kReference ? reference::CanEvaluate : IsCoreOp;
  // The reference device lowers only what it must, so that it is no party to what it checks.
  if (device == Device::kReference) {
    if (CheckOps(lowered, device, can_run).ok()) return lowered;
    if (graph.shared_ops() == registry.ops())
      GO_RETURN_IF_ERROR(RunRules(lowered, DefiningRules(registry), {}).status());
    if (CheckOps(lowered, device, can_run).ok()) return lowered;
  }
  GO_ASSIGN_OR_RETURN(const Report report, Lower(lowered, registry));
  GO_RETURN_IF_ERROR(CheckOps(lowered, device, can_run, report));
  return lowered;
}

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
                                const RunOptions& options, bool will_run) {
  GO_ASSIGN_OR_RETURN(Choice choice, ChooseDevice(options, will_run));
  Draft draft;
  draft.backend = std::move(choice.backend);
  GO_ASSIGN_OR_RETURN(draft.graph, Lowered(graph, registry, choice.device));
  if (draft.backend) {
    GO_ASSIGN_OR_RETURN(draft.plan, MakePlan(draft.graph, *draft.backend));
  }
  draft.summary = draft.backend ? Summarize(draft.plan) : SummarizeNodes(draft.graph);
  draft.summary.device = choice.device;
  draft.summary.device_name = choice.name;
  return draft;
}

}  // namespace

Interface::Interface(const Graph& graph) {
  const std::vector<Output> outputs = graph.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].arg.is_value()) results.push_back({Cat("output_", i), outputs[i].arg.value()});
  }
  std::vector<ValueId> written(graph.inputs().size());
  for (const WriteBack& write : graph.write_backs()) written[write.input] = write.value;
  for (int i = 0; i < std::ssize(written); ++i) {
    const Input& input = graph.inputs()[i];
    if (!written[i] && input.kind != Input::Kind::kBuffer) continue;
    results.push_back(
        {input.kind == Input::Kind::kUser ? "input." + input.name : "state." + input.target,
         written[i] ? written[i] : input.value, written[i] && input.data ? i : -1});
  }
}

std::string ToString(Device device) {
  return std::array{"auto", "cuda", "cuda-emu", "cpu", "reference"}[static_cast<size_t>(device)];
}

absl::StatusOr<PlanSummary> DescribePlan(const Graph& graph, const Registry& registry,
                                         const RunOptions& options) {
  GO_ASSIGN_OR_RETURN(Draft draft, MakeDraft(graph, registry, options, false));
  return std::move(draft.summary);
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
  struct Slot {
    std::string name;
    int position;
    TensorType type;
  };

  std::vector<Slot> supplied;
  size_t num_inputs = 0;
  std::vector<Interface::Result> results;
  PlanSummary summary;
  std::unique_ptr<Engine> engine;
  // With symbolic sizes, this alone is set.
  std::unique_ptr<Resizer> resizer;
};

absl::StatusOr<Executable> Executable::Compile(const Graph& graph, const Registry& registry,
                                               const RunOptions& options) {
  auto state = std::make_unique<State>();
  if (!graph.symbolic_sizes().empty()) {
    state->resizer = std::make_unique<Resizer>(graph, registry, options);
    SizeBindings examples;
    for (const Symbol& symbol : SymbolsOf(graph)) examples[symbol.name] = symbol.example;
    GO_RETURN_IF_ERROR(state->resizer->Select(examples));
    return Executable(std::move(state));
  }
  GO_ASSIGN_OR_RETURN(Draft draft, MakeDraft(graph, registry, options, true));
  for (const Input& input : graph.inputs()) {
    if (Interface::IsSupplied(input))
      state->supplied.push_back(
          {input.name, static_cast<int>(state->num_inputs), graph.type(input.value)});
    ++state->num_inputs;
  }
  state->results = Interface(draft.graph).results;
  state->summary = std::move(draft.summary);
  if (draft.backend) {
    GO_ASSIGN_OR_RETURN(state->engine, MakeInterpreter(draft.graph, std::move(draft.plan),
                                                       std::move(draft.backend)));
  } else {
    state->engine = reference::MakeEngine(std::move(draft.graph));
  }
  return Executable(std::move(state));
}

Executable::Executable(std::unique_ptr<State> state) : state_(std::move(state)) {}
Executable::Executable(Executable&& other) noexcept = default;
Executable& Executable::operator=(Executable&& other) noexcept = default;
Executable::~Executable() = default;

const PlanSummary& Executable::plan() const {
  return state_->resizer ? state_->resizer->plan() : state_->summary;
}

absl::StatusOr<TensorMap> Executable::Run(const TensorMap& inputs) {
  if (state_->resizer) return state_->resizer->Run(inputs);
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(state_->supplied, name, &State::Slot::name) > 0) continue;
    std::vector<std::string_view> names;
    for (const State::Slot& slot : state_->supplied) names.push_back(slot.name);
    return Invalid("the graph takes no input named '", name, "'; it takes ",
                   names.empty() ? "none" : Join(names));
  }
  std::vector<Tensor> ordered(state_->num_inputs);
  for (const auto& [name, position, type] : state_->supplied) {
    const auto given = inputs.find(name);
    if (given == inputs.end() || !given->second)
      return Invalid("the input '", name, "' (", type, ") is missing");
    if (given->second.type() != type)
      return Invalid("input '", name, "': expected ", type, ", found ", given->second.type());
    ordered[position] = given->second;
  }
  GO_ASSIGN_OR_RETURN(std::vector<Tensor> results, state_->engine->Run(ordered));
  TensorMap named;
  for (size_t i = 0; i < results.size(); ++i)
    named[state_->results[i].name] = std::move(results[i]);
  return named;
}

}  // namespace graphopt
