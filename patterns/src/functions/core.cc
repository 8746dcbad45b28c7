// The functions on types, numbers, uses and constants.
#include <cmath>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "ir/internal/support/status.h"
#include "patterns/src/engine/folder.h"
#include "patterns/src/functions/building.h"
#include "patterns/src/functions/definition.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

Result SameType(const Match& /*match*/, const TensorType& a, const TensorType& b) {
  if (a == b || a.dtype != b.dtype) return Arg(a == b);
  return SameSizes(a.shape, b.shape) == false ? Result(Arg(false)) : NeedsNumbers();
}

Result Rounded(const Match& /*match*/, const Arg& number, DType dtype) {
  if (number.is_none()) return number;
  if (!number.is_number()) return Invalid("expected a number or None");
  if (IsSymbolicArg(number)) return NeedsNumbers();
  return CastNumber(number, dtype);
}

Result Convert(Match& match, const Arg& arg, DType dtype) {
  return arg.is_value() ? AddCast(match, arg, dtype) : Rounded(match, arg, dtype);
}

Result Raised(const Match& /*match*/, const Arg& base, const Arg& exponent) {
  if (!base.is_number() || !exponent.is_number()) return Invalid("expected two numbers");
  return Arg(std::pow(base.number(), exponent.number()));
}

Result KeepsOrder(const Match& /*match*/, const TensorType& type, const Ints& dims) {
  GO_ASSIGN_OR_RETURN(const Ints wrapped, WrapDims(dims, type.rank()));
  int64_t last = -1;
  for (const int64_t dim : wrapped) {
    if (type.rank() > 0 && type.shape[dim] != 1 && std::exchange(last, dim) > dim)
      return Arg(false);
  }
  return Arg(true);
}

}  // namespace

Arg Splat(const Match& match, const Arg& arg) {
  const Graph& graph = match.graph();
  if (!arg.is_value()) return arg.is_number() && !IsSymbolicArg(arg) ? arg : Arg();
  const TensorType& type = graph.type(arg.value());
  if (type.dtype == DType::kU64) return {};
  if (const NodeId node = graph.producer(arg.value())) {
    // Models write their constants as torch.sqrt(torch.tensor(2.0)).
    if (OpOf(graph, node) == Op::kSqrt) {
      const NodeId source = graph.producer(graph.operand(node, 0));
      const bool is_plain = !source || OpOf(graph, source) == Op::kFull;
      const Arg square = is_plain ? Splat(match, graph.operand(node, 0)) : Arg();
      return square.is_number()
                 ? CastNumber(std::sqrt(CastNumber(square, type.dtype).number()), type.dtype)
                 : Arg();
    }
    return OpOf(graph, node) == Op::kFull && !IsSymbolicArg(graph.arg(node, 1))
               ? CastNumber(graph.arg(node, 1), type.dtype)
               : Arg();
  }
  const Input& input = *graph.input(arg.value());
  if (input.kind != Input::Kind::kConstant || !input.data || type.numel() != 1) return {};
  if (graph.IsWritten(arg.value())) return {};
  return IsFloat(type.dtype) ? Arg(input.data.GetFloat(0)) : Arg(input.data.GetInt(0));
}

void AddBuiltinFunctions(RegistryContents& contents) {
  const auto add = [&](const char* name, auto function, FunctionTraits traits = kTakesSymbols) {
    DefineFunction(contents, name, function, traits);
  };
  using M = const Match&;

  add("dtype", [](M, const TensorType& type) -> Arg { return type.dtype; });
  add("shape", [](M, const TensorType& type) -> Arg { return type.shape; });
  add("rank", [](M, const TensorType& type) -> Arg { return type.rank(); });
  add("numel", [](M, const TensorType& type) -> Arg { return type.numel(); });
  add("is_tensor", [](M, const Arg& arg) -> Arg { return arg.is_value(); });
  add("same_type", SameType);
  add("is_symbolic", [](M, const Arg& a) -> Arg { return IsSymbolicArg(a); });
  add("known_equal", [](M, const Arg& a, const Arg& b) -> Arg { return SameValue(a, b); });
  add("splat", Splat);

  add("is_float", [](M, DType dtype) -> Arg { return IsFloat(dtype); });
  add("is_fp8", [](M, DType dtype) -> Arg { return IsFp8(dtype); });
  add("bytes", [](M, DType dtype) -> Arg { return SizeBytes(dtype); });
  add("epsilon", [](M, DType dtype) -> Arg { return std::ldexp(1.0, 1 - Info(dtype).digits); });
  add("compute_type", [](M, DType dtype) -> Arg { return ComputeDType(dtype); });
  add("holds_every_value",
      [](M, DType wide, DType narrow) -> Arg { return HoldsEveryValue(wide, narrow); });
  add("rounded", Rounded);
  add("max_finite", [](M, DType dtype) -> Arg { return Info(dtype).max_finite; });
  DefineFunction(contents, "raised", Raised);

  add("keeps_order", KeepsOrder);
  add(
      "uses", [](M match, ValueId value) -> Arg { return match.graph().num_uses(value); },
      kLooksFar);
  add(
      "depends_on",
      [](M match, const Arg& value, ValueId source) -> Arg {
        return value.is_value() && match.DependsOn(value.value(), source);
      },
      kLooksFar);

  add("convert", Convert);

  add("is_constant",
      [](M match, ValueId value) -> Arg { return FolderOf(match).IsConstant(value); });
  add(
      "worth_folding",
      [](M match, ValueId value) -> Arg { return FolderOf(match).IsWorthFolding(value); },
      kLooksFar);
  add("worth_joining", [](M match, const Arg& list) -> Arg {
    return list.kind() == Arg::Kind::kValues && FolderOf(match).IsWorthJoining(list.values());
  });
  add("folded", [](Match& match, ValueId value) { return FolderOf(match).Fold(value); });

  AddAttentionFunctions(contents);
  AddContractionFunctions(contents);
  AddDequantizeFunctions(contents);
  AddIndexingFunctions(contents);
  AddListFunctions(contents);
  AddPermuteSinkingFunctions(contents);
  AddProducerFunctions(contents);
  AddRecurrenceFunctions(contents);
  AddStorageFunctions(contents);
}

}  // namespace graphopt
