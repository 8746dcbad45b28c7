#include "runtime/src/audit/excerpt.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"

namespace graphopt::audit {

absl::StatusOr<Excerpt> CutOut(const Graph& whole, const std::vector<ValueId>& results,
                               const ValueTest& ends, const SizeBindings& sizes,
                               const ValueTest& is_constant) {
  Excerpt part{Graph(whole.shared_ops()), {}, {}};
  const auto type_of = [&](ValueId value) {
    return TensorType{whole.type(value).dtype, Evaluate(whole.type(value).shape, sizes)};
  };
  const auto earlier = [&](NodeId a, NodeId b) { return whole.ComesBefore(a, b); };
  std::set<NodeId, decltype(earlier)> nodes(earlier);
  std::map<ValueId, ValueId> copies;
  for (std::vector<ValueId> pending = results; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    const NodeId node = whole.producer(value);
    if (node && OpOf(whole, node) != Op::kOpaque && !ends(value)) {
      if (!nodes.insert(node).second) continue;
      for (int i = 0; i < whole.num_operands(node); ++i) pending.push_back(whole.operand(node, i));
    } else if (!copies.contains(value)) {
      Input input{.name = Cat("x", part.sources.size())};
      if (!node && is_constant && is_constant(value)) {
        input.kind = Input::Kind::kConstant;
        input.target = input.name;
        input.data = whole.input(value)->data;
      }
      GO_ASSIGN_OR_RETURN(copies[value], part.graph.AddInput(std::move(input), type_of(value)));
      part.sources.push_back(value);
    }
  }
  for (const NodeId node : nodes) {
    Args args = whole.args(node);
    for (Arg& arg : args) {
      if (arg.is_value()) {
        arg = copies.at(arg.value());
      } else if (arg.kind() == Arg::Kind::kValues) {
        std::vector<ValueId> items = arg.values();
        for (ValueId& item : items) item = item ? copies.at(item) : item;
        arg = std::move(items);
      } else {
        arg = EvaluateArg(arg, sizes);
      }
    }
    ResultTypes types;
    for (int i = 0; i < whole.num_results(node); ++i)
      types.push_back(type_of(whole.result(node, i)));
    GO_ASSIGN_OR_RETURN(const NodeId copy,
                        part.graph.AddNodeAs(whole.op(node), std::move(args), types));
    for (int i = 0; i < whole.num_results(node); ++i)
      copies.try_emplace(whole.result(node, i), part.graph.result(copy, i));
  }
  for (const ValueId value : results) part.results.push_back(copies.at(value));
  return part;
}

}  // namespace graphopt::audit
