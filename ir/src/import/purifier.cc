#include "ir/internal/import/purifier.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/internal/core/views.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

bool ChangesNothing(const Graph& graph, ValueId recipe) {
  const NodeId node = graph.producer(recipe);
  return OpOf(graph, node) == Op::kCast || graph.op_def(node).short_name == "dropout";
}

}  // namespace

bool IsViewRecipe(const Graph& graph, NodeId node) {
  if (IsView(OpOf(graph, node)) || OpOf(graph, node) == Op::kBitcast) return true;
  return graph.op(node) == OpTable::Builtin()->Find("index") && graph.num_operands(node) == 2 &&
         graph.type(graph.operand(node, 1)) == TensorType{DType::kI64, {}} &&
         !graph.arg(node, 2).is_none();
}

absl::StatusOr<ValueId> AddLike(Graph& graph, const Graph& from, ValueId value, Args args) {
  const NodeId node = from.producer(value);
  ResultTypes types;
  for (int i = 0; i < from.num_results(node); ++i) types.push_back(from.type(from.result(node, i)));
  GO_ASSIGN_OR_RETURN(const NodeId again, graph.AddNodeAs(from.op(node), std::move(args), types));
  return graph.result(again, static_cast<int>(value.index - from.result(node).index));
}

Purifier::TensorId Purifier::AddStorage(ValueId value) {
  const TensorId id{static_cast<uint32_t>(tensors_.size())};
  tensors_.push_back({id, {}, value, 0, {}});
  return id;
}

Purifier::TensorId Purifier::AddView(TensorId parent, ValueId value) {
  const TensorId root = Root(parent);
  tensors_.push_back({root, parent, value, tensors_[root.index].version, value});
  return {static_cast<uint32_t>(tensors_.size() - 1)};
}

std::vector<ValueId> Purifier::Recipes(TensorId tensor) const {
  std::vector<ValueId> recipes;
  for (; tensors_[tensor.index].parent; tensor = tensors_[tensor.index].parent) {
    const ValueId recipe = tensors_[tensor.index].recipe;
    if (!ChangesNothing(graph_, recipe)) recipes.push_back(recipe);
  }
  std::ranges::reverse(recipes);
  return recipes;
}

absl::StatusOr<int64_t> Purifier::FirstElement(TensorId tensor) const {
  int64_t index = 0;
  for (; tensors_[tensor.index].parent; tensor = tensors_[tensor.index].parent) {
    const ValueId recipe = tensors_[tensor.index].recipe;
    const TensorType& type = graph_.type(recipe);
    const TensorType& parent = graph_.type(graph_.operand(graph_.producer(recipe), 0));
    if (IsLibraryOp(OpOf(graph_, graph_.producer(recipe))) || IsSymbolic(type.shape) ||
        IsSymbolic(parent.shape)) {
      return Unimplemented("the storage offset of a view with symbolic sizes is not known");
    }
    if (type.numel() == 0) return Invalid("a view of an empty tensor has elements");
    const std::optional<StridedView> view = ViewOf(graph_, recipe);
    index =
        view ? view->SourceIndex(index) : index * SizeBytes(type.dtype) / SizeBytes(parent.dtype);
  }
  return index;
}

absl::StatusOr<ValueId> Purifier::Read(TensorId tensor) {
  const int version = tensors_[Root(tensor).index].version;
  std::vector<TensorId> stale;
  for (TensorId id = tensor; tensors_[id.index].version != version;
       id = tensors_[id.index].parent) {
    stale.push_back(id);
  }
  for (const TensorId id : std::views::reverse(stale)) {
    ImpureTensor& view = tensors_[id.index];
    Args args = graph_.args(graph_.producer(view.recipe));
    args[0] = tensors_[view.parent.index].value;
    GO_ASSIGN_OR_RETURN(view.value, AddLike(graph_, graph_, view.recipe, std::move(args)));
    view.version = version;
  }
  return tensors_[tensor.index].value;
}

