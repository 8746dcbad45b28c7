#include "runtime/src/plan/updates.h"

#include <algorithm>
#include <optional>
#include <ranges>

#include "ir/internal/core/node_writer.h"
#include "ir/internal/core/views.h"

namespace graphopt {
namespace {

// Where a value's elements lie in one that no view op computes.
struct Part {
  ValueId whole;
  StridedView place;
};

std::optional<Part> PartOf(const Graph& graph, ValueId value) {
  Part part{value, StridedView::Dense(graph.type(value).shape)};
  while (const std::optional<StridedView> view = ViewOf(graph, part.whole)) {
    const std::optional<StridedView> place = Compose(part.place, *view).view;
    if (!place) return std::nullopt;
    part = {graph.operand(graph.producer(part.whole), 0), *place};
  }
  return part;
}

bool CoversInOrder(const Graph& graph, const Part& part) {
  return part.place.IsDense() && Product(part.place.shape) == graph.type(part.whole).numel();
}

bool HaveSameElements(const StridedView& a, const StridedView& b) {
  if (Product(a.shape) != Product(b.shape) || a.offset != b.offset) return false;
  const std::optional<StridedView> reshaped = Compose(StridedView::Dense(a.shape), b).view;
  for (int dim = 0; reshaped && dim < a.rank(); ++dim) {
    if (a.shape[dim] > 1 && a.strides[dim] != reshaped->strides[dim]) return false;
  }
  return reshaped.has_value();
}

bool IsScatter(const Graph& graph, NodeId node) {
  const Op op = OpOf(graph, node);
  return op == Op::kSliceScatter || op == Op::kSelectScatter || op == Op::kAsStridedScatter;
}

// One update in a nest of them, and where its first operand, and so its result, lies in the whole.
struct Level {
  NodeId node;
  StridedView place;
};

std::optional<StridedView> TargetIn(const Graph& graph, const Level& scatter) {
  const Args args = graph.args(scatter.node);
  return Compose(*ScatterTarget(OpOf(graph, scatter.node), Call(graph, args)), scatter.place).view;
}

// The update that `outer` scatters back to the very place that it was made from.
std::optional<Level> InnerLevel(const Graph& graph, const Level& outer, ValueId whole) {
  if (!IsScatter(graph, outer.node)) return std::nullopt;
  const std::optional<Part> source = PartOf(graph, graph.operand(outer.node, 1));
  if (!source || !CoversInOrder(graph, *source)) return std::nullopt;
  const NodeId node = graph.producer(source->whole);
  if (!node || (!IsScatter(graph, node) && OpOf(graph, node) != Op::kPut)) return std::nullopt;
  const std::optional<Part> base = PartOf(graph, graph.operand(node, 0));
  const std::optional<StridedView> target = TargetIn(graph, outer);
  if (!base || !target || base->whole != whole || Product(target->shape) == 0 ||
      target->MayOverlap() || !HaveSameElements(base->place, *target) ||
      graph.type(source->whole).dtype != graph.type(whole).dtype)
    return std::nullopt;
  const Level inner{node, base->place};
  if (IsScatter(graph, node)) return TargetIn(graph, inner) ? std::optional(inner) : std::nullopt;
  const int64_t columns = inner.place.shape.back();
  const bool in_whole_rows = inner.place.IsDense() && inner.place.offset % columns == 0 &&
                             graph.type(whole).numel() % columns == 0;
  return in_whole_rows ? std::optional(inner) : std::nullopt;
}

ValueId UpdateWhole(const Graph& graph, NodeWriter& add, const Level& inner, ValueId whole) {
  const Args args = graph.args(inner.node);
  if (IsScatter(graph, inner.node)) {
    const StridedView target = *TargetIn(graph, inner);
    return add(Op::kAsStridedScatter,
               {whole, args[1], target.shape, target.strides, target.offset});
  }
  const Ints& shape = inner.place.shape;
  const int64_t columns = shape.back();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t outer = shape.size() == 3 ? shape[0] : 1;
  const int64_t updates = graph.type(args[1].value()).numel();
  const int64_t first = inner.place.offset / columns;
  const ValueId index = add(Op::kReshape, {args[1], Ints{updates, 1}});
  const ValueId inside =
      add(Op::kBitwiseAnd, {add(Op::kGe, {index, 0}), add(Op::kLt, {index, rows})});
  const ValueId starts = add(Op::kArange, {first, first + outer * rows, rows});
  const ValueId moved = add(Op::kWhere, {inside, add(Op::kAdd, {index, starts}), -1});
  return add(Op::kPut, {add(Op::kReshape, {whole, Ints{-1, columns}}),
                        add(Op::kReshape, {moved, Ints{updates * outer}}),
                        add(Op::kReshape, {args[2], Ints{updates * outer, columns}}), args[3]});
}

}  // namespace

absl::Status FlattenUpdates(Graph& graph) {
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    if (graph.erased(node) || !IsScatter(graph, node)) continue;
    const std::optional<Part> base = PartOf(graph, graph.operand(node, 0));
    if (!base || !CoversInOrder(graph, *base)) continue;
    std::vector<Level> nest = {{node, base->place}};
    while (const std::optional<Level> inner = InnerLevel(graph, nest.back(), base->whole))
      nest.push_back(*inner);
    if (nest.size() == 1) continue;

    NodeWriter add(graph, nest.back().node);
    const ValueId updated = UpdateWhole(graph, add, nest.back(), base->whole);
    for (const auto& [level, place] : nest) {
      const ValueId view = add(Op::kAsStrided, {updated, place.shape, place.strides, place.offset});
      GO_RETURN_IF_ERROR(add.status());
      graph.SetName(view, graph.name(graph.result(level)));
      graph.ReplaceUses(graph.result(level), view);
      graph.Erase(level);
    }
  }
  return absl::OkStatus();
}

}  // namespace graphopt
