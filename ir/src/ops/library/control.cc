#include "ir/src/ops/library/control.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "ir/internal/core/node_writer.h"
#include "ir/internal/ops/conds.h"

namespace graphopt {
namespace {

// One 0-D bool for each message, in the order in which a run meets them.
using Verdicts = std::vector<std::pair<std::string, ValueId>>;

void Require(NodeWriter& add, Verdicts& verdicts, const std::string& message, ValueId ok) {
  const auto same = std::ranges::find(verdicts, message, &Verdicts::value_type::first);
  if (same == verdicts.end()) {
    verdicts.emplace_back(message, ok);
  } else {
    same->second = add(Op::kBitwiseAnd, {same->second, ok});
  }
}

// The conditional checks and conds that a value needs, in order, but not those behind such a cond.
std::vector<NodeId> ChecksBehind(const Graph& graph, const std::vector<bool>& conditional,
                                 ValueId value) {
  std::vector<NodeId> found;
  std::set<NodeId> seen;
  for (std::vector<ValueId> pending = {value}; !pending.empty();) {
    const NodeId node = graph.producer(pending.back());
    pending.pop_back();
    if (!node || !conditional[node.index] || !seen.insert(node).second) continue;
    const bool is_cond = graph.op(node) == CondOp();
    if (is_cond || OpOf(graph, node) == Op::kCheck) found.push_back(node);
    for (int i = 0; !is_cond && i < graph.num_operands(node); ++i)
      pending.push_back(graph.operand(node, i));
  }
  std::ranges::sort(found, [&](NodeId a, NodeId b) { return graph.ComesBefore(a, b); });
  return found;
}

}  // namespace

absl::StatusOr<ResultTypes> infer::Cond(Op /*op*/, const Call& call) {
  if (call.type(0) != TensorType{DType::kBool, {}})
    return Invalid("expected a predicate of type bool[], found ", call.type(0));
  if (call.type(1) != call.type(2))
    return Invalid("the branches give ", call.type(1), " and ", call.type(2));
  return ResultTypes{call.type(1)};
}

OpId CondOp() {
  static const OpId kCond = OpTable::Builtin()->Find("graphopt.cond");
  return kCond;
}

std::vector<bool> ConditionalNodes(const Graph& graph) {
  const std::vector<NodeId> nodes = graph.nodes();
  const auto is_cond = [&](NodeId node) { return graph.op(node) == CondOp(); };
  const bool any = std::ranges::any_of(nodes, is_cond);
  std::vector<bool> conditional(graph.node_id_limit(), any);
  if (!any) return conditional;
  const auto need = [&](ValueId value) {
    if (const NodeId node = graph.producer(value)) conditional[node.index] = false;
  };
  for (const Output& output : graph.outputs()) {
    if (output.arg.is_value()) need(output.arg.value());
  }
  for (const WriteBack& write : graph.write_backs()) need(write.value);
  for (const NodeId node : std::views::reverse(nodes)) {
    // The library ops that are not pure only draw numbers.
    if (!graph.op_def(node).pure && !IsLibraryOp(OpOf(graph, node)))
      conditional[node.index] = false;
    if (conditional[node.index]) continue;
    for (int i = 0; i < (is_cond(node) ? 1 : graph.num_operands(node)); ++i)
      need(graph.operand(node, i));
  }
  return conditional;
}

absl::Status DefineConds(Graph& graph) {
  const std::vector<NodeId> nodes = graph.nodes();
  const std::vector<bool> conditional = ConditionalNodes(graph);
  // For each conditional check, and each cond. Nothing is replaced until all are known.
  std::map<NodeId, Verdicts> verdicts;
  for (const NodeId node : nodes) {
    NodeWriter add(graph, node);
    if (OpOf(graph, node) == Op::kCheck && conditional[node.index]) {
      Verdicts& own = verdicts[node];
      const ValueId ok = graph.operand(node, 1);
      if (const int64_t count = graph.type(ok).numel(); count > 0) {
        own.emplace_back(graph.arg(node, 2).text(),
                         count == 1 ? add(Op::kReshape, {ok, Ints{}}) : add(Op::kAmin, {ok}));
      }
    } else if (graph.op(node) == CondOp()) {
      Verdicts& own = verdicts[node];
      const ValueId predicate = graph.operand(node, 0);
      for (int i = 0; i < 3; ++i) {
        Verdicts behind;
        for (const NodeId check : ChecksBehind(graph, conditional, graph.operand(node, i))) {
          for (const auto& [message, ok] : verdicts.at(check)) Require(add, behind, message, ok);
        }
        for (const auto& [message, ok] : behind) {
          Require(add, own, message,
                  i == 0   ? ok
                  : i == 1 ? add(Op::kWhere, {predicate, ok, true})
                           : add(Op::kBitwiseOr, {predicate, ok}));
        }
      }
    }
    GO_RETURN_IF_ERROR(add.status());
  }
  for (const auto& [node, own] : verdicts) {
    NodeWriter add(graph, node);
    ValueId value = graph.operand(node, 0);
    if (graph.op(node) == CondOp()) value = add(Op::kWhere, graph.args(node));
    for (size_t i = 0; !conditional[node.index] && i < own.size(); ++i)
      value = add(Op::kCheck, {value, own[i].second, own[i].first});
    GO_RETURN_IF_ERROR(add.status());
    graph.ReplaceUses(graph.result(node), value);
    graph.Erase(node);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
