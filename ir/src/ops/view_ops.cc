// What each view op selects.
#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/views.h"
#include "ir/internal/support/status.h"
#include "ir/src/ops/infer.h"

namespace graphopt {
namespace {

using Views = absl::StatusOr<std::vector<StridedView>>;

// More results than this come only from a broken file, which must not exhaust memory.
constexpr int64_t kMaxPieces = 1 << 20;

absl::StatusOr<int> ExistingDim(int64_t dim, const Ints& shape) {
  if (shape.empty()) return Invalid("a 0-D tensor has no dim ", dim);
  return WrapDim(dim, static_cast<int>(shape.size()));
}

// Resolves a size of -1.
absl::StatusOr<Ints> FitShape(Ints shape, int64_t numel) {
  const Ints asked = shape;
  const auto free = std::ranges::find(shape, -1);
  if (free != shape.end()) *free = 1;
  GO_RETURN_IF_ERROR(CheckType({DType::kBool, shape}));
  const int64_t known = Product(shape);
  if (free != shape.end() && known != 0) *free = numel / known;
  if (Product(shape) != numel || (free != shape.end() && known == 0)) {
    return Invalid("shape ", asked, " does not fit ", numel, " elements");
  }
  return shape;
}

absl::StatusOr<Ints> ReshapedShape(Op op, const Call& call) {
  Ints shape = call.type(0).shape;
  const int rank = call.type(0).rank();
  switch (op) {
    case Op::kReshape:
    case Op::kView: return FitShape(call[1].ints(), Product(shape));
    case Op::kFlatten: {
      GO_ASSIGN_OR_RETURN(const int first, WrapDim(call[1].integer(), rank));
      GO_ASSIGN_OR_RETURN(const int last, WrapDim(call[2].integer(), rank));
      if (first > last) return Invalid("start_dim comes after end_dim");
      if (rank == 0) return Ints{1};
      shape[first] = Product(Ints(shape.begin() + first, shape.begin() + last + 1));
      shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
      return shape;
    }
    case Op::kUnflatten: {
      GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[1].integer(), shape));
      GO_ASSIGN_OR_RETURN(const Ints sizes, FitShape(call[2].ints(), shape[dim]));
      shape.insert(shape.erase(shape.begin() + dim), sizes.begin(), sizes.end());
      return shape;
    }
    case Op::kSqueeze: {
      GO_ASSIGN_OR_RETURN(const Ints dims,
                          WrapDims(call[1].is_none() ? Ints{} : call[1].ints(), rank));
      for (int dim = rank; dim-- > 0;) {
        const bool chosen = call[1].is_none() || std::ranges::count(dims, dim) > 0;
        if (chosen && shape[dim] == 1) shape.erase(shape.begin() + dim);
      }
      return shape;
    }
    case Op::kUnsqueeze: {
      GO_ASSIGN_OR_RETURN(const int dim, WrapDim(call[1].integer(), rank + 1));
      shape.insert(shape.begin() + dim, 1);
      return shape;
    }
    default: return shape;
  }
}

absl::StatusOr<Ints> Permutation(Op op, const Call& call) {
  const int rank = call.type(0).rank();
  Ints dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  if (op == Op::kPermute) {
    if (std::ssize(call[1].ints()) != rank) {
      return Invalid("expected ", rank, " dims, found ", call[1]);
    }
    return WrapDims(call[1].ints(), rank);
  }
  if (op == Op::kT) {
    std::ranges::reverse(dims);
  } else if (op == Op::kTranspose) {
    GO_ASSIGN_OR_RETURN(const int a, WrapDim(call[1].integer(), rank));
    GO_ASSIGN_OR_RETURN(const int b, WrapDim(call[2].integer(), rank));
    if (a != b) std::swap(dims[a], dims[b]);
  } else {
    GO_ASSIGN_OR_RETURN(const Ints from, WrapDims(call[1].ints(), rank));
    GO_ASSIGN_OR_RETURN(const Ints to, WrapDims(call[2].ints(), rank));
    if (from.size() != to.size()) return Invalid("source and destination differ in length");
    int64_t unmoved = 0;
    for (int dim = 0; dim < rank; ++dim) {
      while (std::ranges::count(from, unmoved) > 0) ++unmoved;
      const auto moved = std::ranges::find(to, dim);
      dims[dim] = moved != to.end() ? from[moved - to.begin()] : unmoved++;
    }
  }
  return dims;
}

StridedView Range(const Ints& shape, int dim, int64_t start, int64_t length, int64_t step = 1) {
  StridedView view = StridedView::Dense(shape);
  view.offset = start * view.strides[dim];
  view.shape[dim] = length;
  if (length > 1) view.strides[dim] *= step;
  return view;
}

StridedView Plane(const Ints& shape, int dim, int64_t index) {
  StridedView view = Range(shape, dim, index, 1);
  view.shape.erase(view.shape.begin() + dim);
  view.strides.erase(view.strides.begin() + dim);
  return view;
}

// The next three read their arguments from position `at` on, which differs in the scatter ops.

