#include "runtime/src/plan/checks.h"

#include "ir/internal/core/node_writer.h"

namespace graphopt {

absl::StatusOr<Checks> GatherChecks(Graph& graph) {
  Checks checks;
  std::vector<ValueId> conditions;
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) != Op::kCheck) continue;
    if (const ValueId ok = graph.operand(node, 1); graph.type(ok).numel() > 0) {
      checks.verdict.messages.push_back(graph.arg(node, 2).text());
      conditions.push_back(ok);
    }
    graph.ReplaceUses(graph.result(node), graph.operand(node, 0));
    graph.Erase(node);
  }
  NodeWriter add(graph, {});
  const int64_t count = std::ssize(conditions);
  for (int64_t i = 0; i < count; ++i) {
    // A scalar needs no launch of its own, as a reduction would.
    const ValueId all = graph.type(conditions[i]).numel() == 1
                            ? add(Op::kReshape, {conditions[i], Ints{}})
                            : add(Op::kAmin, {conditions[i]});
    const ValueId own = add(Op::kWhere, {all, count, i});
    checks.first_failed = i == 0 ? own : add(Op::kMinimum, {checks.first_failed, own});
  }
  GO_RETURN_IF_ERROR(add.status());
  return checks;
}

}  // namespace graphopt
