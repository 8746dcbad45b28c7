// What the subcommands share: loading rules, graphs and inputs, and rewriting.
#include <algorithm>
#include <chrono>
#include <utility>

#include "graphopt/ir/io.h"
#include "graphopt/ir/sizes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/formats/formats.h"
#include "ir/internal/sizes/size_expr.h"
#include "runtime/internal/plan_limits.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

class Stopwatch {
 public:
  double Lap() {
    const auto start = std::exchange(start_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(start_ - start).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

absl::StatusOr<Registry> LoadRegistry(const Flags& flags) {
  Registry registry = Registry::Builtin();
  if (flags.rule_files.empty()) return registry;
  std::map<std::string, std::string> places;
  for (const RuleInfo& rule : registry.rules()) places[rule.name] = rule.place;
  for (const std::string& file : flags.rule_files) GO_RETURN_IF_ERROR(registry.LoadRules(file));
  for (const RuleInfo& rule : registry.rules()) {
    if (places.contains(rule.name) && places[rule.name] != rule.place)
      WriteMessage(Cat(rule.place, ": this replaces the built-in rule ", rule.name));
  }
  return registry;
}

OptimizeOptions WithFolding(const Flags& flags, const Registry& registry) {
  OptimizeOptions options = flags.optimize;
  options.evaluate_constants = FoldOnCpu(registry);
  // Nobody can change a weight inside one run of the command.
  options.freeze = true;
  // The subcommands that take no graph are about all rules.
  options.for_gpu = flags.input.empty() || flags.run.device == Device::kCuda ||
                    flags.run.device == Device::kCudaEmu;
  return options;
}

absl::StatusOr<Rewritten> Load(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(const Registry registry, LoadRegistry(flags));
  Stopwatch stopwatch;
  ShowProgress("loading");
  TensorMap inputs;
  if (!flags.inputs.empty()) {
    GO_ASSIGN_OR_RETURN(inputs, LoadTensors(flags.inputs));
  }
  std::filesystem::path weights_file;
  GO_ASSIGN_OR_RETURN(Graph graph, LoadGraph(flags.input, registry.ops(), inputs, weights_file));
  GO_RETURN_IF_ERROR(CheckWeightsSpared(flags, weights_file));
  Rewritten result{registry, std::move(graph)};
  result.load_seconds = stopwatch.Lap();
  GO_ASSIGN_OR_RETURN(result.fp8, ApplyFp8(flags, registry, result.graph));
  result.rewrite_seconds = stopwatch.Lap();
  if (!flags.lists_fp8) AnnounceFp8(flags, result.fp8);
  return result;
}

void WarnOfRefusals(const Report& report) {
  for (const auto& [rule, refusals] : report.refusals) {
    WriteMessage(Cat(rule, " matched but was refused at ", refusals.count,
                     refusals.count == 1 ? " node: " : " nodes: ", refusals.first_reason));
  }
}

absl::Status RewriteLoaded(const Flags& flags, Rewritten& loaded) {
  ShowProgress(Cat("rewriting ", loaded.graph.num_nodes(), " nodes"));
  Stopwatch stopwatch;
  GO_ASSIGN_OR_RETURN(loaded.report,
                      Optimize(loaded.graph, loaded.registry, WithFolding(flags, loaded.registry)));
  loaded.rewrite_seconds += stopwatch.Lap();
  WarnOfRefusals(loaded.report);
  return absl::OkStatus();
}

absl::StatusOr<Rewritten> LoadAndRewrite(const Flags& flags) {
  GO_ASSIGN_OR_RETURN(Rewritten result, Load(flags));
  if (!flags.no_opt) GO_RETURN_IF_ERROR(RewriteLoaded(flags, result));
  return result;
}

absl::StatusOr<TensorMap> LoadInputs(const Flags& flags, const Graph& graph) {
  if (!flags.inputs.empty()) return LoadTensors(flags.inputs);
  for (const Input& input : graph.inputs()) {
    if (!input.value || input.data) continue;
    const TensorType& type = graph.type(input.value);
    const TensorType example{type.dtype, Evaluate(type.shape)};
    GO_RETURN_IF_ERROR(At(CheckStoredBytes(example.size_bytes()), "input '", input.name, "'"));
    if (input.kind != Input::Kind::kUser) {
      WriteMessage(Cat("the weight '", input.name, "' has no data, so it gets random values"));
    }
  }
  return RandomInputs(graph, flags.seed);
}

absl::Status FitSizes(Graph& graph, const TensorMap& inputs) {
  if (!HasSymbolicSizes(graph)) return absl::OkStatus();
  GO_ASSIGN_OR_RETURN(const SizeBindings sizes, BindSizes(graph, inputs));
  GO_ASSIGN_OR_RETURN(graph, Specialize(graph, sizes));
  return absl::OkStatus();
}

void Announce(const Flags& flags, const PlanSummary& plan) {
  if (flags.run.device == Device::kAuto)
    WriteMessage(Cat("running on ", plan.device, " (", plan.device_name, ")"));
  for (const std::string& warning : plan.warnings) WriteMessage(warning);
  if (plan.device == Device::kCpu) return;
  for (const auto* steps : {&plan.setup, &plan.steps}) {
    for (const PlanSummary::Step& step : *steps) {
      if (!step.fallback.empty()) WriteMessage(Cat(step.description, ": ", step.fallback));
    }
  }
}

}  // namespace graphopt::cli