absl::StatusOr<StridedView> Slice(const Call& call, int at) {
  const Ints& shape = call.type(0).shape;
  GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[at].integer(), shape));
  const int64_t step = call[at + 3].integer();
  if (step <= 0) return Invalid("expected a positive step, found ", step);
  const auto bound = [&](const Arg& given, int64_t otherwise) {
    if (given.is_none()) return otherwise;
    return std::clamp<int64_t>(given.integer() + (given.integer() < 0 ? shape[dim] : 0), 0,
                               shape[dim]);
  };
  const int64_t start = bound(call[at + 1], 0);
  const int64_t end = bound(call[at + 2], shape[dim]);
  return Range(shape, dim, start, end > start ? (end - start - 1) / step + 1 : 0, step);
}

absl::StatusOr<StridedView> Select(const Call& call, int at) {
  const Ints& shape = call.type(0).shape;
  GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[at].integer(), shape));
  const int64_t index = call[at + 1].integer();
  if (index < -shape[dim] || index >= shape[dim]) {
    return Invalid("index ", index, " is out of range for size ", shape[dim]);
  }
  return Plane(shape, dim, index < 0 ? index + shape[dim] : index);
}

absl::StatusOr<StridedView> AsStrided(const Call& call, int at) {
  StridedView view{call[at].ints(), call[at + 1].ints(),
                   call[at + 2].is_none() ? 0 : call[at + 2].integer()};
  GO_RETURN_IF_ERROR(CheckType({DType::kBool, view.shape}));
  if (!view.FitsIn(call.type(0).numel())) {
    return Invalid("size ", view.shape, ", stride ", view.strides, " and offset ", view.offset,
                   " reach outside ", call.type(0));
  }
  return view;
}

absl::StatusOr<StridedView> Narrow(const Call& call) {
  const Ints& shape = call.type(0).shape;
  GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[1].integer(), shape));
  const int64_t start = call[2].integer() + (call[2].integer() < 0 ? shape[dim] : 0);
  const int64_t length = call[3].integer();
  if (start < 0 || length < 0 || length > shape[dim] - start) {
    return Invalid("start ", call[2], " and length ", length, " do not fit size ", shape[dim]);
  }
  return Range(shape, dim, start, length);
}

absl::StatusOr<StridedView> Expand(const Call& call) {
  const Ints& source = call.type(0).shape;
  Ints shape = call[1].ints();
  for (size_t i = 1; i <= std::min(source.size(), shape.size()); ++i) {
    if (shape[shape.size() - i] == -1) shape[shape.size() - i] = source[source.size() - i];
  }
  GO_RETURN_IF_ERROR(infer::CheckBroadcastsTo(source, shape));
  return StridedView::Broadcast(source, shape);
}

absl::StatusOr<StridedView> Diagonal(const Call& call) {
  const StridedView whole = StridedView::Dense(call.type(0).shape);
  GO_ASSIGN_OR_RETURN(const Ints dims,
                      WrapDims({call[2].integer(), call[3].integer()}, whole.rank()));
  const int64_t offset = std::clamp(call[1].integer(), -whole.shape[dims[0]], whole.shape[dims[1]]);
  const int64_t row = std::max<int64_t>(-offset, 0);
  const int64_t column = std::max<int64_t>(offset, 0);
  Ints others;
  for (int dim = 0; dim < whole.rank(); ++dim) {
    if (std::ranges::count(dims, dim) == 0) others.push_back(dim);
  }
  StridedView view = whole.Permuted(others);
  view.shape.push_back(std::min(whole.shape[dims[0]] - row, whole.shape[dims[1]] - column));
  view.strides.push_back(whole.strides[dims[0]] + whole.strides[dims[1]]);
  view.offset = row * whole.strides[dims[0]] + column * whole.strides[dims[1]];
  return view;
}

absl::StatusOr<StridedView> Unfold(const Call& call) {
  const Ints& shape = call.type(0).shape;
  GO_ASSIGN_OR_RETURN(const int dim, WrapDim(call[1].integer(), call.type(0).rank()));
  const int64_t size = call[2].integer();
  const int64_t step = call[3].integer();
  const int64_t length = shape.empty() ? 1 : shape[dim];
  if (size < 0 || size > length || step <= 0)
    return Invalid("no windows of ", size, " in steps of ", step, " fit size ", length);
  if (shape.empty()) return StridedView::Dense({size});
  StridedView view = Range(shape, dim, 0, (length - size) / step + 1, step);
  view.shape.push_back(size);
  view.strides.push_back(StridedView::Dense(shape).strides[dim]);
  return view;
}

