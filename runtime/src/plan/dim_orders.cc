#include "runtime/src/plan/dim_orders.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "runtime/src/fuser/joins.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

// Two values that a kernel goes through together, and that so should lie alike.
struct Tie {
  ValueId outer;
  ValueId source;
  Ints along;                            // by dim of `outer`: the source's dim that it runs along
  std::optional<StridedView> view = {};  // if `outer` is one of the source
  bool convolves = false;
};

constexpr int64_t kNoDim = -1;

DimOrder WithoutOnes(const Ints& shape, Ints dims) {
  const auto ones = std::ranges::remove_if(dims, [&](int64_t dim) { return shape[dim] == 1; });
  dims.erase(ones.begin(), ones.end());
  return dims;
}

Ints DimsAlong(const StridedView& view, const Ints& source) {
  const Ints steps = StridedView::Dense(source).strides;
  Ints along(view.rank(), kNoDim);
  for (const int64_t dim : RowMajorOrder(view.shape)) {
    for (int i = static_cast<int>(source.size()) - 1; i >= 0 && steps[i] <= view.strides[dim]; --i)
      along[dim] = source[i] > 1 ? i : along[dim];
  }
  return along;
}

// Sorts the dims by their places. One that has none goes just before its inner neighbour.
DimOrder InOrderOfPlaces(const Ints& shape, Ints places) {
  DimOrder order = RowMajorOrder(shape);
  int64_t inner = INT64_MAX;
  for (size_t i = order.size(); i-- > 0;) {
    int64_t& place = places[order[i]];
    inner = place = place == kNoDim ? inner : place;
  }
  std::ranges::sort(order, {}, [&](int64_t dim) { return std::pair(places[dim], dim); });
  return order;
}

bool Broadcasts(const StridedView& view) {
  return std::ranges::any_of(RowMajorOrder(view.shape),
                             [&](int64_t dim) { return view.strides[dim] == 0; });
}

bool Transposes(const StridedView& view) {
  return !std::ranges::is_sorted(WithoutOnes(view.shape, StorageOrder(view.strides))) &&
         !view.MayOverlap();
}

class OrderChooser {
 public:
  OrderChooser(const Graph& graph, bool channels_last)
      : graph_(graph),
        channels_last_(channels_last),
        chosen_{std::vector<DimOrder>(graph.value_id_limit()),
                std::vector<Reordering>(graph.node_id_limit())} {}

  std::optional<DimOrders> Run() {
    if (!Classify()) return std::nullopt;
    needs_.resize(graph_.value_id_limit());
    for (NodeId node = graph_.first(); node; node = graph_.next(node)) AddTies(node);
    for (const Output& output : graph_.outputs()) {
      if (output.arg.is_value()) needs_[output.arg.value().index].row_major = true;
    }
    for (const WriteBack& write : graph_.write_backs()) needs_[write.value.index].row_major = true;

    bool any = false;
    for (const Tie& tie : ties_) {
      if (!tie.convolves || !channels_last_) continue;
      any = true;
      for (const ValueId images : {tie.outer, tie.source}) {
        if (Move(images, ChannelsLastOrder(shape(images)))) Spread(images);
      }
    }
    for (const Tie& tie : ties_) {
      if (!tie.view || !Transposes(*tie.view)) continue;
      any = (CostOf(tie) > 0 && Follow(tie, tie.outer) && Spread(tie.outer)) || any;
      any = (CostOf(tie) > 0 && Follow(tie, tie.source) && Spread(tie.source)) || any;
    }
    return any ? std::optional(std::move(chosen_)) : std::nullopt;
  }

 private:
  struct Needs {
    std::vector<int> ties;
    bool row_major = false;
    bool is_weight = false;
    int convolutions = 0;  // that have it as their images
    bool tried = false;
  };

  const Ints& shape(ValueId value) const { return graph_.type(value).shape; }
  int64_t numel(ValueId value) const { return graph_.type(value).numel(); }
  Reordering ReorderingOf(NodeId node) const {
    return node ? chosen_.reorderings[node.index] : Reordering::kNone;
  }
  DimOrder OrderOf(ValueId value) const {
    const DimOrder& order = chosen_.orders[value.index];
    return order.empty() ? RowMajorOrder(shape(value)) : order;
  }

  // A product reads its operands through their views, so that these transpose nothing.
  bool OnlyFeedsProducts(NodeId view) const {
    for (int i = 0; i < graph_.num_results(view); ++i) {
      for (UseId use = graph_.first_use(graph_.result(view, i)); use; use = graph_.next_use(use)) {
        const NodeId user = graph_.user(use);
        if (!user || ReorderingOf(user) != Reordering::kNone) return false;
        if (const Op op = OpOf(graph_, user); !IsGemm(op) && !IsView(op)) return false;
      }
    }
    return true;
  }

