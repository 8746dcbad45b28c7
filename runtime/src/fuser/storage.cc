// Decides between keeping a value in memory and computing it again wherever it is used.
#include <algorithm>
#include <utility>

#include "ir/internal/ops/attend.h"
#include "runtime/src/fuser/guesses.h"
#include "runtime/src/fuser/tasks.h"
#include "runtime/src/plan/convolutions.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

// These bound a kernel's size, and the depth to which its builder recurses.
constexpr size_t kMaxNodes = 64;
constexpr size_t kMaxLoads = 12;
// A value with several users is worth storing once it takes this many nodes.
constexpr size_t kCostlyNodes = 32;
constexpr int kMostRepeatedTakes = 3;

// What computing a value takes, as sorted sets.
struct Recipe {
  std::vector<ValueId> nodes;
  std::vector<ValueId> loads;
};

void Include(std::vector<ValueId>& set, const std::vector<ValueId>& more) {
  const auto middle = set.insert(set.end(), more.begin(), more.end());
  std::ranges::inplace_merge(set, middle);
  set.erase(std::ranges::unique(set).begin(), set.end());
}

class Chooser {
 public:
  Chooser(const Graph& graph, const std::vector<bool>& forced, bool long_rows)
      : graph_(graph),
        long_rows_(long_rows),
        forced_(forced),
        stored_(forced),
        recomputed_(forced.size()),
        from_rows_(forced.size()),
        funnels_(forced.size()),
        recipes_(graph.value_id_limit()) {}

  Storage Run(const Interface& interface, ValueId first_failed) {
    if (first_failed) stored_[first_failed.index] = true;
    for (const Input& input : graph_.inputs()) {
      if (input.value) stored_[input.value.index] = true;
    }
    for (const Interface::Result& result : interface.results) stored_[result.value.index] = true;
    const std::vector<NodeId> nodes = graph_.nodes();
    for (const NodeId node : nodes) MarkRequired(node);
    FindFunnels(nodes);
    for (const NodeId node : nodes) {
      for (int i = 0; IsInlined(node) && i < graph_.num_results(node); ++i)
        Weigh(node, graph_.result(node, i));
    }
    return {std::move(stored_), std::move(recomputed_), forced_, long_rows_};
  }

 private:
  // A take is pointwise in its index.
  bool Computes(NodeId node) const {
    return graph_.op_def(node).pointwise || OpOf(graph_, node) == Op::kTake;
  }

  bool IsInlined(NodeId node) const {
    const Op op = OpOf(graph_, node);
    return Computes(node) || IsView(op) || op == Op::kFull || op == Op::kArange;
  }

  // An extreme that only feeds another of its kind is taken in the same sweep.
  bool IsFirstStage(NodeId node) const {
    const Op op = OpOf(graph_, node);
    const ValueId value = graph_.result(node);
    if ((op != Op::kAmax && op != Op::kAmin) || graph_.num_uses(value) != 1) return false;
    const NodeId user = graph_.user(graph_.first_use(value));
    return user && OpOf(graph_, user) == op;
  }

  // A cat that only feeds another is written straight into that.
  bool IsInnerJoin(NodeId node) const {
    if (OpOf(graph_, node) != Op::kCat || graph_.num_uses(graph_.result(node)) != 1) return false;
    const NodeId user = graph_.user(graph_.first_use(graph_.result(node)));
    return user && OpOf(graph_, user) == Op::kCat;
  }

  void MarkRequired(NodeId node) {
    if (IsConvolution(OpOf(graph_, node))) {
      for (const ValueId value : PlaceConvolution(graph_, node).stored) stored_[value.index] = true;
      return;
    }
    if (IsInlined(node) || IsFirstStage(node) || IsInnerJoin(node)) {
      if (OpOf(graph_, node) == Op::kTake) stored_[graph_.operand(node, 0).index] = true;
      return;
    }
    for (int i = 0; i < graph_.num_results(node); ++i) stored_[graph_.result(node, i).index] = true;
    const Op op = OpOf(graph_, node);
    const Args args = IsGemm(op) ? graph_.args(node) : Args{};
    const ScaleKind scales = IsGemm(op) ? ScaleKindOf(op, Call(graph_, args)) : ScaleKind::kNone;
    // A put's first operand is computed straight into its result.
    for (int i = op == Op::kPut ? 1 : 0;
         (HasOwnStep(op) || op == Op::kOpaque) && i < graph_.num_operands(node); ++i) {
      // These are computed straight into the layout that the step reads.
      if (scales == ScaleKind::kBlockwise && (i == 2 || i == 3)) continue;
      // Libraries read a product's matrices and MX scales, and all of attention's operands,
      // through their views. All else is read densely.
      const ValueId operand = graph_.operand(node, i);
      const bool viewed = IsAttention(op) || (IsGemm(op) && i < (scales == ScaleKind::kMx ? 4 : 2));
      const bool is_mask =
          IsAttention(op) && operand == graph_.value_arg(node, AttendArgs(op).mask);
      stored_[(viewed ? BehindViews(operand, is_mask) : operand).index] = true;
    }
  }

