#include "runtime/src/plan/memory_orders.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "ir/internal/core/node_writer.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/dim_orders.h"

namespace graphopt {
namespace {

// Adds the new nodes beside the old, which stay whole until all have been passed. It is right for
// any choice of orders, since each operand is read through a view of whatever holds it.
class OrderWriter {
 public:
  OrderWriter(Graph& graph, DimOrders chosen, bool channels_last)
      : graph_(graph),
        channels_last_(channels_last),
        chosen_(std::move(chosen)),
        held_(graph.value_id_limit()) {}

  absl::Status Run() {
    const uint32_t first_new = graph_.node_id_limit();
    std::vector<std::pair<ValueId, ValueId>> replacements;
    std::vector<bool> replaced(first_new);
    for (const NodeId node : graph_.nodes()) {
      add_.emplace(graph_, node);
      Rewrite(node);
      for (int i = 0; add_->status().ok() && i < graph_.num_results(node); ++i) {
        const ValueId old = graph_.result(node, i);
        if (!held_[old.index].value) continue;
        replacements.emplace_back(old, Read(old, StridedView::Dense(shape(old))));
        Inherit(held_[old.index].value, old, first_new);
        Inherit(replacements.back().second, old, first_new);
        replaced[node.index] = true;
      }
      GO_RETURN_IF_ERROR(add_->status());
    }
    // A replacement may be an old value that is replaced in turn, and that one comes earlier.
    for (size_t i = replacements.size(); i-- > 0;)
      graph_.ReplaceUses(replacements[i].first, replacements[i].second);
    for (NodeId next = graph_.last(); next;) {
      const NodeId node = std::exchange(next, graph_.previous(next));
      const Op op = OpOf(graph_, node);
      const bool has_effect = op == Op::kOpaque || op == Op::kCheck;
      if (IsUnused(node) && (!has_effect || (node.index < first_new && replaced[node.index])))
        graph_.Erase(node);
    }
    return absl::OkStatus();
  }

 private:
  // A new value with the elements of an old one.
  struct Held {
    ValueId value;
    DimOrder order;
  };

  const Ints& shape(ValueId value) const { return graph_.type(value).shape; }
  bool IsMoved(ValueId value) const { return !chosen_.orders[value.index].empty(); }
  DimOrder OrderOf(ValueId value) const {
    return IsMoved(value) ? chosen_.orders[value.index] : RowMajorOrder(shape(value));
  }
  ValueId Add(Op op, Args args) { return (*add_)(op, std::move(args)); }

  bool IsUnused(NodeId node) const {
    for (int i = 0; i < graph_.num_results(node); ++i) {
      if (graph_.num_uses(graph_.result(node, i)) > 0) return false;
    }
    return true;
  }

  void Inherit(ValueId value, ValueId old, uint32_t first_new) {
    const NodeId node = value ? graph_.producer(value) : NodeId{};
    if (!node || node.index < first_new || !graph_.name(value).empty()) return;
    graph_.SetName(value, std::string(graph_.name(old)));
    graph_.SetOrigin(node, graph_.origin(graph_.producer(old)));
  }

  // By reshapes and permutes where they can say it, because the fuser stores through those.
  ValueId Viewed(ValueId value, const StridedView& view) {
    if (!value) return value;
    const Ints order = StorageOrder(view.strides);
    const StridedView sorted = view.Permuted(order);
    if (Product(view.shape) != graph_.type(value).numel() || !sorted.IsDense())
      return Add(Op::kAsStrided, {value, view.shape, view.strides, view.offset});
    const Ints& dense = view.IsDense() ? view.shape : sorted.shape;
    if (dense != shape(value)) value = Add(Op::kReshape, {value, dense});
    return view.IsDense() ? value : Add(Op::kPermute, {value, InversePermutation(order)});
  }

  // A view of an old value.
  ValueId Read(ValueId value, const StridedView& view) {
    const auto& [holder, order] = held_[value.index];
    const std::optional<StridedView> seen =
        holder ? Compose(view, LayoutInOrder(shape(value), order)).view : std::nullopt;
    return seen ? Viewed(holder, *seen) : Viewed(value, view);
  }

