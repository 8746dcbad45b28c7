// Whether a part of a graph has the nodes of a traced function.
#include <algorithm>
#include <map>
#include <utility>

#include "ir/internal/ops/declared.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "patterns/internal/traced_rule.h"

namespace graphopt {
namespace {

// A reduction's dims, counted from the front and in order. Any other argument as it is.
Arg NormalArg(const Graph& graph, NodeId node, int index) {
  const Op op = OpOf(graph, node);
  Arg arg = graph.arg(node, index);
  const bool reduces = IsReduction(op) || op == Op::kSoftmax;
  if (!reduces || arg.is_none() || graph.op_def(node).params[index].name != "dim") return arg;
  Ints dims = arg.is_number() ? Ints{arg.integer()} : arg.ints();
  for (int64_t& dim : dims) dim += dim < 0 ? graph.type(graph.operand(node, 0)).rank() : 0;
  std::ranges::sort(dims);
  return dims;
}

// It recurses only as deep as the function is, which the limit on a rule's size bounds.
class Comparison {
 public:
  Comparison(const Graph& function, const Graph& graph, std::span<const ValueId> arguments)
      : function_(function), graph_(graph) {
    for (size_t i = 0; i < arguments.size() && i < function.inputs().size(); ++i)
      arguments_[function.inputs()[i].value] = arguments[i];
  }

  bool Same(ValueId own, ValueId value) {
    if (function_.type(own) != graph_.type(value)) return false;
    const NodeId ours = function_.producer(own);
    const NodeId node = graph_.producer(value);
    if (!ours) return arguments_[own] == value;
    if (!node || !SameOp(ours, node) ||
        own.index - function_.result(ours).index != value.index - graph_.result(node).index)
      return false;
    if (const auto known = known_.find({ours, node}); known != known_.end()) return known->second;
    const auto commutes = graph_.op_def(node).commutes;
    const bool same = SameArgs(ours, node, false) ||
                      (commutes != nullptr && commutes(graph_, node) && SameArgs(ours, node, true));
    known_[{ours, node}] = same;
    return same;
  }

 private:
  // Two calls of a declared op may give different values, so each stands for only one other.
  bool SameOp(NodeId ours, NodeId node) {
    if (DeclarationOf(function_, ours) == nullptr) return function_.op(ours) == graph_.op(node);
    const auto is_rival = [&](const auto& pair) {
      return pair.second && (pair.first.first == ours) != (pair.first.second == node);
    };
    return function_.op_def(ours).name == graph_.op_def(node).name &&
           std::ranges::none_of(known_, is_rival);
  }

  bool SameArgs(NodeId ours, NodeId node, bool swap) {
    for (int i = 0; i < std::ssize(graph_.op_def(node).params); ++i) {
      const Arg own = NormalArg(function_, ours, i);
      const Arg arg = NormalArg(graph_, node, swap && i < 2 ? 1 - i : i);
      const std::vector<ValueId> values = ValuesIn(own);
      const auto same = [&](ValueId a, ValueId b) { return Same(a, b); };
      if (values.empty() ? !SameValue(own, arg) : !std::ranges::equal(values, ValuesIn(arg), same))
        return false;
    }
    return true;
  }

  const Graph& function_;
  const Graph& graph_;
  std::map<ValueId, ValueId> arguments_;
  std::map<std::pair<NodeId, NodeId>, bool> known_;
};

bool GivesValues(const Graph& function, const Graph& graph, std::span<const ValueId> arguments,
                 std::span<const ValueId> values) {
  Comparison comparison(function, graph, arguments);
  return std::ranges::equal(OutputValues(function), values, [&](ValueId own, ValueId value) {
    return comparison.Same(own, value);
  });
}

bool IsRearranged(const Graph& graph, ValueId value) {
  const NodeId node = graph.producer(value);
  return node && (OpOf(graph, node) == Op::kReshape || OpOf(graph, node) == Op::kPermute);
}

}  // namespace

std::vector<bool> SameOutputs(const Graph& function, const Graph& other) {
  std::vector<ValueId> inputs(other.inputs().size());
  std::ranges::transform(other.inputs(), inputs.begin(), &Input::value);
  Comparison comparison(function, other, inputs);
  const std::vector<ValueId> own = OutputValues(function);
  const std::vector<ValueId> values = OutputValues(other);
  std::vector<bool> same(std::min(own.size(), values.size()));
  for (size_t i = 0; i < same.size(); ++i) same[i] = comparison.Same(own[i], values[i]);
  return same;
}

absl::StatusOr<bool> Computes(const Graph& function, const Graph& graph,
                              std::span<const ValueId> arguments, std::span<const ValueId> values) {
  if (GivesValues(function, graph, arguments, values)) return true;
  if (std::ranges::none_of(arguments, [&](ValueId value) { return IsRearranged(graph, value); }))
    return false;
  Graph wider(function.shared_ops());
  std::vector<ValueId> sources;
  std::vector<ValueId> inner(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const NodeId view = IsRearranged(graph, arguments[i]) ? graph.producer(arguments[i]) : NodeId{};
    sources.push_back(view ? graph.operand(view, 0) : arguments[i]);
    GO_ASSIGN_OR_RETURN(inner[i], wider.AddInput(Cat("x", i), graph.type(sources[i])));
    if (!view) continue;
    GO_ASSIGN_OR_RETURN(const NodeId copy,
                        wider.AddNodeAs(graph.op(view), {inner[i], graph.arg(view, 1)},
                                        {graph.type(arguments[i])}));
    inner[i] = wider.result(copy);
  }
  GO_ASSIGN_OR_RETURN(const std::vector<ValueId> outputs,
                      Inline(function, OutputValues(function), inner, wider));
  for (const ValueId output : outputs) wider.AddOutput({output});
  GO_RETURN_IF_ERROR(Canonicalize(wider));
  return GivesValues(wider, graph, sources, values);
}

std::vector<ValueId> OutputValues(const Graph& graph) {
  std::vector<ValueId> values;
  for (const Output& output : graph.outputs()) {
    if (output.arg.is_value()) values.push_back(output.arg.value());
  }
  return values;
}

}  // namespace graphopt