absl::StatusOr<Ints> PieceSizes(Op op, const Call& call, int64_t total) {
  if (op == Op::kSplitWithSizes) {
    int64_t left = total;
    for (const int64_t size : call[1].ints()) left = size < 0 || size > left ? -1 : left - size;
    if (left != 0) return Invalid("sizes ", call[1], " do not add up to ", total);
    return call[1].ints();
  }
  const int64_t given = op == Op::kUnbind ? 1 : call[1].integer();
  if (given < (op == Op::kSplit && total == 0 ? 0 : 1))
    return Invalid("expected a positive count, found ", given);
  const int64_t size = op == Op::kChunk ? (total - 1) / given + 1 : given;
  const int64_t empty_pieces = op == Op::kUnbind ? 0 : op == Op::kChunk ? given : 1;
  const int64_t count = total == 0 ? empty_pieces : (total - 1) / size + 1;
  if (count > kMaxPieces) {
    return absl::ResourceExhaustedError(Cat(count, " results are above the limit of ", kMaxPieces));
  }
  Ints sizes(count, total == 0 ? 0 : size);
  if (total > 0) sizes.back() = total - (count - 1) * size;
  return sizes;
}

Views PieceViews(Op op, const Call& call) {
  const Ints& shape = call.type(0).shape;
  GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[call.size() - 1].integer(), shape));
  GO_ASSIGN_OR_RETURN(const Ints sizes, PieceSizes(op, call, shape[dim]));
  std::vector<StridedView> views;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    views.push_back(op == Op::kUnbind ? Plane(shape, dim, start) : Range(shape, dim, start, size));
    start += size;
  }
  return views;
}

Views Single(absl::StatusOr<StridedView> view) {
  if (!view.ok()) return view.status();
  return std::vector{*std::move(view)};
}

bool GivesPieces(Op op) {
  return op == Op::kSplit || op == Op::kSplitWithSizes || op == Op::kChunk || op == Op::kUnbind;
}

bool ReordersDims(Op op) {
  return op == Op::kPermute || op == Op::kTranspose || op == Op::kT || op == Op::kMovedim;
}

}  // namespace

Views ViewsOf(Op op, const Call& call) {
  if (GivesPieces(op)) return PieceViews(op, call);
  if (ReordersDims(op)) {
    GO_ASSIGN_OR_RETURN(const Ints dims, Permutation(op, call));
    return Single(StridedView::Dense(call.type(0).shape).Permuted(dims));
  }
  switch (op) {
    case Op::kExpand: return Single(Expand(call));
    case Op::kSlice: return Single(Slice(call, 1));
    case Op::kNarrow: return Single(Narrow(call));
    case Op::kDiagonal: return Single(Diagonal(call));
    case Op::kUnfold: return Single(Unfold(call));
    case Op::kSelect: return Single(Select(call, 1));
    case Op::kAsStrided: return Single(AsStrided(call, 1));
    default: break;
  }
  GO_ASSIGN_OR_RETURN(const Ints shape, ReshapedShape(op, call));
  return Single(StridedView::Dense(shape));
}

absl::StatusOr<ResultTypes> infer::View(Op op, const Call& call) {
  const TensorType& whole = call.type(0);
  if (!GivesPieces(op)) {
    GO_ASSIGN_OR_RETURN(std::vector<StridedView> views, ViewsOf(op, call));
    return ResultTypes{{whole.dtype, std::move(views[0].shape)}};
  }
  // There may be a million, so this does without their strides.
  GO_ASSIGN_OR_RETURN(const int dim, ExistingDim(call[call.size() - 1].integer(), whole.shape));
  GO_ASSIGN_OR_RETURN(const Ints sizes, PieceSizes(op, call, whole.shape[dim]));
  TensorType piece = whole;
  if (op == Op::kUnbind) piece.shape.erase(piece.shape.begin() + dim);
  ResultTypes types(sizes.size(), piece);
  for (size_t i = 0; op != Op::kUnbind && i < sizes.size(); ++i) types[i].shape[dim] = sizes[i];
  return types;
}

std::optional<StridedView> ViewOf(const Graph& graph, ValueId value) {
  const NodeId node = graph.producer(value);
  if (!node || !IsView(OpOf(graph, node))) return std::nullopt;
  const Args args = graph.args(node);
  const Op op = OpOf(graph, node);
  if (!GivesPieces(op)) return ViewsOf(op, Call(graph, args))->front();
  // Callers go through all the pieces, so this makes only the one.
  const Ints& shape = graph.type(args[0].value()).shape;
  const int dim = *ExistingDim(args.back().integer(), shape);
  const int64_t index = value.index - graph.result(node).index;
  if (op == Op::kUnbind) return Plane(shape, dim, index);
  const int64_t start = op == Op::kSplitWithSizes
                            ? std::reduce(args[1].ints().begin(), args[1].ints().begin() + index)
                            : index * graph.type(graph.result(node)).shape[dim];
  return Range(shape, dim, start, graph.type(value).shape[dim]);
}

std::optional<Ints> PermutationOf(Op op, const Call& call) {
  if (!ReordersDims(op)) return std::nullopt;
  return *Permutation(op, call);
}

absl::StatusOr<StridedView> ScatterTarget(Op op, const Call& call) {
  if (op == Op::kSliceScatter) return Slice(call, 2);
  return op == Op::kSelectScatter ? Select(call, 2) : AsStrided(call, 2);
}

}  // namespace graphopt
