// Moves a permute from the operands of a pointwise op to its result.
#include <algorithm>

#include "ir/internal/core/views.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"
#include "patterns/src/functions/definition.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

// The dims of a permute that computes `operand` in the shape of `result`, or null. Equal constants
// have one address.
const Arg* FullPermute(const Graph& graph, ValueId operand, ValueId result) {
  const NodeId node = graph.producer(operand);
  if (!node || OpOf(graph, node) != Op::kPermute ||
      graph.type(operand).shape != graph.type(result).shape)
    return nullptr;
  return graph.constant_arg(node, 1);
}

const Arg* SharedPermute(const Graph& graph, ValueId value) {
  const NodeId node = graph.producer(value);
  if (!node || !graph.op_def(node).pointwise) return nullptr;
  // Permutes go the other way through this op, so that they move FP8.
  if (OpOf(graph, node) == Op::kDequantize) return nullptr;
  const Arg* shared = nullptr;
  for (int i = 0; i < graph.num_operands(node); ++i) {
    const ValueId operand = graph.operand(node, i);
    if (const Arg* dims = FullPermute(graph, operand, value)) {
      if (shared != nullptr && shared != dims) return nullptr;
      shared = dims;
    }
  }
  for (int i = 0; shared != nullptr && i < graph.num_operands(node); ++i) {
    const ValueId operand = graph.operand(node, i);
    // It would need a permute of its own. A vector or a scalar needs only a reshape.
    if (FullPermute(graph, operand, value) == nullptr &&
        std::ranges::count_if(graph.type(operand).shape, [](int64_t size) { return size != 1; }) >
            1)
      return nullptr;
  }
  return shared;
}

// Whether the pointwise node that computes `value` can run before the permute of its operands.
Arg CanSinkPermute(const Match& match, ValueId value) {
  return SharedPermute(match.graph(), value) != nullptr;
}

// Builds that node on the unpermuted operands, and the permute after it.
absl::StatusOr<Arg> SinkPermute(Match& match, ValueId value) {
  const Graph& graph = match.graph();
  const Arg* shared = SharedPermute(graph, value);
  if (shared == nullptr) return Invalid("the operands share no permute");
  const TensorType& type = graph.type(value);
  GO_ASSIGN_OR_RETURN(const Ints dims, WrapDims(shared->ints(), type.rank()));
  const NodeId node = graph.producer(value);
  Args args = graph.args(node);
  for (Arg& arg : args) {
    if (arg.kind() == Arg::Kind::kValues) return Invalid("a pointwise op cannot take a list");
    if (!arg.is_value()) continue;
    if (FullPermute(graph, arg.value(), value) != nullptr) {
      arg = graph.operand(graph.producer(arg.value()), 0);
    } else if (Ints shape = graph.type(arg.value()).shape; Product(shape) != 1) {
      shape.insert(shape.begin(), type.shape.size() - shape.size(), 1);
      shape = StridedView{shape, shape}.Permuted(InversePermutation(dims)).shape;
      GO_ASSIGN_OR_RETURN(arg, match.Add(IdOf(Op::kReshape), {arg, shape}));
    }
  }
  GO_ASSIGN_OR_RETURN(const Arg unpermuted, match.Add(graph.op(node), std::move(args)));
  return match.Add(IdOf(Op::kPermute), {unpermuted, dims});
}

}  // namespace

void AddPermuteSinkingFunctions(RegistryContents& contents) {
  DefineFunction(contents, "can_sink_permute", CanSinkPermute, kTakesSymbols);
  DefineFunction(contents, "sink_permute", SinkPermute, kTakesSymbols);
}

}  // namespace graphopt