  Reordering Classified(NodeId node) const {
    using enum Reordering;
    const Op op = OpOf(graph_, node);
    if (graph_.num_results(node) == 0 || numel(graph_.result(node)) == 0) return kNone;
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      if (numel(graph_.operand(node, i)) == 0) return kNone;
    }
    if (IsView(op)) return OnlyFeedsProducts(node) ? kNone : kView;
    if (graph_.op_def(node).pointwise || op == Op::kTake || op == Op::kCheck) return kPointwise;
    if (IsConvolution(op)) return kConvolution;
    const ValueId result = graph_.result(node);
    if (IsReduction(op)) return numel(result) < numel(graph_.operand(node, 0)) ? kReduction : kNone;
    if (op == Op::kCat) return graph_.num_operands(node) > 1 ? kCat : kNone;
    if (op != Op::kSliceScatter && op != Op::kAsStridedScatter) return kNone;
    const std::optional<std::vector<Piece>> pieces = PiecesOf(graph_, node);
    return pieces && graph_.type(graph_.operand(node, 1)) ==
                         TensorType{graph_.type(result).dtype, pieces->front().place.shape}
               ? kPadding
               : kNone;
  }

  std::vector<StridedView> ViewsOfNode(NodeId node) const {
    const Args args = graph_.args(node);
    return *ViewsOf(OpOf(graph_, node), Call(graph_, args));
  }

  // Says whether any view transposes.
  bool Classify() {
    bool transposes = false;
    for (NodeId node = graph_.last(); node; node = graph_.previous(node)) {
      chosen_.reorderings[node.index] = Classified(node);
      transposes = transposes ||
                   (channels_last_ && ReorderingOf(node) == Reordering::kConvolution) ||
                   (ReorderingOf(node) == Reordering::kView &&
                    std::ranges::any_of(ViewsOfNode(node), Transposes));
    }
    return transposes;
  }

  // What is made from positions alone costs the same in any order.
  void Add(Tie tie) {
    const NodeId maker = graph_.producer(tie.source);
    if (maker && (OpOf(graph_, maker) == Op::kFull || OpOf(graph_, maker) == Op::kArange)) return;
    for (const ValueId value : {tie.outer, tie.source})
      needs_[value.index].ties.push_back(static_cast<int>(ties_.size()));
    ties_.push_back(std::move(tie));
  }

  void TieDimByDim(ValueId outer, ValueId source, bool convolves = false) {
    Ints along(shape(outer).size());
    std::iota(along.begin(), along.end(), 0);
    Add({outer, source, std::move(along), {}, convolves});
  }

  // An operand that is broadcast is small, and so is read as it lies.
  void TieElementwise(ValueId result, ValueId operand) {
    if (numel(operand) != numel(result)) return;
    Add({result, operand,
         DimsAlong(StridedView::Broadcast(shape(operand), shape(result)), shape(operand))});
  }

  void TieTake(NodeId node) {
    const ValueId result = graph_.result(node);
    const ValueId source = graph_.operand(node, 0);
    TieElementwise(result, graph_.operand(node, 1));
    const std::optional<PlaneTake> take = AsPlaneTake(graph_, node);
    if (!take) {
      needs_[source.index].row_major = true;
      // It is taken to gather whole rows, whose neighbours would be far apart in any other order.
      constexpr int64_t kLeastRow = 16;
      const auto row = [&](ValueId value) {
        return shape(value).empty() ? 1 : shape(value).back();
      };
      if (row(result) == row(source) && row(result) >= kLeastRow)
        needs_[result.index].row_major = true;
      return;
    }
    // Each dim that stays within a plane counts as running along the last of the source.
    const StridedView starts =
        *Compose(StridedView::Broadcast(take->starts.shape, shape(result)), take->starts).view;
    Ints along = DimsAlong(starts, shape(source));
    const DimOrder dims = RowMajorOrder(shape(source));
    if (!dims.empty()) std::ranges::replace(along, kNoDim, dims.back());
    Add({result, source, std::move(along)});
  }

  void TieReduction(NodeId node) {
    const Args args = graph_.args(node);
    const ReducedDims reduced = *ReducedDimsOf(OpOf(graph_, node), Call(graph_, args));
    Ints along(shape(args[0].value()).size(), kNoDim);
    for (int64_t dim = 0, kept = 0; dim < std::ssize(along); ++dim) {
      if (std::ranges::count(reduced.dims, dim) == 0) along[dim] = reduced.keep ? dim : kept++;
    }
    for (int i = 0; i < graph_.num_results(node); ++i)
      Add({args[0].value(), graph_.result(node, i), along});
  }

  void AddTies(NodeId node) {
    using enum Reordering;
    const Reordering reordering = ReorderingOf(node);
    const Op op = OpOf(graph_, node);
    if (reordering == kReduction) return TieReduction(node);
    if (reordering == kPadding) return TieDimByDim(graph_.result(node), graph_.operand(node, 1));
    if (reordering == kPointwise && op == Op::kTake) return TieTake(node);
    if (reordering == kConvolution) {
      const auto [input, weight, output] = TensorsOf(graph_, node);
      needs_[weight.index].is_weight = true;
      for (const ValueId images : {input, output}) ++needs_[images.index].convolutions;
      return TieDimByDim(output, input, true);
    }
    if (reordering == kView) {
      const ValueId source = graph_.operand(node, 0);
      for (int i = 0; const StridedView& view : ViewsOfNode(node)) {
        const ValueId result = graph_.result(node, i++);
        if (numel(result) > 0 && !Broadcasts(view))
          Add({result, source, DimsAlong(view, shape(source)), view});
      }
      return;
    }
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      const ValueId operand = graph_.operand(node, i);
      if (reordering == kNone) {
        needs_[operand.index].row_major = true;
      } else if (reordering == kCat) {
        TieDimByDim(graph_.result(node), operand);
      } else if (op != Op::kCheck || i == 0) {
        TieElementwise(graph_.result(node), operand);
      }
    }
  }

  // The order that goes with the source's, unless no strides can show the view of it.
  std::optional<DimOrder> OuterOrder(const Tie& tie, const DimOrder& source) const {
    if (tie.view) {
      const std::optional<StridedView> seen =
          Compose(*tie.view, LayoutInOrder(shape(tie.source), source)).view;
      if (!seen) return std::nullopt;
      return WithoutOnes(seen->shape, StorageOrder(seen->strides));
    }
    Ints places = tie.along;
    for (int64_t& place : places) {
      const auto found = std::ranges::find(source, place);
      place = found == source.end() ? kNoDim : found - source.begin();
    }
    return InOrderOfPlaces(shape(tie.outer), std::move(places));
  }

  // Where several dims run along one, as those of a window do, the innermost decides.
  DimOrder SourceOrder(const Tie& tie, const DimOrder& outer) const {
    Ints places(shape(tie.source).size(), kNoDim);
    for (int64_t i = 0; i < std::ssize(outer); ++i) {
      if (tie.along[outer[i]] != kNoDim) places[tie.along[outer[i]]] = i;
    }
    return InOrderOfPlaces(shape(tie.source), std::move(places));
  }

  bool Agree(const Tie& tie, const DimOrder& outer, const DimOrder& source) const {
    const std::optional<DimOrder> wanted = OuterOrder(tie, source);
    if (!wanted || *wanted == outer) return wanted.has_value();
    // A source with too few dims agrees with any order, though the view may transpose it.
    if (tie.view && !tie.view->MayOverlap() && (tie.view->IsDense() || source.size() < 2))
      return false;
    return SourceOrder(tie, outer) == source;
  }

  // Costs are counts of transposed elements.
  int64_t CostOf(const Tie& tie) const {
    return tie.convolves || Agree(tie, OrderOf(tie.outer), OrderOf(tie.source))
               ? 0
               : std::min(numel(tie.outer), numel(tie.source));
  }

  // The libraries' fast kernels take channels last, and transpose other images themselves.
  int64_t CostOf(ValueId value) const {
    const Needs& needs = needs_[value.index];
    const bool moved = !chosen_.orders[value.index].empty();
    const bool convolved = needs.is_weight || needs.convolutions > 0;
    const bool unfit = convolved && OrderOf(value) != ChannelsLastOrder(shape(value));
    return numel(value) * ((moved && (needs.row_major || unfit)) + unfit * needs.convolutions);
  }

  int64_t CostOf(const std::vector<ValueId>& values) const {
    std::set<int> ties;
    int64_t cost = 0;
    for (const ValueId value : values) {
      cost += CostOf(value);
      ties.insert(needs_[value.index].ties.begin(), needs_[value.index].ties.end());
    }
    for (const int tie : ties) cost += CostOf(ties_[tie]);
    return cost;
  }

  // Gives one end of the tie the order that the other asks for, if it can take a new one.
  bool Follow(const Tie& tie, ValueId value) {
    if (needs_[value.index].tried) return false;
    const bool is_outer = value == tie.outer;
    const ValueId leader = is_outer ? tie.source : tie.outer;
    const DimOrder given = OrderOf(leader);
    std::optional<DimOrder> order;
    if (tie.convolves) {
      if (given == ChannelsLastOrder(shape(leader))) order = ChannelsLastOrder(shape(value));
    } else if (is_outer) {
      order = OuterOrder(tie, given);
    } else if (DimOrder source = SourceOrder(tie, given); Agree(tie, given, source)) {
      order = std::move(source);
    }
    return order && Move(value, *std::move(order));
  }

  bool Move(ValueId value, DimOrder order) {
    const Reordering maker = ReorderingOf(graph_.producer(value));
    if (needs_[value.index].tried || std::ranges::is_sorted(order) || maker == Reordering::kNone ||
        (maker == Reordering::kConvolution && order != ChannelsLastOrder(shape(value)))) {
      return false;
    }
    chosen_.orders[value.index] = std::move(order);
    return needs_[value.index].tried = true;
  }

  // No value is tried twice.
  bool Spread(ValueId first) {
    std::vector<ValueId> reached = {first};
    for (size_t i = 0; i < reached.size(); ++i) {
      for (const int number : needs_[reached[i].index].ties) {
        const Tie& tie = ties_[number];
        const ValueId other = tie.outer == reached[i] ? tie.source : tie.outer;
        if (Follow(tie, other)) reached.push_back(other);
      }
    }
    const int64_t cost = CostOf(reached);
    std::vector<DimOrder> orders(reached.size());
    const auto exchange = [&] {
      for (size_t i = 0; i < reached.size(); ++i) orders[i].swap(chosen_.orders[reached[i].index]);
    };
    exchange();
    if (cost >= CostOf(reached)) return false;
    exchange();
    return true;
  }

  const Graph& graph_;
  const bool channels_last_;
  DimOrders chosen_;
  std::vector<Tie> ties_;
  std::vector<Needs> needs_;  // by value
};

}  // namespace

