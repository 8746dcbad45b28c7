#include "runtime/src/fuser/joins.h"

#include <algorithm>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"
#include "runtime/src/fuser/tasks.h"

namespace graphopt {
namespace {

std::vector<Piece> JoinedPieces(const Graph& graph, Op op, const Call& call, const Ints& shape) {
  std::vector<Piece> pieces;
  if (Product(shape) == 0) return pieces;
  const int dim = *WrapDim(call[1].integer(), static_cast<int>(shape.size()));
  StridedView place = StridedView::Dense(shape);
  for (const ValueId value : call[0].values()) {
    if (graph.type(value).numel() == 0) continue;
    place.shape[dim] = op == Op::kStack ? 1 : graph.type(value).shape[dim];
    pieces.push_back({value, place});
    place.offset += place.shape[dim] * place.strides[dim];
  }
  return pieces;
}

// Cuts the margins off the whole, a dim at a time, until the box is left.
std::optional<std::vector<Piece>> PaddedPieces(ValueId value, const StridedView& box,
                                               const Ints& shape, const Arg& fill) {
  StridedView rest = StridedView::Dense(shape);
  if (box.strides != rest.strides || Product(box.shape) == 0) return std::nullopt;
  std::vector<Piece> pieces = {{value, box}};
  for (int dim = 0; dim < rest.rank(); ++dim) {
    const int64_t start = box.offset / rest.strides[dim] % shape[dim];
    const int64_t end = start + box.shape[dim];
    if (end > shape[dim]) return std::nullopt;
    for (const auto& [from, to] : {std::pair(int64_t{0}, start), std::pair(end, shape[dim])}) {
      StridedView margin = rest;
      margin.shape[dim] = to - from;
      margin.offset += from * rest.strides[dim];
      if (from < to) pieces.push_back({{}, margin, fill});
    }
    rest.shape[dim] = box.shape[dim];
    rest.offset += start * rest.strides[dim];
  }
  return pieces;
}

bool IsPointwise(const Graph& graph, NodeId node) { return node && graph.op_def(node).pointwise; }

// A half that is a whole tensor in memory is left to a copy.
bool IsMadeOnTheSpot(const Graph& graph, ValueId half) {
  const NodeId node = graph.producer(half);
  if (!node || !IsView(OpOf(graph, node))) return IsPointwise(graph, node);
  return graph.type(half).numel() < graph.type(graph.operand(node, 0)).numel();
}

bool IsComputedWith(const Graph& graph, ValueId value) {
  for (std::vector<ValueId> seen_as = {value}; !seen_as.empty();) {
    const ValueId one = seen_as.back();
    seen_as.pop_back();
    for (UseId use = graph.first_use(one); use; use = graph.next_use(use)) {
      const NodeId user = graph.user(use);
      if (!user) continue;
      if (IsPointwise(graph, user) || IsReduction(OpOf(graph, user))) return true;
      if (IsView(OpOf(graph, user)) && graph.num_results(user) == 1 &&
          graph.type(graph.result(user)).numel() == graph.type(one).numel()) {
        seen_as.push_back(graph.result(user));
      }
    }
  }
  return false;
}

}  // namespace

std::optional<std::vector<Piece>> PiecesOf(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  const bool scatters = op == Op::kSliceScatter || op == Op::kAsStridedScatter;
  if (!scatters && op != Op::kCat && op != Op::kStack) return std::nullopt;
  const Args args = graph.args(node);
  const Call call(graph, args);
  const Ints& shape = graph.type(graph.result(node)).shape;
  if (!scatters) return JoinedPieces(graph, op, call, shape);
  const NodeId ground = graph.producer(args[0].value());
  if (!ground || OpOf(graph, ground) != Op::kFull || Product(shape) == 0) return std::nullopt;
  return PaddedPieces(args[1].value(), *ScatterTarget(op, call), shape, graph.arg(ground, 1));
}

absl::Status ChooseBetweenHalves(Graph& graph) {
  ValueId flags;  // true and false, which all choices share
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) != Op::kCat || graph.num_operands(node) != 2) continue;
    const ValueId joined = graph.result(node);
    const TensorType type = graph.type(joined);
    const ValueId first = graph.operand(node, 0);
    const ValueId second = graph.operand(node, 1);
    if (type.numel() == 0 || !IsFloat(type.dtype) || SizeBytes(type.dtype) == 1 ||
        graph.type(first) != graph.type(second) || !IsMadeOnTheSpot(graph, first) ||
        !IsMadeOnTheSpot(graph, second) || !IsComputedWith(graph, joined)) {
      continue;
    }
    const int dim = *WrapDim(graph.arg(node, 1).integer(), type.rank());
    Ints half = graph.type(first).shape;
    // Both halves are computed at each point, so what the first loaded must still be in the cache.
    if (Product(Ints(half.begin() + dim, half.end())) > kMaxReusedRow) continue;
    half.insert(half.begin() + dim, 1);
    Ints pair(half.size() - dim, 1);
    pair[0] = 2;
    NodeWriter add(graph, node);
    const auto flag = [&](bool value) { return add(Op::kFull, {Ints{1}, value, DType::kBool}); };
    if (!flags) flags = add(Op::kCat, {std::vector{flag(true), flag(false)}, 0});
    const ValueId is_first = add(Op::kReshape, {flags, pair});
    const ValueId chosen = add(Op::kWhere, {is_first, add(Op::kReshape, {first, half}),
                                            add(Op::kReshape, {second, half})});
    const ValueId whole = add(Op::kReshape, {chosen, type.shape});
    GO_RETURN_IF_ERROR(add.status());
    graph.ReplaceUses(joined, whole);
    graph.Erase(node);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