  ValueId ReadInOrder(ValueId value, const Ints& dims) {
    return Read(value, StridedView::Dense(shape(value)).Permuted(dims));
  }

  // So that it broadcasts to the result in the result's order. A 0-D tensor has rules of promotion
  // of its own, and stays one.
  ValueId ReadBeside(ValueId operand, ValueId result) {
    if (shape(operand).empty()) return operand;
    StridedView view =
        StridedView::Broadcast(shape(operand), shape(result)).Permuted(OrderOf(result));
    for (int dim = 0; dim < view.rank(); ++dim) {
      if (view.strides[dim] == 0) view.shape[dim] = 1;
    }
    return Read(operand, view);
  }

  void Rewrite(NodeId node) {
    using enum Reordering;
    const Reordering reordering = chosen_.reorderings[node.index];
    if (reordering == kNone) return;
    const Op op = OpOf(graph_, node);
    Args args = graph_.args(node);
    if (reordering == kView) return RewriteViews(node, *ViewsOf(op, Call(graph_, args)));
    if (reordering == kReduction) return RewriteReduction(node, std::move(args));
    if (reordering == kConvolution) return RewriteConvolution(node, std::move(args));
    const ValueId result = graph_.result(node);
    const DimOrder order = OrderOf(result);
    if (op == Op::kTake && RewritePlaneTake(node)) return;
    if (op == Op::kCheck && IsMoved(args[1].value())) {
      args[1] = ReadInOrder(args[1].value(), OrderOf(args[1].value()));
    } else if (!IsMoved(result)) {
      return;
    }
    if (reordering == kPadding) {
      held_[result.index] = {Padded(node, *ScatterTarget(op, Call(graph_, args))), order};
      return;
    }
    if (reordering == kCat) {
      std::vector<ValueId> pieces = args[0].values();
      for (ValueId& piece : pieces) piece = ReadInOrder(piece, order);
      const int dim = *WrapDim(args[1].integer(), graph_.type(result).rank());
      args = {std::move(pieces), std::ranges::find(order, dim) - order.begin()};
    } else if (op == Op::kTake || op == Op::kCheck) {
      Arg& shaped = args[op == Op::kTake ? 1 : 0];
      shaped = ReadInOrder(shaped.value(), order);
    } else {
      for (Arg& arg : args) {
        if (arg.is_value()) arg = ReadBeside(arg.value(), result);
      }
    }
    held_[result.index] = {Add(op, std::move(args)), order};
  }

  void RewriteViews(NodeId node, const std::vector<StridedView>& views) {
    const ValueId source = graph_.operand(node, 0);
    for (int i = 0; i < std::ssize(views); ++i) {
      const ValueId result = graph_.result(node, i);
      if (graph_.type(result).numel() == 0 || (!IsMoved(source) && !IsMoved(result))) continue;
      const DimOrder order = OrderOf(result);
      held_[result.index] = {Read(source, IsMoved(result) ? views[i].Permuted(order) : views[i]),
                             order};
    }
  }

  ValueId Padded(NodeId node, const StridedView& box) {
    const ValueId result = graph_.result(node);
    const auto& [dtype, whole] = graph_.type(result);
    const DimOrder order = OrderOf(result);
    const StridedView layout = LayoutInOrder(whole, order);
    const StridedView stored = layout.Permuted(order);
    const Arg fill = graph_.arg(graph_.producer(graph_.operand(node, 0)), 1);
    return Add(
        Op::kAsStridedScatter,
        {Add(Op::kFull, {stored.shape, fill, dtype}), ReadInOrder(graph_.operand(node, 1), order),
         box.Permuted(order).shape, stored.strides, layout.SourceIndex(box.offset)});
  }