DimOrder RowMajorOrder(const Ints& shape) {
  Ints dims(shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  return WithoutOnes(shape, std::move(dims));
}

DimOrder ChannelsLastOrder(const Ints& shape) {
  return WithoutOnes(shape, ChannelsLastDims(static_cast<int>(shape.size())));
}

StridedView LayoutInOrder(const Ints& shape, const DimOrder& order) {
  StridedView layout{shape, Ints(shape.size())};
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;)
    layout.strides[order[i]] = std::exchange(stride, stride * shape[order[i]]);
  return layout;
}

// The index is a view of a range that steps by whole planes, plus places clamped to a plane.
std::optional<PlaneTake> AsPlaneTake(const Graph& graph, NodeId node) {
  const auto made_by = [&](ValueId value, Op op) {
    const NodeId maker = graph.producer(value);
    return maker && OpOf(graph, maker) == op && graph.type(value).dtype == DType::kI64 ? maker
                                                                                       : NodeId{};
  };
  const TensorType& source = graph.type(graph.operand(node, 0));
  const NodeId sum = made_by(graph.operand(node, 1), Op::kAdd);
  for (int side = 0; sum && graph.num_operands(sum) == 2 && side < 2; ++side) {
    const ValueId lattice = graph.operand(sum, side);
    const ValueId places = graph.operand(sum, 1 - side);
    const NodeId clamp = made_by(places, Op::kClamp);
    const std::optional<StridedView> starts = ViewOf(graph, lattice);
    if (!clamp || !starts || graph.arg(clamp, 1) != 0) continue;
    const NodeId range = made_by(graph.operand(graph.producer(lattice), 0), Op::kArange);
    const Arg last = graph.arg(clamp, 2);
    if (!range || graph.arg(range, 0) != 0 || graph.arg(range, 2) != 1 ||
        last.kind() != Arg::Kind::kInt) {
      continue;
    }
    int64_t plane = 1;
    for (int dim = source.rank(); dim-- > 0 && plane <= last.integer();) plane *= source.shape[dim];
    const auto is_whole = [&](int64_t step) { return step % plane == 0; };
    if (plane - 1 == last.integer() && is_whole(starts->offset) &&
        std::ranges::all_of(starts->strides, is_whole) && starts->FitsIn(source.numel())) {
      return PlaneTake{*starts, places, plane};
    }
  }
  return std::nullopt;
}

std::optional<DimOrders> ChooseDimOrders(const Graph& graph, bool channels_last) {
  return OrderChooser(graph, channels_last).Run();
}

}  // namespace graphopt
