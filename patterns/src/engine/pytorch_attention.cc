// A mask such as the dtype's least value absorbs the scores that it is added to. If it does so in a
// whole row, the softmax is even among the row's greatest entries, and autograd still passes its
// gradient on to the scores. A fused kernel saves the log of the row's sum, which is absorbed too,
// and so gives gradients that are too large by the number of those entries.
//
// So the row's maximum is taken off the mask, and its query is made zero by subtracting a detached
// copy. That leaves the values, and all gradients but the keys', as they were. The keys get theirs
// through a term that is zero. If such rows weigh all keys alike, they need no kernel at all.
#include "patterns/src/engine/pytorch_attention.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/lineage.h"
#include "ir/internal/core/node_writer.h"
#include "ir/internal/formats/pt2_convention.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/draws.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/internal/driver.h"

namespace graphopt {
namespace {

bool TakesGradient(const Graph& graph, const Input& input) {
  return input.value && IsFloat(graph.type(input.value).dtype) &&
         (input.kind == Input::Kind::kUser ||
          (input.kind == Input::Kind::kParameter && !IsFrozen(graph)));
}

bool PassesGradient(const Graph& graph, ValueId value) {
  std::set<ValueId> seen;
  for (std::vector pending = {value}; !pending.empty();) {
    const ValueId next = pending.back();
    pending.pop_back();
    if (!IsFloat(graph.type(next).dtype) || !seen.insert(next).second) continue;
    const NodeId node = graph.producer(next);
    if (!node && TakesGradient(graph, *graph.input(next))) return true;
    for (int i = 0; node && i < graph.num_operands(node); ++i)
      pending.push_back(graph.operand(node, i));
  }
  return false;
}

class AttentionFitter {
 public:
  AttentionFitter(Graph& graph, NodeId node, bool has_gradients)
      : graph_(graph), node_(node), has_gradients_(has_gradients) {}

  absl::Status Run() {
    const NodeId marker = graph_.producer(args_[kQuery].value());
    const bool absorbs = marker && graph_.op(marker) == AbsorbedOp() &&
                         graph_.arg(marker, 1) == args_[kMask] && !args_[kScale].is_none();
    if (!narrows_ && !repeats_ && !(absorbs && has_gradients_)) return absl::OkStatus();

    const ValueId top =
        IsFloat(mask_.dtype) ? add_(Op::kAmax, {Stopped(args_[kMask]), Ints{3}, true}) : ValueId{};
    const Arg rows = absorbs ? graph_.arg(marker, 2) : Arg();
    // A mask of which nothing is known may also lift the keys that count, by as much.
    const ValueId depth = rows == "any" ? add_(Op::kNeg, {add_(Op::kAbs, {top})}) : top;
    if (absorbs || narrows_) Shift(top, depth, narrows_);
    if (absorbs) args_[kQuery] = graph_.operand(marker, 0);
    const ValueId out = !absorbs || rows == "unscored"
                            ? Fused()
                            : WithAbsorbedRows(add_(Op::kLt, {depth, AbsorbingNumber(mask_.dtype)}),
                                               rows == "alike");
    GO_RETURN_IF_ERROR(add_.status());
    const Origin origin = graph_.origin(node_);
    for (NodeId made = before_ ? graph_.next(before_) : graph_.first(); made != node_;
         made = graph_.next(made))
      graph_.SetOrigin(made, origin);
    Lineage* lineage = EditLineage(graph_);
    if (lineage != nullptr) lineage->cause = lineage->ChangeOf(node_);
    graph_.ReplaceUses(graph_.result(node_), out);
    if (lineage != nullptr) lineage->cause = Change::kRequired;
    graph_.Erase(node_);
    return absl::OkStatus();
  }

 private:
  enum : uint8_t { kQuery, kKey, kValue, kMask, kDropout, kCausal, kScale, kGrouped };