  // Whether several users read a chain of views that no strides can express, as a projection's two
  // gradients read heads that were computed head by head. FP8 needs a layout for each anyway.
  bool IsSharedReordering(ValueId value) const {
    if (graph_.num_uses(value) < 2 || SizeBytes(graph_.type(value).dtype) == 1) return false;
    std::optional<StridedView> layout = StridedView::Dense(graph_.type(value).shape);
    while (layout && IsUnstoredView(value) && graph_.num_results(graph_.producer(value)) == 1) {
      layout = Compose(*layout, *ViewOf(graph_, value)).view;
      value = graph_.operand(graph_.producer(value), 0);
    }
    return !layout;
  }

  bool IsUnstoredView(ValueId value) const {
    return !stored_[value.index] && IsView(OpOf(graph_, graph_.producer(value)));
  }

  // What to store for a step that reads `value` through its views. With `only_part`, that is not
  // the whole of a computed value of which the step reads a slice.
  ValueId BehindViews(ValueId value, bool only_part) const {
    ValueId smallest = value;
    while (IsUnstoredView(value) && !IsSharedReordering(value)) {
      value = graph_.operand(graph_.producer(value), 0);
      if (graph_.type(value).numel() <= graph_.type(smallest).numel()) smallest = value;
    }
    return only_part && !stored_[value.index] ? smallest : value;
  }

  // Finds the values whose uses all meet again in one later value, by way of pointwise ops and
  // reshapes. Whatever computes that value computes them only once.
  void FindFunnels(const std::vector<NodeId>& nodes) {
    std::vector<size_t> position(funnels_.size());
    const auto meeting = [&](ValueId a, ValueId b) {
      for (size_t steps = 0; a && b && a != b && steps < kMaxNodes; ++steps) {
        ValueId& earlier = position[a.index] < position[b.index] ? a : b;
        earlier = funnels_[earlier.index];
      }
      return a == b ? a : ValueId{};
    };
    for (size_t i = nodes.size(); i-- > 0;) {
      if (graph_.num_results(nodes[i]) != 1) continue;
      const ValueId value = graph_.result(nodes[i]);
      position[value.index] = i;
      ValueId& funnel = funnels_[value.index];
      for (UseId use = graph_.first_use(value); use && !stored_[value.index];
           use = graph_.next_use(use)) {
        const NodeId user = graph_.user(use);
        const bool passes =
            user && (graph_.op_def(user).pointwise || OpOf(graph_, user) == Op::kReshape);
        const ValueId next = passes ? graph_.result(user) : ValueId{};
        funnel = use == graph_.first_use(value) ? next : meeting(funnel, next);
        if (!funnel) break;
      }
    }
  }

  // Or a value of the same size that is computed from one.
  bool IsRowReduction(ValueId value) const {
    if (from_rows_[value.index]) return true;
    const NodeId node = graph_.producer(value);
    if (!node || !IsReduction(OpOf(graph_, node))) return false;
    const Args args = graph_.args(node);
    const Call call(graph_, args);
    const Ints dims = ReducedDimsOf(OpOf(graph_, node), call)->dims;
    if (long_rows_ && graph_.type(value).numel() > 0) {
      const TensorType& type = call.type(0);
      int64_t run = 1;
      for (int dim = type.rank() - 1; std::ranges::count(dims, dim) > 0; --dim)
        run *= type.shape[dim];
      const int64_t rows = graph_.type(value).numel();
      if (IsReusableLongRow(rows, type.numel() / rows, run)) return true;
    }
    return !dims.empty() && dims[0] + std::ssize(dims) == call.type(0).rank() &&
           call.type(0).numel() <= kMaxReusedRow * graph_.type(value).numel();
  }

