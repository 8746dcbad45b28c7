#include "ir/src/formats/pt2/writer/hand_back/gradients.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string>

#include "ir/internal/ops/ops.h"

namespace graphopt::pt2 {
namespace {

// Many times what a rule matches.
constexpr size_t kMostCalls = 256;

constexpr std::string_view kSmooth =
    "_to_copy clone contiguous copy cat stack flip roll repeat constant_pad_nd slice_scatter "
    "select_scatter index_select gather index embedding tril triu neg add sub rsub mul div addcmul "
    "addcdiv lerp square pow reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "sinh cosh tanh erf erfc sigmoid silu gelu mish glu sum mean var var_mean std cumsum softmax "
    "log_softmax logsumexp mm bmm addmm baddbmm matmul linear einsum tensordot dot mv outer gemm "
    "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "layer_norm "
    "native_layer_norm rms_norm group_norm native_group_norm _native_batch_norm_legit_functional "
    "scaled_dot_product_attention full where masked_fill _safe_softmax repeat_interleave dropout "
    "native_dropout nll_loss_nd nll_loss_forward nll_loss2d_forward cross_entropy_loss";

bool IsSmooth(const Graph& graph, NodeId node) {
  std::string_view name = graph.op_def(node).name;
  name.remove_prefix(name.find('.') + 1);
  const bool rounds = name.ends_with("_mode");
  name = name.substr(0, name.find('.'));
  const auto is_name = [&](const auto& word) { return std::ranges::equal(word, name); };
  return IsView(OpOf(graph, node)) ||
         (!rounds && std::ranges::any_of(std::views::split(kSmooth, ' '), is_name));
}

bool HasSoftmax(const Graph& graph, std::span<const NodeId> nodes) {
  return std::ranges::any_of(nodes, [&](NodeId node) {
    const std::string& name = graph.op_def(node).short_name;
    return name.ends_with("softmax") || name == "scaled_dot_product_attention" ||
           name == "cross_entropy_loss";
  });
}

// Whether it is a maximum that is subtracted before an exponential, at most with another shape or
// detached. A softmax cancels that, and any gradient with it.
bool IsShift(const Original& original, const Original::Call& user, const Original::Tensor& tensor) {
  const auto is_op = [&](const Original::Call& call, const auto& fits) {
    return std::ranges::all_of(call.nodes,
                               [&](NodeId node) { return fits(OpOf(original.graph, node)); });
  };
  const Original::Call* call = tensor.call;
  while (call != nullptr && !call->operands.empty() && is_op(*call, IsView))
    call = original.tensors.at(call->operands[0]).call;
  return call != nullptr && !call->nodes.empty() &&
         is_op(user, [](Op op) { return op == Op::kSub; }) &&
         is_op(*call, [](Op op) { return op == Op::kAmax || op == Op::kMaxDim; });
}

// Whether they come of the same call, made twice, as x.float() often is.
bool AreTwins(const Original& original, const std::map<uint32_t, ValueId>& value_of, uint32_t first,
              uint32_t second) {
  const Original::Call* a = original.tensors.at(first).call;
  const Original::Call* b = original.tensors.at(second).call;
  return a != nullptr && b != nullptr && a->is_plain && a->block == b->block &&
         a->target == b->target && a->operands == b->operands && value_of.contains(first) &&
         value_of.contains(second) && value_of.at(first) == value_of.at(second) &&
         std::ranges::all_of(a->operands, [&](uint32_t id) {
           return original.IsIntact(original.tensors.at(id), std::max(a->time, b->time));
         });
}

// A pointwise op goes by its constants, and may be repeated. Any other is counted, since two maxima
// in a row share a gradient among ties otherwise than one does.
std::map<std::string, int> Corners(const Graph& graph, std::span<const NodeId> nodes) {
  std::map<std::string, int> corners;
  for (const NodeId node : nodes) {
    if (IsSmooth(graph, node)) continue;
    const OpDef& def = graph.op_def(node);
    std::string text = def.name;
    for (const Arg& arg : def.pointwise ? graph.args(node) : Args{})
      Append(text, " ", arg.is_value() ? "_" : arg.is_number() ? Cat(Arg(arg.number())) : Cat(arg));
    corners[text] = def.pointwise ? 1 : corners[text] + 1;
  }
  return corners;
}

}  // namespace

bool KeepsGradient(const Original& original, const std::map<uint32_t, ValueId>& value_of,
                   const Original::Tensor& tensor, const std::set<uint32_t>& leaves,
                   const Graph& graph, std::span<const NodeId> nodes) {
  std::set<uint32_t> reached;
  std::set<const Original::Call*> seen = {tensor.call};
  std::vector<NodeId> replaced;
  const bool has_softmax = HasSoftmax(graph, nodes);
  for (std::vector pending = {tensor.call}; !pending.empty();) {
    const Original::Call& call = *pending.back();
    pending.pop_back();
    if (!(call.is_plain || call.is_plain_in_place || call.is_absorbed_draw) ||
        seen.size() > kMostCalls)
      return false;
    replaced.insert(replaced.end(), call.nodes.begin(), call.nodes.end());
    for (const uint32_t id : call.operands) {
      const Original::Tensor& operand = original.tensors.at(id);
      if (leaves.contains(id)) {
        reached.insert(id);
        continue;
      }
      if (has_softmax && IsShift(original, call, operand)) continue;
      if (operand.stopped || !original.IsIntact(operand, call.time)) return false;
      if (operand.differentiable && operand.call == nullptr) return false;
      const auto twin = std::ranges::find_if(
          leaves, [&](uint32_t leaf) { return AreTwins(original, value_of, id, leaf); });
      if (twin != leaves.end()) {
        reached.insert(*twin);
        continue;
      }
      if (operand.differentiable && seen.insert(operand.call).second)
        pending.push_back(operand.call);
    }
  }
  const auto is_new = [&](uint32_t id) {
    return original.tensors.at(id).differentiable && !reached.contains(id);
  };
  return std::ranges::none_of(leaves, is_new) &&
         (!tensor.reaches_output || Corners(original.graph, replaced) == Corners(graph, nodes));
}

}  // namespace graphopt::pt2