  ValueId Stopped(const Arg& tensor) { return add_(StopGradientOp(), {tensor}); }
  // Zero, with the tensor's gradient.
  ValueId OnlyGradient(const Arg& tensor) { return add_(Op::kSub, {tensor, Stopped(tensor)}); }
  ValueId Transposed(const Arg& tensor) { return add_(Op::kPermute, {tensor, Ints{0, 1, 3, 2}}); }

  // A mask that is to be rounded loses least if the entries that count are near zero.
  void Shift(ValueId top, ValueId depth, bool every_row) {
    const double largest = Info(mask_.dtype).max_finite;
    ValueId shift = add_(Op::kClamp, {top, -largest, largest});
    if (!every_row) shift = add_(Op::kWhere, {add_(Op::kLt, {depth, kFarFromZero}), shift, 0.0});
    args_[kMask] = add_(Op::kSub, {args_[kMask], shift});
  }

  ValueId Fused() {
    if (narrows_) args_[kMask] = add_(Op::kCast, {args_[kMask], query_.dtype});
    if (repeats_) RepeatHeads();
    return add_(FormWithoutDraws(graph_.op(node_)), args_);
  }

  // `absorbed` marks those rows.
  ValueId WithAbsorbedRows(ValueId absorbed, bool are_alike) {
    const bool is_per_key = mask_.shape[2] == 1 && mask_.shape[1] == 1;
    const bool is_linear = (are_alike || is_per_key) && args_[kDropout].number() == 0;
    if (has_gradients_ && is_linear && !is_per_key && !PassesGradient(graph_, own_mask_)) {
      const ValueId mean = add_(Op::kMean, {args_[kValue], Ints{2}, true});
      const ValueId own = add_(Op::kAdd, {ScoresTerm(args_[kQuery].value(), false), mean});
      // They see one key, so that a kernel can skip the others.
      const ValueId is_first = add_(Op::kEq, {add_(Op::kArange, {0, mask_.shape[3], 1}), 0});
      const ValueId zero = add_(Op::kFull, {Ints(0, 0), 0.0, mask_.dtype});
      args_[kMask] =
          add_(Op::kWhere, {absorbed, add_(Op::kWhere, {is_first, zero, -HUGE_VAL}), args_[kMask]});
      return add_(Op::kWhere, {absorbed, Ungrouped(own), Fused()});
    }
    const ValueId parked = add_(Op::kWhere, {absorbed, Stopped(args_[kQuery]), 0.0});
    args_[kQuery] = add_(Op::kSub, {args_[kQuery], parked});
    if (!has_gradients_) return Fused();
    if (is_linear) {
      const ValueId term = Ungrouped(ScoresTerm(parked, is_per_key));
      return add_(Op::kAdd, {Fused(), term});
    }
    Widen(parked);
    return add_(Op::kSlice, {Fused(), 3, 0, value_.shape[3], 1});
  }

  // Zero, with the gradient that passes through the scores of rows which all have one set of
  // weights. Attention is linear in those scores, and so takes two products by a small matrix. The
  // rows of the heads that share keys are joined.
  ValueId ScoresTerm(ValueId query, bool is_per_key) {
    // The sums over all keys and queries would overflow f16.
    const DType dtype = query_.dtype == DType::kF16 ? DType::kF32 : query_.dtype;
    const auto as = [&](ValueId tensor, DType wanted) {
      return dtype == query_.dtype ? tensor : add_(Op::kCast, {tensor, wanted});
    };
    const ValueId values = as(Stopped(args_[kValue]), dtype);
    ValueId weights;
    if (is_per_key) {
      const ValueId mask =
          add_(Op::kExpand, {Stopped(args_[kMask]), Ints{mask_.shape[0], 1, 1, key_.shape[2]}});
      const ValueId softmax = add_(graph_.ops().Find("_safe_softmax"), {mask, 3});
      weights = Transposed(add_(Op::kCast, {softmax, dtype}));
    }
    const ValueId mean = is_per_key
                             ? add_(Op::kSum, {add_(Op::kMul, {values, weights}), Ints{2}, true})
                             : add_(Op::kMean, {values, Ints{2}, true});
    ValueId spread = add_(Op::kSub, {values, mean});
    if (is_per_key) spread = add_(Op::kMul, {spread, weights});
    ValueId slope =
        Transposed(add_(Op::kMatmul, {Transposed(spread), as(args_[kKey].value(), dtype)}));
    slope = add_(Op::kMul, {slope, args_[kScale]});
    if (!is_per_key) slope = add_(Op::kDiv, {slope, key_.shape[2]});
    const int64_t sharing = Combine(SizeOp::kFloorDiv, query_.shape[1], key_.shape[1]);
    const ValueId rows =
        add_(Op::kReshape,
             {as(query, dtype), Ints{query_.shape[0], key_.shape[1],
                                     Product({sharing, query_.shape[2]}), query_.shape[3]}});
    return as(OnlyGradient(add_(Op::kMatmul, {rows, slope})), query_.dtype);
  }

