// The functions that ask about the node which computes a value.
#include <optional>
#include <string>
#include <utility>

#include "ir/internal/core/views.h"
#include "patterns/src/functions/definition.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

absl::StatusOr<NodeId> Producer(const Match& match, ValueId value) {
  if (const NodeId node = match.graph().producer(value)) return node;
  return Invalid("expected the result of an op, found an input");
}

Result Argument(const Match& match, ValueId value, const Arg& name) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  if (name.kind() != Arg::Kind::kString) return Invalid("expected a parameter's name");
  const int index = match.graph().op_def(node).FindParam(name.text());
  return index < 0 ? Arg() : match.graph().arg(node, index);
}

Result AllResults(const Match& match, ValueId value) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  std::vector<ValueId> results(match.graph().num_results(node));
  for (int i = 0; i < std::ssize(results); ++i) results[i] = match.graph().result(node, i);
  return Arg(std::move(results));
}

Result SpatialDims(const Match& match, ValueId value) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  const std::string& name = match.graph().op_def(node).name;
  const size_t digit = name.find_first_of("123");
  if (digit == std::string::npos) return Invalid("'", name, "' names no number of dims");
  return Arg(name[digit] - '0');
}

// Asks `ask(op, call)` of that node.
template <typename F>
Result AskProducer(const Match& match, ValueId value, const F& ask) {
  GO_ASSIGN_OR_RETURN(const NodeId node, Producer(match, value));
  const Args args = match.graph().args(node);
  return ask(OpOf(match.graph(), node), Call(match.graph(), args));
}

Result Permutation(const Match& match, ValueId value) {
  return AskProducer(match, value, [](Op op, const Call& call) -> Result {
    if (std::optional<Ints> dims = PermutationOf(op, call)) return Arg(*std::move(dims));
    return Invalid("expected the result of an op that reorders dims");
  });
}

Result ReducedDimList(const Match& match, ValueId value) {
  return AskProducer(match, value, [](Op op, const Call& call) -> Result {
    if (!IsReduction(op)) return Invalid("expected the result of a reduction");
    return Arg(ReducedDimsOf(op, call)->dims);
  });
}

Result KeptShape(const Match& match, ValueId value) {
  GO_ASSIGN_OR_RETURN(const Arg dims, ReducedDimList(match, value));
  Ints shape = match.graph().type(match.graph().operand(match.graph().producer(value), 0)).shape;
  for (const int64_t dim : shape.empty() ? Ints{} : dims.ints()) shape[dim] = 1;
  return Arg(std::move(shape));
}

Result CommonType(const Match& match, ValueId value) {
  return AskProducer(match, value, [](Op op, const Call& call) -> Result {
    if (op == Op::kCustom || !call.graph().ops()[IdOf(op)].pointwise) {
      return Invalid("expected the result of a built-in pointwise op");
    }
    // Shapes that broadcast at every size may not look it.
    if (!call.graph().ops()[IdOf(op)].infer(call).ok()) return NeedsNumbers();
    return Arg(CommonDType(op, call));
  });
}

}  // namespace

void AddProducerFunctions(RegistryContents& contents) {
  DefineFunction(contents, "argument", Argument, kTakesSymbols);
  DefineFunction(contents, "results", AllResults, kTakesSymbols);
  DefineFunction(contents, "spatial_dims", SpatialDims);
  DefineFunction(contents, "permutation", Permutation, kTakesSymbols);
  DefineFunction(contents, "reduced_dims", ReducedDimList, kTakesSymbols);
  DefineFunction(contents, "kept_shape", KeptShape, kTakesSymbols);
  DefineFunction(contents, "common_type", CommonType, kTakesSymbols);
}

}  // namespace graphopt
