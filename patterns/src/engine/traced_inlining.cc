// Copies the nodes of a traced function into a graph.
#include <algorithm>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/signature.h"
#include "patterns/internal/traced_rule.h"
#include "patterns/src/engine/rewriter.h"

namespace graphopt {
namespace {

template <typename Add>
absl::StatusOr<std::vector<ValueId>> InlineBy(const Graph& function,
                                              std::span<const ValueId> values,
                                              std::span<const ValueId> arguments,
                                              const Graph& target, const Add& add) {
  if (function.inputs().size() != arguments.size())
    return Invalid("expected ", function.inputs().size(), " arguments, found ", arguments.size());
  std::vector<bool> needed(function.node_id_limit());
  const auto need = [&](ValueId value) {
    if (const NodeId node = function.producer(value)) needed[node.index] = true;
  };
  std::ranges::for_each(values, need);
  for (NodeId node = function.last(); node; node = function.previous(node)) {
    for (int i = 0; needed[node.index] && i < function.num_operands(node); ++i)
      need(function.operand(node, i));
  }

  std::vector<ValueId> copies(function.value_id_limit());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const ValueId input = function.inputs()[i].value) copies[input.index] = arguments[i];
  }
  const auto copy_of = [&](ValueId value) -> absl::StatusOr<ValueId> {
    return copies[value.index];
  };
  for (NodeId node = function.first(); node; node = function.next(node)) {
    if (!needed[node.index]) continue;
    Args args = function.args(node);
    for (Arg& arg : args) arg = *MapValues(arg, copy_of);
    ResultTypes types;
    for (int i = 0; i < function.num_results(node); ++i)
      types.push_back(function.type(function.result(node, i)));
    OpId op = function.op(node);
    if (DeclarationOf(function, node) != nullptr)
      op = target.ops().Find(function.op_def(node).name);
    if (!op) return Invalid("the graph does not know ", function.op_def(node).name);
    GO_ASSIGN_OR_RETURN(const NodeId copy, add(op, std::move(args), types));
    for (int i = 0; i < function.num_results(node); ++i)
      copies[function.result(node, i).index] = target.result(copy, i);
  }
  std::vector<ValueId> results(values.size());
  std::ranges::transform(values, results.begin(), [&](ValueId value) { return *copy_of(value); });
  return results;
}

}  // namespace

absl::StatusOr<std::vector<ValueId>> Inline(const Graph& function, std::span<const ValueId> values,
                                            std::span<const ValueId> arguments, Graph& target) {
  return InlineBy(function, values, arguments, target, [&](OpId op, Args args, const auto& types) {
    return target.AddNodeAs(op, std::move(args), types);
  });
}

absl::StatusOr<std::vector<ValueId>> Inline(const Graph& function, std::span<const ValueId> values,
                                            std::span<const ValueId> arguments, Match& target) {
  return InlineBy(function, values, arguments, target.graph(),
                  [&](OpId op, Args args, const auto& types) {
                    return dynamic_cast<Rewriter&>(target).AddAs(op, std::move(args), types);
                  });
}

}  // namespace graphopt