  ValueId Ungrouped(ValueId rows) {
    return add_(Op::kReshape, {rows, graph_.type(graph_.result(node_)).shape});
  }

  // Otherwise the kernel itself must compute that term, in heads of twice the width.
  void Widen(ValueId parked) {
    const auto joined = [&](int index, ValueId more) {
      args_[index] = add_(Op::kCat, {std::vector{args_[index].value(), more}, 3});
    };
    joined(kQuery, parked);
    joined(kKey, OnlyGradient(args_[kKey]));
    if (value_.shape[3] == query_.shape[3])
      joined(kValue, add_(Op::kFull, {value_.shape, 0, value_.dtype}));
  }

  void RepeatHeads() {
    for (const int index : {kKey, kValue}) {
      if (!add_.status().ok()) return;
      const Ints own = graph_.type(args_[index].value()).shape;
      const int64_t sharing = Combine(SizeOp::kFloorDiv, query_.shape[1], own[1]);
      const ValueId apart =
          add_(Op::kReshape, {args_[index], Ints{own[0], own[1], 1, own[2], own[3]}});
      args_[index] = add_(
          Op::kReshape, {add_(Op::kExpand, {apart, Ints{own[0], own[1], sharing, own[2], own[3]}}),
                         Ints{own[0], query_.shape[1], own[2], own[3]}});
    }
    args_[kGrouped] = false;
  }

  Graph& graph_;
  const NodeId node_;
  const bool has_gradients_;
  const NodeId before_ = graph_.previous(node_);
  NodeWriter add_{graph_, node_};
  Args args_ = graph_.args(node_);
  const TensorType query_ = graph_.type(args_[kQuery].value());
  const TensorType key_ = graph_.type(args_[kKey].value());
  const TensorType value_ = graph_.type(args_[kValue].value());
  const ValueId own_mask_ = args_[kMask].value();
  const TensorType mask_ = graph_.type(own_mask_);
  // Of the fused kernels on a GPU, those that take a mask want it in the query's dtype, and as many
  // heads of keys as of queries.
  const bool narrows_ =
      IsRecordedOnGpu(graph_) && IsFloat(mask_.dtype) && mask_.dtype != query_.dtype;
  const bool repeats_ = IsRecordedOnGpu(graph_) && key_.shape[1] != query_.shape[1];
};

bool IsMadeWithAMask(const Graph& graph, NodeId node) {
  if (graph.op_def(node).name != "aten.scaled_dot_product_attention.default" ||
      graph.origin(node).rule.empty() || graph.num_operands(node) < 4)
    return false;
  for (int i = 0; i < 4; ++i) {
    if (graph.type(graph.operand(node, i)).rank() != 4) return false;
  }
  return true;
}

}  // namespace

absl::Status FitAttentionToPyTorch(Graph& graph, bool is_differentiated) {
  const bool has_gradients =
      is_differentiated && std::ranges::any_of(graph.inputs(), [&](const Input& input) {
        return TakesGradient(graph, input);
      });
  for (const NodeId node : graph.nodes()) {
    if (IsMadeWithAMask(graph, node))
      GO_RETURN_IF_ERROR(AttentionFitter(graph, node, has_gradients).Run());
  }
  return absl::OkStatus();
}

}  // namespace graphopt