  void RewriteReduction(NodeId node, Args args) {
    const ValueId operand = args[0].value();
    if (!IsMoved(operand)) return;
    const Op op = OpOf(graph_, node);
    const ReducedDims reduced = *ReducedDimsOf(op, Call(graph_, args));
    const DimOrder order = OrderOf(operand);
    Ints dims;
    DimOrder kept;
    for (int64_t i = 0; i < std::ssize(order); ++i) {
      const auto after = std::ranges::lower_bound(reduced.dims, order[i]);
      if (after != reduced.dims.end() && *after == order[i]) {
        dims.push_back(i);
      } else {
        kept.push_back(order[i] - (reduced.keep ? 0 : after - reduced.dims.begin()));
      }
    }
    args[0] = ReadInOrder(operand, order);
    args[graph_.op_def(node).FindParam("dim")] = std::move(dims);
    args[graph_.op_def(node).FindParam("keepdim")] = false;
    const ValueId first = Add(op, std::move(args));
    for (int i = 0; first && i < graph_.num_results(node); ++i)
      held_[graph_.result(node, i).index] = {graph_.result(graph_.producer(first), i), kept};
  }

  // In the form that PlaceConvolution() looks for.
  void RewriteConvolution(NodeId node, Args args) {
    const auto lies_last = [&](ValueId value) {
      return IsMoved(value) && OrderOf(value) == ChannelsLastOrder(shape(value));
    };
    const auto [input, weight, output] = TensorsOf(graph_, node);
    const bool images_last = channels_last_ || lies_last(input) || lies_last(output);
    const bool weight_last = channels_last_ || lies_last(weight);
    if (!images_last && !weight_last) return;
    const Ints dims = ChannelsLastDims(graph_.type(input).rank());
    const Op op = OpOf(graph_, node);
    const auto goes_last = [&](ValueId value, bool is_weight) {
      return (is_weight ? weight_last : images_last) && ChannelOrderMatters(shape(value));
    };
    for (const int i : {0, 1}) {
      if (!goes_last(args[i].value(), i == 1 && op != Op::kConvWeightGrad)) continue;
      args[i] = Add(Op::kPermute, {ReadInOrder(args[i].value(), dims), InversePermutation(dims)});
    }
    const ValueId result = graph_.result(node);
    const ValueId convolved = Add(op, std::move(args));
    held_[result.index] =
        goes_last(result, op == Op::kConvWeightGrad)
            ? Held{Add(Op::kPermute, {convolved, dims}), ChannelsLastOrder(shape(result))}
            : Held{convolved, RowMajorOrder(shape(result))};
  }

  // A plane need not be dense, as long as its elements lie evenly apart.
  bool RewritePlaneTake(NodeId node) {
    const ValueId source = graph_.operand(node, 0);
    const ValueId result = graph_.result(node);
    const std::optional<PlaneTake> take =
        IsMoved(source) ? AsPlaneTake(graph_, node) : std::nullopt;
    if (!take) return false;
    const StridedView layout = LayoutInOrder(shape(source), OrderOf(source));
    const std::optional<StridedView> plane = Compose({{take->plane_size}, {1}}, layout).view;
    const std::optional<StridedView> starts = Compose(take->starts, layout).view;
    if (!plane || !starts) return false;
    const DimOrder order = OrderOf(result);
    ValueId& index = indices_[{graph_.operand(node, 1), {layout.shape, layout.strides, order}}];
    if (!index) {
      const StridedView lattice =
          *Compose(StridedView::Broadcast(starts->shape, shape(result)).Permuted(order), *starts)
               .view;
      const ValueId range = Add(Op::kArange, {0, graph_.type(source).numel()});
      index = Add(Op::kAdd, {Viewed(range, lattice),
                             Add(Op::kMul, {ReadBeside(take->places, result), plane->strides[0]})});
    }
    held_[result.index] = {Add(Op::kTake, {ReadInOrder(source, OrderOf(source)), index}), order};
    return true;
  }

  Graph& graph_;
  const bool channels_last_;
  const DimOrders chosen_;
  std::vector<Held> held_;  // by old value
  std::optional<NodeWriter> add_;
  // By the old index, the source's layout and the result's order.
  std::map<std::pair<ValueId, std::vector<Ints>>, ValueId> indices_;
};

}  // namespace

absl::Status CarryMemoryOrders(Graph& graph, bool channels_last) {
  std::optional<DimOrders> chosen = ChooseDimOrders(graph, channels_last);
  return chosen ? OrderWriter(graph, *std::move(chosen), channels_last).Run() : absl::OkStatus();
}

}  // namespace graphopt
