#include "runtime/src/plan/lowering.h"

#include <algorithm>
#include <set>

#include "graphopt/ir/sizes.h"
#include "ir/internal/core/graph_internals.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/ops/conds.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/opaque.h"
#include "ir/internal/ops/scalar_ranges.h"
#include "patterns/internal/driver.h"
#include "runtime/internal/plan_limits.h"
#include "runtime/src/backends/reference/reference.h"
#include "runtime/src/plan/draws.h"
#include "runtime/src/plan/plan.h"

namespace graphopt {
namespace {

// Names every op that the device cannot run, before any work starts.
absl::Status CheckOps(const Graph& graph, Device device, bool has_host,
                      const Report& lowering = {}) {
  const auto can_run = device == Device::kReference ? reference::CanEvaluate : IsCoreOp;
  std::set<std::string> refused;
  bool has_declared = false;
  for (const NodeId node : graph.nodes()) {
    if (can_run(graph, node) || graph.op(node) == CondOp() ||
        (has_host && OpOf(graph, node) == Op::kOpaque))
      continue;
    has_declared = has_declared || DeclarationOf(graph, node) != nullptr;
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
  if (has_declared && lowering.refusals.empty())
    message += "; a declared op runs only by the 'means' in its rule file";
  return Unimplemented(message);
}

// The lowering rules for the ops that the reference device cannot evaluate.
std::vector<const Rule*> DefiningRules(const Registry& registry) {
  std::vector<const Rule*> rules;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    bool defines = false;
    ForEachTopCall(rule->roots[0].pattern, [&](const Pattern& call) {
      defines = defines ||
                (call.op && !IsPrimaryOp(OpOf(call.op)) && !(*registry.ops())[call.op].evaluate);
    });
    if (defines && rule->InPhase(Phase::kLower)) rules.push_back(rule.get());
  }
  return rules;
}

absl::Status LowerByRules(Graph& graph, const Registry& registry, Device device, bool has_host) {
  // The reference device lowers only what it must, so that it is no party to what it checks.
  if (device == Device::kReference) {
    if (CheckOps(graph, device, has_host).ok()) return absl::OkStatus();
    if (AdoptOps(graph, registry.ops()).ok())
      GO_RETURN_IF_ERROR(RunRules(graph, DefiningRules(registry), {}).status());
    if (CheckOps(graph, device, has_host).ok()) return absl::OkStatus();
  }
  // On a GPU a 16-bit convolution is rounded before its bias, as PyTorch's is there.
  OptimizeOptions options = {.disable = {"lower.convolution_bias"}};
  if (device == Device::kCpu || device == Device::kReference || !CheckGlobs(options, registry).ok())
    options = {};
  GO_ASSIGN_OR_RETURN(const Report report,
                      RunPhases(graph, registry, Phase::kLower, Phase::kLower, options));
  return CheckOps(graph, device, has_host, report);
}

}  // namespace

absl::StatusOr<Graph> Sized(const Graph& graph, const SizeBindings& sizes) {
  const auto is_guard = [&](NodeId node) { return OpOf(graph, node) == Op::kAssertScalar; };
  if (!HasSymbolicSizes(graph) && std::ranges::none_of(graph.nodes(), is_guard)) return graph;
  return Specialize(graph, sizes);
}

absl::StatusOr<Graph> Lowered(Graph graph, const Registry& registry, Device device, bool has_host) {
  GO_RETURN_IF_ERROR(CheckGraphBytes(graph));
  GO_RETURN_IF_ERROR(CheckScalarRanges(graph));
  DropLineage(graph);
  GO_RETURN_IF_ERROR(DefineDraws(graph));
  GO_RETURN_IF_ERROR(LowerByRules(graph, registry, device, has_host));
  GO_RETURN_IF_ERROR(DefineConds(graph));
  return graph;
}

}  // namespace graphopt