absl::Status Purifier::Write(TensorId tensor, ValueId value) {
  // Brings every tensor on the way to the root up to date.
  if (const TensorId parent = tensors_[tensor.index].parent)
    GO_RETURN_IF_ERROR(Read(parent).status());
  const int version = tensors_[Root(tensor).index].version + 1;
  while (true) {
    ImpureTensor& written = tensors_[tensor.index];
    written.value = value;
    written.version = version;
    tensor = written.parent;
    if (!tensor) return absl::OkStatus();
    GO_ASSIGN_OR_RETURN(value,
                        WriteIntoParent(written.recipe, tensors_[tensor.index].value, value));
  }
}

// Symbolic sizes have no strides, so this goes by the op.
absl::StatusOr<ValueId> Purifier::WriteIntoSymbolic(ValueId recipe, ValueId parent, ValueId value) {
  const NodeId node = graph_.producer(recipe);
  const Op op = OpOf(graph_, node);
  const Args args = graph_.args(node);
  const TensorType& type = graph_.type(parent);
  const auto piece = static_cast<int>(recipe.index - graph_.result(node).index);
  if (op == Op::kUnbind)
    return graph_.Add("builtin.select_scatter", {parent, value, args[1], piece});
  if (op == Op::kAsStrided)
    return graph_.Add("builtin.as_strided_scatter", {parent, value, args[1], args[2], args[3]});
  if (op == Op::kNarrow || op == Op::kSplit || op == Op::kSplitWithSizes || op == Op::kChunk) {
    const int dim = *WrapDim(args[op == Op::kNarrow ? 1 : 2].integer(), type.rank());
    int64_t start = op == Op::kNarrow ? args[2].integer() : 0;
    if (Evaluate(start) < 0) start = Combine(SizeOp::kAdd, start, type.shape[dim]);
    for (int i = 0; i < piece; ++i)
      start = Combine(SizeOp::kAdd, start, graph_.type(graph_.result(node, i)).shape[dim]);
    const int64_t end = Combine(SizeOp::kAdd, start, graph_.type(value).shape[dim]);
    return graph_.Add("builtin.slice_scatter", {parent, value, dim, start, end});
  }
  if (op == Op::kDiagonal)
    return graph_.Add("builtin.diagonal_scatter", {parent, value, args[1], args[2], args[3]});
  if (op == Op::kUnfold || Evaluate(graph_.type(value).numel()) != Evaluate(type.numel()))
    return Unimplemented("cannot write through ", graph_.op_def(node).short_name,
                         " with symbolic sizes");
  return graph_.type(value) == type ? value : graph_.Add("builtin.reshape", {value, type.shape});
}

absl::StatusOr<ValueId> Purifier::WriteIntoParent(ValueId recipe, ValueId parent, ValueId value) {
  const NodeId node = graph_.producer(recipe);
  const Op op = OpOf(graph_, node);
  const Args args = graph_.args(node);
  const Call call(graph_, args);
  const TensorType& type = graph_.type(parent);
  if (ChangesNothing(graph_, recipe)) return value;
  if (op == Op::kBitcast) return graph_.Add("builtin.bitcast", {value, type.dtype});
  if (op == Op::kSelect)
    return graph_.Add("builtin.select_scatter", {parent, value, args[1], args[2]});
  // A select at a position that a tensor gives.
  if (IsLibraryOp(op))
    return graph_.Add("builtin.index_put", {parent, args[1], value, false, args[2]});
  if (op == Op::kSlice) {
    return graph_.Add("builtin.slice_scatter", {parent, value, args[1], args[2], args[3], args[4]});
  }
  if (const std::optional<Ints> dims = PermutationOf(op, call)) {
    return graph_.Add("builtin.permute", {value, InversePermutation(*dims)});
  }
  if (!SymbolicSizesIn(graph_, args).empty()) return WriteIntoSymbolic(recipe, parent, value);
  const StridedView view = ViewOf(graph_, recipe).value_or(StridedView{});
  if (view.IsDense() && Product(view.shape) == type.numel()) {
    return view.shape == type.shape ? value : graph_.Add("builtin.reshape", {value, type.shape});
  }
  if (view.MayOverlap()) return Unimplemented("cannot write through a view whose elements overlap");
  return graph_.Add("builtin.as_strided_scatter",
                    {parent, value, view.shape, view.strides, view.offset});
}

}  // namespace graphopt
