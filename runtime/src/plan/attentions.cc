#include "runtime/src/plan/attentions.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "ir/internal/core/node_writer.h"
#include "patterns/internal/attention_blocks.h"

namespace graphopt {
namespace {

// A computed mask is stored whole unless it is larger than this, and than this many times the
// other tensors of the step.
constexpr int64_t kLeastSplitMaskBytes = int64_t{4} << 20;
constexpr int64_t kMostMaskShare = 4;

// `view` has the shape of the role's value.
Attention::Layout LayoutOf(const Attention& attention, Attention::Role role,
                           const StridedView& view) {
  Attention::Layout layout{.offset = view.offset};
  const Attention::Dims shape = attention.ShapeOf(role);
  if (role == Attention::kMask || role == Attention::kMaskGrad) {
    for (int dim = 0; dim < view.rank(); ++dim)
      layout.strides[dim + 4 - view.rank()] = view.shape[dim] == 1 ? 0 : view.strides[dim];
  } else if (role != Attention::kSeed) {
    // The stride of a dim of size 1 means nothing, so it gets the one that libraries expect.
    const Ints dense = StridedView::Dense(view.shape).strides;
    const auto stride = [&](int dim) { return (view.shape[dim] == 1 ? dense : view.strides)[dim]; };
    layout.strides = role == Attention::kSums
                         ? Attention::Dims{stride(0), stride(1), stride(2), shape.back()}
                         : Attention::Dims{stride(0), stride(2), stride(1), stride(3)};
  }
  return layout;
}

class AttentionLegalizer {
 public:
  AttentionLegalizer(Graph& graph, Target& target, Fallbacks& fallbacks,
                     std::vector<std::string>& refused)
      : graph_(graph), target_(target), fallbacks_(fallbacks), refused_(refused) {}

