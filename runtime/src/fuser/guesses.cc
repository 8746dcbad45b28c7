#include "runtime/src/fuser/guesses.h"

#include <algorithm>

#include "ir/internal/ops/ops.h"

namespace graphopt {

ValueId GuessOf(const Graph& graph, NodeId node) {
  if (OpOf(graph, node) != Op::kWhere || graph.type(graph.result(node)).numel() != 1) return {};
  const NodeId test = graph.producer(graph.operand(node, 0));
  const ValueId guess = graph.value_arg(node, 1);
  const ValueId number = graph.value_arg(node, 2);
  if (!test || OpOf(graph, test) != Op::kEq || !guess || !number ||
      graph.type(guess).dtype != graph.type(number).dtype) {
    return {};
  }
  const std::pair compared(graph.value_arg(test, 0), graph.value_arg(test, 1));
  const bool same = compared == std::pair(number, guess) || compared == std::pair(guess, number);
  return same ? guess : ValueId{};
}

std::vector<bool> Downstream(const Kernel& kernel, std::span<const int> sources) {
  std::vector<bool> reached(kernel.instrs.size());
  for (const int source : sources) reached[source] = true;
  const auto is_reached = [&](int operand) { return operand >= 0 && reached[operand]; };
  for (size_t i = 0; i < reached.size(); ++i)
    reached[i] = reached[i] || std::ranges::any_of(kernel.instrs[i].operands, is_reached);
  return reached;
}

bool WaitsForAReduction(const Kernel& kernel, int instr) {
  std::vector<int> results;
  for (int i = 0; i <= instr; ++i) {
    if (kernel.instrs[i].primitive == Primitive::kReduced) results.push_back(i);
  }
  return Downstream(kernel, results)[instr];
}

}  // namespace graphopt
