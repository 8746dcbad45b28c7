// From symbolic sizes to the numbers of one run.
#include <algorithm>
#include <utility>

#include "ir/internal/core/graph_internals.h"
#include "ir/internal/ops/conds.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

absl::Status CheckRange(const Symbol& symbol, int64_t value) {
  if (value >= symbol.min && value <= symbol.max) return absl::OkStatus();
  return Invalid(symbol.name, " is ", value, ", but must be ",
                 symbol.max == INT64_MAX ? Cat("at least ", symbol.min)
                                         : Cat("from ", symbol.min, " to ", symbol.max));
}

// Binds the one symbol of `size` that has no value yet, if `size` is linear in it.
void Solve(int64_t size, int64_t given, SizeBindings& bindings) {
  std::set<Symbol> open;
  CollectSymbols(size, open);
  std::erase_if(open, [&](const Symbol& symbol) { return bindings.contains(symbol.name); });
  if (open.size() != 1) return;
  const std::string& name = open.begin()->name;
  const auto at = [&](int64_t value) {
    bindings[name] = value;
    return Evaluate(size, bindings);
  };
  const int64_t start = at(0);
  const int64_t value =
      Combine(SizeOp::kFloorDiv, SubtractSizes(given, start), SubtractSizes(at(1), start));
  // A size such as s//2 is not linear, and may seem so.
  if (value == kBadSize || at(Combine(SizeOp::kAdd, value, 1)) == given ||
      at(SubtractSizes(value, 1)) == given || at(value) != given)
    bindings.erase(name);
}

std::string Describe(const SizeBindings& bindings) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : bindings) parts.push_back(Cat(name, " = ", value));
  return parts.empty() ? "the example sizes" : Join(parts);
}

class Specializer {
 public:
  Specializer(const Graph& graph, const SizeBindings& bindings)
      : graph_(graph),
        bindings_(bindings),
        copy_(graph.shared_ops()),
        moved_(graph.value_id_limit()) {}

  absl::StatusOr<Graph> Run() {
    for (Input input : graph_.inputs()) {
      const ValueId value = input.value;
      input.strides = Evaluate(input.strides, bindings_);
      GO_ASSIGN_OR_RETURN(const ValueId added,
                          copy_.AddInput(std::move(input), value ? TypeOf(value) : TensorType{}));
      if (value) moved_[value.index] = added;
    }
    const std::vector<bool> conditional = ConditionalNodes(graph_);
    for (NodeId node = graph_.first(); node; node = graph_.next(node)) {
      const absl::Status status = Copy(node);
      if (!conditional[node.index]) GO_RETURN_IF_ERROR(status);
      if (!status.ok()) invalid_[node] = status;
    }
    for (const Output& output : graph_.outputs())
      copy_.AddOutput({Moved(output.arg), Evaluate(output.strides, bindings_)});
    for (const WriteBack& write : graph_.write_backs())
      GO_RETURN_IF_ERROR(copy_.AddWriteBack({write.input, moved_[write.value.index]}));
    copy_.metadata() = graph_.metadata();
    return std::move(copy_);
  }

 private:
  TensorType TypeOf(ValueId value) const {
    return {graph_.type(value).dtype, Evaluate(graph_.type(value).shape, bindings_)};
  }

  Arg Moved(const Arg& arg) const {
    return *MapValues(EvaluateArg(arg, bindings_), [&](ValueId value) -> absl::StatusOr<ValueId> {
      return moved_[value.index];
    });
  }

  absl::Status Validity(NodeId node, int operand) const {
    const auto found = invalid_.find(graph_.producer(graph_.operand(node, operand)));
    return found == invalid_.end() ? absl::OkStatus() : found->second;
  }

  // A cond with one branch that is invalid at these sizes: the run must take the other.
  absl::Status KeepBranch(NodeId cond, bool kept, const absl::Status& why) {
    const ValueId predicate = moved_[graph_.operand(cond, 0).index];
    const ValueId value = moved_[graph_.operand(cond, kept ? 1 : 2).index];
    GO_ASSIGN_OR_RETURN(const ValueId ok, copy_.Add("builtin.eq", {predicate, kept}));
    GO_ASSIGN_OR_RETURN(
        moved_[graph_.result(cond).index],
        copy_.Add("builtin.graphopt.check",
                  {value, ok, Cat("at ", Describe(bindings_), ": ", why.message())}));
    return absl::OkStatus();
  }