  absl::Status Run() {
    for (const NodeId node : graph_.nodes()) {
      if (IsAttention(OpOf(graph_, node))) GO_RETURN_IF_ERROR(Legalize(node, true));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Legalize(NodeId node, bool may_split) {
    if (HasEmptyOperand(node)) return WriteProducts(node, {});
    GO_RETURN_IF_ERROR(DropMaskExpansion(node));
    Attention attention = AttentionOf(graph_, node);
    const Refusal refusal = target_.Ask(attention);
    if (!refusal.empty()) {
      if (attention.mask != DType::kBool) return WriteProducts(node, refusal);
      attention.mask = attention.dtype;
      if (const Refusal additive = target_.Ask(attention); !additive.empty())
        return WriteProducts(node, additive);
    }
    const int64_t block_rows = may_split ? RowsOfMaskToHold(node, attention) : attention.queries;
    if (block_rows < attention.queries) return WriteBlocks(node, block_rows);
    return refusal.empty() ? absl::OkStatus() : MakeMaskAdditive(node, attention.dtype);
  }

  bool HasEmptyOperand(NodeId node) const {
    const auto is_empty = [&](int index) {
      return graph_.type(graph_.operand(node, index)).numel() == 0;
    };
    return is_empty(AttendArgs::kQuery) || is_empty(AttendArgs::kValue);
  }

  // Nothing uses the old mask's gradient.
  absl::Status SetMask(NodeId& node, ValueId mask) {
    const AttendArgs at(OpOf(graph_, node));
    Args args = graph_.args(node);
    args[at.mask] = mask;
    if (at.backward) args[AttendArgs::kMaskGrad] = false;
    GO_ASSIGN_OR_RETURN(const NodeId added, graph_.AddNode(graph_.op(node), std::move(args), node));
    for (int i = 0; i < graph_.num_results(added); ++i) {
      graph_.SetName(graph_.result(added, i), std::string(graph_.name(graph_.result(node, i))));
      graph_.ReplaceUses(graph_.result(node, i), graph_.result(added, i));
    }
    if (auto note = fallbacks_.extract(node)) fallbacks_[added] = std::move(note.mapped());
    graph_.Erase(std::exchange(node, added));
    return absl::OkStatus();
  }

  // The op broadcasts its mask by itself, and a copy of the smaller one costs less.
  absl::Status DropMaskExpansion(NodeId& node) {
    const Attention attention = AttentionOf(graph_, node);
    if (!attention.mask || attention.gives_mask_grad) return absl::OkStatus();
    const NodeId maker = graph_.producer(ValueOf(graph_, node, Attention::kMask));
    if (!maker || OpOf(graph_, maker) != Op::kExpand) return absl::OkStatus();
    return SetMask(node, graph_.operand(maker, 0));
  }

  // Layers that share a mask share this form of it too.
  absl::Status MakeMaskAdditive(NodeId node, DType dtype) {
    const ValueId mask = ValueOf(graph_, node, Attention::kMask);
    ValueId& bias = biases_[{mask, dtype}];
    NodeWriter add(graph_, node);
    if (!bias) bias = add(Op::kCast, {add(Op::kWhere, {mask, 0.0, -HUGE_VAL}), dtype});
    GO_RETURN_IF_ERROR(add.status());
    return SetMask(node, bias);
  }

  // A mask that is made from positions, as a sliding window is, grows with the square of the
  // length. Each block of queries can compute its own part.
  int64_t RowsOfMaskToHold(NodeId node, const Attention& attention) const {
    if (!attention.mask || attention.gives_mask_grad) return attention.queries;
    ValueId mask = ValueOf(graph_, node, Attention::kMask);
    int64_t count = graph_.type(mask).numel();
    const int64_t size = SizeBytes(*attention.mask);
    const Traffic traffic = LeastTraffic(attention);
    const int64_t others = traffic.bytes_read + traffic.bytes_written - count * size;
    while (graph_.producer(mask) && IsView(OpOf(graph_, graph_.producer(mask)))) {
      mask = graph_.operand(graph_.producer(mask), 0);
      count = std::min(count, graph_.type(mask).numel());
    }
    const NodeId maker = graph_.producer(mask);
    if (!maker || !graph_.op_def(maker).pointwise ||
        count * size <= std::max(kLeastSplitMaskBytes, kMostMaskShare * others) ||
        attention.layouts[Attention::kMask].strides[2] == 0) {
      return attention.queries;
    }
    const int64_t least = BlockRows(attention.queries, attention.keys);
    return RoundUp(CeilDiv(attention.queries, count * size / others), least);
  }

  absl::Status WriteBlocks(NodeId node, int64_t block_rows) {
    const std::string reason = "its whole mask would take more memory than all else in it";
    // A block's draws would start at another counter for each head.
    if (AttentionOf(graph_, node).dropout > 0) return WriteProducts(node, {reason});
    GO_ASSIGN_OR_RETURN(const std::vector<NodeId> blocks, SplitAttention(graph_, node, block_rows));
    for (const NodeId block : blocks) {
      fallbacks_[block] = Cat("attention is done ", block_rows, " queries at a time: ", reason);
      GO_RETURN_IF_ERROR(Legalize(block, false));
    }
    return absl::OkStatus();
  }

  absl::Status WriteProducts(NodeId node, const Refusal& refusal) {
    const std::string note = Cat(OpOf(graph_, node) == Op::kAttend ? "" : "the gradient of ",
                                 "attention of ", graph_.type(graph_.result(node)).dtype,
                                 " is done by matrix products: ", refusal.reason);
    GO_ASSIGN_OR_RETURN(const std::vector<NodeId> products, ReplaceWithProducts(graph_, node));
    if (refusal.empty()) return absl::OkStatus();
    for (const NodeId product : products) fallbacks_[product] = note;
    if (refusal.unforeseen) refused_.push_back(note);
    return absl::OkStatus();
  }

  Graph& graph_;
  Target& target_;
  Fallbacks& fallbacks_;
  std::vector<std::string>& refused_;
  std::map<std::pair<ValueId, DType>, ValueId> biases_;
};

}  // namespace

ValueId ValueOf(const Graph& graph, NodeId node, Attention::Role role) {
  const AttendArgs at(OpOf(graph, node));
  const auto operand = [&](int index) { return graph.arg(node, index).value(); };
  switch (role) {
    case Attention::kQuery: return operand(AttendArgs::kQuery);
    case Attention::kKey: return operand(AttendArgs::kKey);
    case Attention::kValue: return operand(AttendArgs::kValue);
    case Attention::kMask: return operand(at.mask);
    case Attention::kSeed: return operand(at.seed);
    case Attention::kOutput: return at.backward ? operand(AttendArgs::kOut) : graph.result(node, 0);
    case Attention::kSums: return at.backward ? operand(AttendArgs::kSums) : graph.result(node, 1);
    case Attention::kOutputGrad: return operand(AttendArgs::kGrad);
    default: return graph.result(node, role - Attention::kQueryGrad);
  }
}

Attention AttentionOf(const Graph& graph, NodeId node) {
  const AttendArgs at(OpOf(graph, node));
  const Args args = graph.args(node);
  const Call call(graph, args);
  const auto& [dtype, query] = call.type(AttendArgs::kQuery);
  const Ints& value = call.type(AttendArgs::kValue).shape;
  const auto is_used = [&](int result) {
    return result < graph.num_results(node) && graph.num_uses(graph.result(node, result)) > 0;
  };
  Attention attention{.backward = at.backward,
                      .dtype = dtype,
                      .batch = query[0],
                      .heads = query[2],
                      .kv_heads = value[2],
                      .queries = query[1],
                      .keys = value[1],
                      .width = query[3],
                      .value_width = value[3],
                      .scale = at.ScaleOf(call),
                      .dropout = args[at.dropout].number(),
                      .first_counter = args[at.counter].integer(),
                      .gives_sums = !at.backward && is_used(1),
                      .gives_mask_grad = is_used(3)};
  // A lead that hides nothing is no lead.
  if (!args[at.lead].is_none() && args[at.lead].integer() < attention.keys - 1)
    attention.lead = std::max(args[at.lead].integer(), -attention.queries);
  if (args[at.mask].is_value()) attention.mask = call.type(at.mask).dtype;
  for (const Attention::Role role : Attention::kRoles) {
    if (!attention.Has(role)) continue;
    attention.layouts[role] =
        LayoutOf(attention, role, StridedView::Dense(graph.type(ValueOf(graph, node, role)).shape));
  }
  return attention;
}

std::optional<Attention> WithLayout(Attention attention, Attention::Role role,
                                    const StridedView& layout) {
  attention.layouts[role] = LayoutOf(attention, role, layout);
  if (role != Attention::kMask && role != Attention::kSeed &&
      attention.layouts[role].strides.back() != 1) {
    return std::nullopt;
  }
  return attention;
}

std::string ToString(const Attention& attention) {
  const Attention::Dims query = attention.ShapeOf(Attention::kQuery);
  return Cat(attention.backward ? "attention_backward(" : "attention(",
             TensorType{attention.dtype, Ints(query.begin(), query.end())}, " on ",
             attention.kv_heads, " x ", attention.keys, " keys", attention.lead ? ", causal" : "",
             attention.mask ? ", masked" : "", attention.dropout > 0 ? ", dropout" : "", ")");
}

absl::Status LegalizeAttention(Graph& graph, Target& target, Fallbacks& fallbacks,
                               std::vector<std::string>& refused) {
  return AttentionLegalizer(graph, target, fallbacks, refused).Run();
}

}  // namespace graphopt
