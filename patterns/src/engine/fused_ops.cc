#include "graphopt/patterns/fused_ops.h"

#include <utility>
#include <vector>

#include "ir/internal/formats/recognition.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/declared.h"
#include "ir/internal/support/status.h"
#include "patterns/internal/attention_blocks.h"
#include "patterns/internal/driver.h"
#include "patterns/src/engine/pytorch_attention.h"

namespace graphopt {

absl::StatusOr<Report> LowerFusedOps(Graph& graph, const Registry& registry,
                                     bool is_differentiated) {
  GO_RETURN_IF_ERROR(AdoptOps(graph, registry.ops()));
  GO_RETURN_IF_ERROR(RecognizeDeclaredCalls(graph).status());
  GO_RETURN_IF_ERROR(FitAttentionToPyTorch(graph, is_differentiated));
  std::vector<const Rule*> rules;
  for (const auto& rule : RegistryContents::Of(registry).rules) {
    bool fused = false;
    ForEachTopCall(rule->roots[0].pattern, [&](const Pattern& call) {
      fused =
          fused || (call.op && !graph.ops()[call.op].name.starts_with("aten.") &&
                    call.op != StopGradientOp() && DeclarationOf(graph.ops()[call.op]) == nullptr);
    });
    if (fused && rule->InPhase(Phase::kLower)) rules.push_back(rule.get());
  }
  GO_ASSIGN_OR_RETURN(Report report, RunRules(graph, rules, {}));
  std::vector<NodeId> attentions = graph.nodes();
  std::erase_if(attentions, [&](NodeId node) { return !IsAttention(OpOf(graph, node)); });
  if (attentions.empty()) return report;
  for (const NodeId node : attentions)
    GO_RETURN_IF_ERROR(ReplaceWithProducts(graph, node).status());
  GO_ASSIGN_OR_RETURN(Report last, RunRules(graph, rules, {}));
  for (const auto& [rule, count] : last.rules) report.rules[rule] += count;
  report.refusals.merge(last.refusals);
  report.nodes_after = last.nodes_after;
  report.ops = std::move(last.ops);
  return report;
}

}  // namespace graphopt