  absl::Status Copy(NodeId node) {
    if (graph_.op(node) == CondOp() && Validity(node, 0).ok()) {
      const bool kept = Validity(node, 1).ok();
      if (kept != Validity(node, 2).ok())
        return KeepBranch(node, kept, Validity(node, kept ? 2 : 1));
    }
    for (int i = 0; !invalid_.empty() && i < graph_.num_operands(node); ++i)
      GO_RETURN_IF_ERROR(Validity(node, i));
    Args args = graph_.args(node);
    for (Arg& arg : args) {
      arg = Moved(arg);
      if (IsSymbolicArg(arg)) return Invalid("a size overflows or divides by zero");
    }
    if (OpOf(graph_, node) == Op::kAssertScalar)
      return args[0].number() != 0 ? absl::OkStatus() : Invalid(args[1].text());
    ResultTypes types;
    for (int i = 0; i < graph_.num_results(node); ++i)
      types.push_back(TypeOf(graph_.result(node, i)));
    GO_ASSIGN_OR_RETURN(const NodeId added,
                        copy_.AddNodeAs(graph_.op(node), std::move(args), types));
    if (copy_.num_results(added) != graph_.num_results(node))
      return Invalid(graph_.op_def(node).short_name, " has another number of results");
    for (int i = 0; i < graph_.num_results(node); ++i) {
      const ValueId from = graph_.result(node, i);
      const ValueId to = moved_[from.index] = copy_.result(added, i);
      // Rules have relied on the type.
      if (copy_.type(to) != types[i]) {
        return Invalid(graph_.op_def(node).short_name, " gives ", copy_.type(to),
                       ", but the graph was recorded for ", graph_.type(from));
      }
      copy_.SetName(to, graph_.name(from));
    }
    copy_.SetOrigin(added, graph_.origin(node));
    return absl::OkStatus();
  }

  const Graph& graph_;
  const SizeBindings& bindings_;
  Graph copy_;
  std::vector<ValueId> moved_;
  // The nodes in branches that have no copy, and why.
  std::map<NodeId, absl::Status> invalid_;
};

}  // namespace

SizeBindings SolveSizes(const std::vector<std::pair<int64_t, int64_t>>& equations) {
  SizeBindings bindings;
  for (size_t known = SIZE_MAX; std::exchange(known, bindings.size()) != bindings.size();) {
    for (const auto& [size, given] : equations) Solve(size, given, bindings);
  }
  return bindings;
}

std::vector<Symbol> SymbolsOf(const Graph& graph) {
  std::set<Symbol> symbols;
  for (const int64_t size : GraphInternals::SymbolicSizes(graph)) CollectSymbols(size, symbols);
  return {symbols.begin(), symbols.end()};
}

absl::StatusOr<SizeBindings> BindSizes(const Graph& graph, const TensorMap& inputs) {
  std::vector<std::pair<const Input*, const Tensor*>> given;
  for (const Input& input : graph.inputs()) {
    const auto tensor = inputs.find(input.name);
    if (input.value && tensor != inputs.end() && tensor->second)
      given.emplace_back(&input, &tensor->second);
  }
  std::vector<std::pair<int64_t, int64_t>> equations;
  for (const auto& [input, tensor] : given) {
    const Ints& shape = graph.type(input->value).shape;
    for (size_t i = 0; i < shape.size() && shape.size() == tensor->shape().size(); ++i)
      equations.emplace_back(shape[i], tensor->shape()[i]);
  }
  SizeBindings bindings = SolveSizes(equations);
  for (const auto& [input, tensor] : given) {
    const TensorType& type = graph.type(input->value);
    if (TensorType{type.dtype, Evaluate(type.shape, bindings)} != tensor->type()) {
      return Invalid("input '", input->name, "': expected ", type,
                     bindings.empty() ? "" : " with " + Describe(bindings), ", found ",
                     tensor->type());
    }
    std::set<Symbol> symbols;
    for (const int64_t size : type.shape) CollectSymbols(size, symbols);
    for (const Symbol& symbol : symbols) {
      GO_RETURN_IF_ERROR(At(CheckRange(symbol, Evaluate(SizeOfHeld(symbol), bindings)), "input '",
                            input->name, "' (", type, ")"));
    }
  }
  return bindings;
}

absl::StatusOr<Graph> Specialize(const Graph& graph, const SizeBindings& bindings) {
  const std::vector<Symbol> symbols = SymbolsOf(graph);
  for (const auto& [name, value] : bindings) {
    const auto symbol = std::ranges::find(symbols, name, &Symbol::name);
    if (symbol == symbols.end()) return Invalid("the graph has no symbol named '", name, "'");
    GO_RETURN_IF_ERROR(CheckRange(*symbol, value));
  }
  return At(Specializer(graph, bindings).Run(), "at ", Describe(bindings));
}

}  // namespace graphopt