  // A small value would otherwise be computed again for every element that it is broadcast to, if
  // those are more than two. Not so one that comes from a row's reductions, which a row kernel
  // computes once a row.
  bool IsWorthStoringForBroadcast(ValueId value) const {
    const Recipe& recipe = recipes_[value.index];
    const auto computes = [&](ValueId part) {
      const NodeId node = graph_.producer(part);
      return Computes(node) && OpOf(graph_, node) != Op::kCast;
    };
    return graph_.type(value).numel() > 1 && std::ranges::count_if(recipe.nodes, computes) > 1 &&
           std::ranges::none_of(recipe.loads, [&](ValueId load) { return IsRowReduction(load); });
  }

  // The value's only operand, if that takes less room, or no more and serves other users too.
  ValueId BetterToStore(NodeId node, ValueId value) const {
    if (graph_.num_operands(node) != 1) return {};
    const ValueId source = graph_.operand(node, 0);
    const NodeId producer = graph_.producer(source);
    if (stored_[source.index] || !(Computes(producer) || OpOf(graph_, producer) == Op::kReshape))
      return {};
    const int64_t saved = graph_.type(value).size_bytes() - graph_.type(source).size_bytes();
    return saved > 0 || (saved == 0 && graph_.num_uses(source) > 1) ? source : ValueId{};
  }

  void Weigh(NodeId node, ValueId value) {
    const TensorType& type = graph_.type(value);
    Recipe& recipe = recipes_[value.index] = {{value}, {}};
    const ValueId guess = GuessOf(graph_, node);
    for (int i = 0; i < graph_.num_operands(node); ++i) {
      const ValueId operand = graph_.operand(node, i);
      if (guess && operand != guess) continue;
      if (graph_.type(operand).numel() * 2 < type.numel() && IsWorthStoringForBroadcast(operand))
        stored_[operand.index] = true;
      if (stored_[operand.index] && !recomputed_[operand.index]) {
        Include(recipe.loads, {operand});
      } else {
        Include(recipe.nodes, recipes_[operand.index].nodes);
        Include(recipe.loads, recipes_[operand.index].loads);
      }
    }
    from_rows_[value.index] =
        long_rows_ && std::ranges::any_of(recipe.loads, [&](ValueId load) {
          return graph_.type(load).numel() == type.numel() && IsRowReduction(load);
        });
    int64_t bytes_loaded = 0;
    for (const ValueId load : recipe.loads) bytes_loaded += graph_.type(load).size_bytes();
    // Storing costs a write and a read. If all users land in one kernel, it is dropped again.
    const auto takes = [&](ValueId part) {
      return OpOf(graph_, graph_.producer(part)) == Op::kTake;
    };
    const bool costly = std::ranges::count_if(recipe.nodes, takes) > kMostRepeatedTakes ||
                        bytes_loaded / 5 * 2 > type.size_bytes() ||
                        recipe.nodes.size() > kCostlyNodes;
    const bool reused =
        graph_.num_uses(value) > 1 && !funnels_[value.index] && type.numel() > 1 && Computes(node);
    const bool too_big = recipe.nodes.size() > kMaxNodes || recipe.loads.size() > kMaxLoads;
    if (const ValueId source = reused && costly ? BetterToStore(node, value) : ValueId{}) {
      stored_[source.index] = true;
      return Weigh(node, value);
    }
    if ((reused && costly) || too_big) stored_[value.index] = true;
    recomputed_[value.index] = type.numel() == 1 && !too_big && !forced_[value.index];
    if (stored_[value.index] && !recomputed_[value.index]) recipe = {};
  }

  const Graph& graph_;
  bool long_rows_;
  const std::vector<bool>& forced_;
  std::vector<bool> stored_;
  std::vector<bool> recomputed_;
  std::vector<bool> from_rows_;
  std::vector<ValueId> funnels_;
  std::vector<Recipe> recipes_;
};

}  // namespace

Storage ChooseStorage(const Job& job, const std::vector<bool>& forced, bool long_rows) {
  return Chooser(job.graph, forced, long_rows).Run(job.interface, job.checks.first_failed);
}

}  // namespace graphopt
