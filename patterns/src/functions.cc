// docs/rule-language.md lists these functions.
#include "patterns/src/functions.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/src/dtypes.h"
#include "ir/src/ops.h"
#include "ir/src/size_expr.h"
#include "ir/src/status.h"
#include "ir/src/views.h"
#include "patterns/src/folder.h"
#include "patterns/src/function_table.h"

namespace graphopt {
namespace {

using Result = absl::StatusOr<Arg>;

Folder& FolderOf(const Match& match) { return dynamic_cast<const FoldingMatch&>(match).folder(); }

absl::Status NeedsNumbers() {
  return absl::OutOfRangeError("the answer depends on a symbolic size");
}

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
  if (!arg.is_value()) return Rounded(match, arg, dtype);
  return match.graph().type(arg.value()).dtype == dtype ? arg
                                                        : match.Add(IdOf(Op::kCast), {arg, dtype});
}

Result Pick(const Match& /*match*/, const Ints& items, const Ints& indices) {
  Ints picked;
  for (const int64_t index : indices) {
    if (index < -std::ssize(items) || index >= std::ssize(items))
      return Invalid("no item ", index, " in ", items);
    picked.push_back(items[index < 0 ? index + items.size() : index]);
  }
  return Arg(std::move(picked));
}

Result Range(const Match& /*match*/, int64_t first, int64_t end) {
  if (IsSymbolic(first) || IsSymbolic(end)) return NeedsNumbers();
  Ints items;
  for (int64_t item = first; item < end; ++item) {
    if (items.size() == kMaxRank) return Invalid("a range can have at most ", kMaxRank, " items");
    items.push_back(item);
  }
  return Arg(std::move(items));
}

Result Length(const Match& /*match*/, const Arg& list) {
  if (list.kind() == Arg::Kind::kInts) return Arg(std::ssize(list.ints()));
  if (list.kind() == Arg::Kind::kValues) return Arg(std::ssize(list.values()));
  return Invalid("expected a list");
}

Result Size(const Match& match, const TensorType& type, int64_t dim) {
  GO_ASSIGN_OR_RETURN(const Arg sizes, Pick(match, type.shape, {dim}));
  return Arg(sizes.ints()[0]);
}

// Asks `ask(op, call)` of the node that computes `value`.
template <typename F>
Result AskProducer(const Match& match, ValueId value, const F& ask) {
  const NodeId node = match.graph().producer(value);
  if (!node) return Invalid("expected the result of an op, found an input");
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

Result KeepsOrder(const Match& /*match*/, const TensorType& type, const Ints& dims) {
  GO_ASSIGN_OR_RETURN(const Ints wrapped, WrapDims(dims, type.rank()));
  int64_t last = -1;
  for (const int64_t dim : wrapped) {
    if (type.rank() > 0 && type.shape[dim] != 1 && std::exchange(last, dim) > dim)
      return Arg(false);
  }
  return Arg(true);
}

Result Roll(Match& match, ValueId value, const Ints& shifts, const Ints& dims) {
  const TensorType& type = match.graph().type(value);
  if (shifts.size() != dims.size() || type.rank() == 0)
    return Invalid("shifts and dims must pair up");
  Arg rolled = value;
  for (size_t i = 0; i < dims.size() && type.numel() > 0; ++i) {
    GO_ASSIGN_OR_RETURN(const int dim, WrapDim(dims[i], type.rank()));
    const int64_t cut = -(shifts[i] % type.shape[dim]);
    GO_ASSIGN_OR_RETURN(const Arg head, match.Add(IdOf(Op::kSlice), {rolled, dim, cut}));
    GO_ASSIGN_OR_RETURN(const Arg tail, match.Add(IdOf(Op::kSlice), {rolled, dim, 0, cut}));
    GO_ASSIGN_OR_RETURN(rolled,
                        match.Add(IdOf(Op::kCat), {std::vector{head.value(), tail.value()}, dim}));
  }
  return rolled;
}

Result Total(Match& match, const Arg& list) {
  if (list.kind() == Arg::Kind::kInts) {
    int64_t total = 0;
    for (const int64_t item : list.ints()) total = Combine(SizeOp::kAdd, total, item);
    return total == kBadSize ? Result(Invalid("integer overflow")) : Arg(total);
  }
  if (list.kind() != Arg::Kind::kValues || list.values().empty()) return Invalid("expected a list");
  Arg total = list.values()[0];
  for (size_t i = 1; i < list.values().size(); ++i) {
    GO_ASSIGN_OR_RETURN(total, match.Add(IdOf(Op::kAdd), {total, list.values()[i]}));
  }
  return total;
}

}  // namespace

Arg Splat(const Match& match, const Arg& arg) {
  const Graph& graph = match.graph();
  if (!arg.is_value()) return arg.is_number() && !IsSymbolicArg(arg) ? arg : Arg();
  const TensorType& type = graph.type(arg.value());
  if (type.dtype == DType::kU64) return {};
  if (const NodeId node = graph.producer(arg.value())) {
    return OpOf(graph, node) == Op::kFull && !IsSymbolicArg(graph.arg(node, 1))
               ? CastNumber(graph.arg(node, 1), type.dtype)
               : Arg();
  }
  const Input& input = *graph.input(arg.value());
  if (input.kind != Input::Kind::kConstant || !input.data || type.numel() != 1) return {};
  if (graph.IsWritten(arg.value())) return {};
  return IsFloat(type.dtype) ? Arg(input.data.GetFloat(0)) : Arg(input.data.GetInt(0));
}

void AddBuiltinFunctions(Registry::Contents& contents) {
  const auto add = [&](const char* name, auto function, bool local = true) {
    DefineFunction(contents, name, function, local, true);
  };
  using M = const Match&;

  add("dtype", [](M, const TensorType& type) -> Arg { return type.dtype; });
  add("shape", [](M, const TensorType& type) -> Arg { return type.shape; });
  add("rank", [](M, const TensorType& type) -> Arg { return type.rank(); });
  add("numel", [](M, const TensorType& type) -> Arg { return type.numel(); });
  add("size", Size);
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

  add("len", Length);
  add("range", Range);
  add("pick", Pick);
  add("product", [](M, const Ints& items) -> Arg { return Product(items); });

  add("permutation", Permutation);
  add("keeps_order", KeepsOrder);
  add("reduced_dims", ReducedDimList);
  add("common_type", CommonType);
  add("can_sink_permute",
      [](M match, ValueId value) -> Arg { return CanSinkPermute(match.graph(), value); });
  add("uses", [](M match, ValueId value) -> Arg { return match.graph().num_uses(value); }, false);
  add(
      "depends_on",
      [](M match, const Arg& value, ValueId source) -> Arg {
        return value.is_value() && match.DependsOn(value.value(), source);
      },
      false);

  add("convert", Convert);
  add("total", Total);
  add("sink_permute", SinkPermute);
  DefineFunction(contents, "roll_by_slices", Roll);

  add("is_constant",
      [](M match, ValueId value) -> Arg { return FolderOf(match).IsConstant(value); });
  add(
      "worth_folding",
      [](M match, ValueId value) -> Arg { return FolderOf(match).IsWorthFolding(value); }, false);
  add("folded", [](Match& match, ValueId value) { return FolderOf(match).Fold(value); });
  AddDequantizeFunctions(contents);
  AddMathFunctions(contents);
  AddRecurrenceFunctions(contents);
  AddStorageFunctions(contents);
}

}  // namespace graphopt
