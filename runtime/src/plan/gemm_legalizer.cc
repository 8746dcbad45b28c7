// Divides each graphopt.gemm between a device's library and a kernel after it.
#include <ranges>
#include <utility>
#include <vector>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"
#include "runtime/src/plan/block_scales.h"
#include "runtime/src/plan/gemms.h"

namespace graphopt {
namespace {

using Activation = Gemm::Activation;
using Scaling = Gemm::Scaling;

// Takes away the last thing that is done to the product, if there is one. Block scales stay, since
// they act inside the sum.
bool DropLastStage(Gemm& gemm) {
  if (std::exchange(gemm.activation, Activation::kNone) != Activation::kNone) return true;
  if (std::exchange(gemm.addend, std::nullopt)) return true;
  if (std::exchange(gemm.bias, std::nullopt)) return true;
  if (std::exchange(gemm.alpha, 1) != 1) return true;
  return !gemm.ScalesInsideSum() && std::exchange(gemm.scaling, Scaling::kNone) != Scaling::kNone;
}

// The most of `whole` that the library does. What a kernel is to finish stays wide, so that the
// result is rounded once. A lone relu needs no such care: it commutes with rounding.
// `unforeseen` says so of the last answer, which is that to the barest product.
std::optional<Gemm> LargestPart(const Gemm& whole, Target& target, bool& unforeseen) {
  const auto takes = [&](const Gemm& gemm) {
    const Refusal refusal = target.Ask(gemm);
    unforeseen = refusal.unforeseen;
    return refusal.empty();
  };
  const DType wide = IsFloat(whole.result) ? ComputeDType(whole.a.dtype) : whole.result;
  const int may_round_through = whole.activation == Activation::kRelu ? 1 : 0;
  Gemm part = whole;
  for (int dropped = 0; dropped == 0 || DropLastStage(part); ++dropped) {
    if (dropped <= may_round_through) {
      Gemm rounded = part;
      if (takes(rounded)) return rounded;
      if (part.bias && HoldsEveryValue(part.result, *part.bias)) {
        rounded.bias = part.result;
        if (takes(rounded)) return rounded;
      }
    }
    Gemm unrounded = part;
    unrounded.result = wide;
    if (takes(unrounded)) return unrounded;
  }
  return std::nullopt;
}

// The same for operands of the narrowest type that holds them and that the library takes. Block
// scales go into those operands, and other scales are left to the kernel.
std::optional<Gemm> LargestPartOfWider(const Gemm& whole, Target& target, bool& unforeseen) {
  const bool blocks = whole.ScalesInsideSum();
  Gemm wider = whole;
  wider.fast_accum = false;
  wider.tiled = {};
  if (blocks) wider.scaling = Scaling::kNone;
  if (wider.scaling != Scaling::kNone) {
    while (DropLastStage(wider)) wider.result = DType::kF32;
  }
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    // f16 lacks the range of a block's scale, and bf16 the digits of one that is an f32.
    if (!IsFloat(whole.a.dtype) || !HoldsEveryValue(dtype, whole.a.dtype) ||
        !HoldsEveryValue(dtype, whole.b.dtype) || (blocks && dtype == DType::kF16) ||
        (whole.scaling == Scaling::kBlockwise && dtype != DType::kF32)) {
      continue;
    }
    wider.a.dtype = wider.b.dtype = dtype;
    bool refused = false;
    const std::optional<Gemm> part = LargestPart(wider, target, refused);
    unforeseen = unforeseen || refused;
    if (part) return part;
  }
  return std::nullopt;
}

// What the library's `part` leaves of the whole.
std::vector<std::string> Remainder(const Gemm& whole, const Gemm& part) {
  std::vector<std::string> names;
  if (part.scaling != whole.scaling) names.emplace_back("scales");
  if (part.alpha == 1 && whole.alpha != 1) names.emplace_back("alpha");
  if (whole.bias && !part.bias) names.emplace_back("bias");
  if (whole.addend && !part.addend) names.emplace_back("addend");
  if (part.activation != whole.activation) names.emplace_back("activation");
  if (names.empty() && part.result != whole.result) names.emplace_back("rounding");
  return names;
}

using WidenedValues = std::map<std::pair<ValueId, DType>, ValueId>;

// Writes what stands in for one node.
class Replacer {
 public:
  Replacer(Graph& graph, NodeId node, const Gemm& whole, WidenedValues& widened)
      : graph_(graph),
        args_(graph.args(node)),
        whole_(whole),
        add_(graph, node),
        widened_(widened) {}

  const absl::Status& status() const { return add_.status(); }

  ValueId CallLibrary(const Gemm& part) {
    Args args = args_;
    for (const int side : {0, 1}) {
      args[side] = Operand(side, (side == 0 ? part.a : part.b).dtype);
      args[gemm_arg::kScaleA + side] = Scale(side, part.scaling);
    }
    args[gemm_arg::kOutDType] = part.result;
    args[gemm_arg::kFastAccum] = part.fast_accum;
    args[gemm_arg::kAlpha] = part.alpha;
    args[gemm_arg::kBias] = part.bias ? Arg(Widen(Value(gemm_arg::kBias), *part.bias)) : Arg();
    if (!part.addend) args[gemm_arg::kAddend] = {};
    if (part.activation == Activation::kNone) args[gemm_arg::kActivation] = "none";
    return add_(Op::kGemm, std::move(args));
  }

  ValueId SumOfProducts(DType dtype) {
    const ValueId a = add_(Op::kUnsqueeze, {Operand(0, dtype), -1});
    const ValueId b = add_(Op::kUnsqueeze, {Operand(1, dtype), -3});
    return add_(Op::kSum, {add_(Op::kMul, {a, b}), Ints{-2}});
  }

  // Takes the result of `part` to that of the whole.
  ValueId Finish(ValueId value, const Gemm& part) {
    const auto apply = [&](Op op, int index) {
      value = add_(op, {value, Convert(Value(index), part.result)});
    };
    if (part.scaling != whole_.scaling && !whole_.ScalesInsideSum()) {
      // With the smaller scale first, nothing overflows unless the result does.
      const Args scales = {Convert(Value(gemm_arg::kScaleA), part.result),
                           Convert(Value(gemm_arg::kScaleB), part.result)};
      for (const Op pick : {Op::kMinimum, Op::kMaximum})
        value = add_(Op::kMul, {value, add_(pick, scales)});
    }
    if (part.alpha == 1 && whole_.alpha != 1) value = add_(Op::kMul, {value, whole_.alpha});
    if (whole_.bias && !part.bias) apply(Op::kAdd, gemm_arg::kBias);
    if (whole_.addend && !part.addend) apply(Op::kAdd, gemm_arg::kAddend);
    if (part.activation != whole_.activation)
      value = whole_.activation == Activation::kRelu ? add_(Op::kClamp, {value, 0}) : Gelu(value);
    return Convert(value, whole_.result);
  }

 private:
  ValueId Value(int index) const { return args_[index].value(); }

  ValueId Convert(ValueId value, DType dtype) {
    return value && graph_.type(value).dtype == dtype ? value : add_(Op::kCast, {value, dtype});
  }

  // Casts beneath any permutes and reshapes, so that every product of a tensor shares one copy.
  ValueId Widen(ValueId value, DType dtype) {
    if (graph_.type(value).dtype == dtype) return value;
    std::vector<NodeId> views;
    for (; graph_.producer(value); value = graph_.operand(views.back(), 0)) {
      const NodeId node = graph_.producer(value);
      if (!IsView(OpOf(graph_, node)) || graph_.num_results(node) != 1 ||
          graph_.type(graph_.operand(node, 0)).numel() > graph_.type(value).numel()) {
        break;
      }
      views.push_back(node);
    }
    ValueId& cast = widened_[{value, dtype}];
    if (!cast) cast = add_(Op::kCast, {value, dtype});
    value = cast;
    for (const NodeId view : std::views::reverse(views)) {
      Args args = graph_.args(view);
      args[0] = value;
      ValueId& again = widened_[{graph_.result(view), dtype}];
      if (!again) again = add_(OpOf(graph_, view), std::move(args));
      value = again;
    }
    return value;
  }

  // The two sides are alike once b, or its scales, has its columns as rows.
  ValueId Flip(int side, ValueId matrix) {
    return side == 0 ? matrix : add_(Op::kPermute, {matrix, Ints{1, 0}});
  }
  int64_t Lines(int side) const { return side == 0 ? whole_.m : whole_.n; }

  ValueId Operand(int side, DType dtype) {
    if (!whole_.ScalesInsideSum() || IsFp8(dtype)) return Widen(Value(side), dtype);
    return Dequantized(add_, args_, TypesOfProduct(Op::kGemm, Call(graph_, args_)), side, dtype);
  }

  Arg Scale(int side, Scaling scaling) {
    if (scaling == Scaling::kNone) return {};
    const ValueId scale = Value(gemm_arg::kScaleA + side);
    if (scaling == Scaling::kMx) {
      return Flip(side,
                  ViewOverTiles(add_, Flip(side, scale), {Lines(side), whole_.k / kMxBlockSize}));
    }
    if (scaling != Scaling::kRow || graph_.type(scale).numel() == Lines(side)) return scale;
    return add_(Op::kExpand, {scale, side == 0 ? Ints{whole_.m, 1} : Ints{1, whole_.n}});
  }

  ValueId Gelu(ValueId v) {
    const auto times = [&](ValueId a, const Arg& b) { return add_(Op::kMul, {a, b}); };
    const ValueId cubic = add_(Op::kAdd, {v, times(times(times(v, v), v), 0.044715)});
    const ValueId weight = add_(Op::kAdd, {add_(Op::kTanh, {times(cubic, 0.7978845608028654)}), 1});
    return times(times(v, 0.5), weight);
  }

  Graph& graph_;
  const Args args_;
  const Gemm& whole_;
  NodeWriter add_;
  WidenedValues& widened_;
};

// Notes each product of two FP8 tensors that reaches the planner with both dequantized, whether the
// graph spelled it so or a lowering rule did.
void NoteDequantizedProducts(const Graph& graph, Fallbacks& fallbacks) {
  // For each value, the FP8 type that it has or was cast from, views and scales aside.
  std::vector<std::optional<DType>> stored_as(graph.value_id_limit());
  const auto fp8_type = [&](ValueId value) {
    const DType dtype = graph.type(value).dtype;
    return IsFp8(dtype) ? dtype : stored_as[value.index];
  };
  for (const NodeId node : graph.nodes()) {
    const Op op = OpOf(graph, node);
    const bool keeps = IsView(op) || op == Op::kCast || op == Op::kMul || op == Op::kDiv;
    if (op != Op::kGemm && !keeps) continue;
    const auto type_of = [&](int index) {
      const ValueId value = graph.value_arg(node, index);
      return value ? fp8_type(value) : std::nullopt;
    };
    const std::optional<DType> first = type_of(0);
    const std::optional<DType> second =
        op == Op::kGemm || op == Op::kMul ? type_of(1) : std::nullopt;
    for (int i = 0; keeps && i < graph.num_results(node); ++i)
      stored_as[graph.result(node, i).index] = first ? first : second;
    if (keeps || !first || !second) continue;
    if (const DType wide = graph.type(graph.operand(node, 0)).dtype; !IsFp8(wide)) {
      fallbacks.try_emplace(node, Cat(*first, " x ", *second, " is dequantized to ", wide,
                                      ": no rule could move its scales into an FP8 product"));
    }
  }
}

absl::Status Legalize(Graph& graph, NodeId node, Target& target, Fallbacks& fallbacks,
                      std::vector<std::string>& refused, WidenedValues& widened) {
  const Gemm whole = PreferredGemm(graph, node);
  const bool empty = whole.batch * whole.m * whole.n == 0 || whole.k == 0;
  const std::string refusal = empty ? "it is empty" : target.Ask(whole).reason;
  if (refusal.empty() && whole.scaling <= Scaling::kTensor) return absl::OkStatus();

  bool unforeseen = false;
  std::optional<Gemm> part = empty ? std::nullopt : LargestPart(whole, target, unforeseen);
  std::string how;
  if (part) {
    if (const std::vector<std::string> left = Remainder(whole, *part); !left.empty())
      how = Cat("leaves its ", Join(left), " to a kernel");
  } else if (!empty) {
    part = LargestPartOfWider(whole, target, unforeseen);
    how = !part ? "is summed in a kernel"
                : Cat(IsFp8(whole.a.dtype) ? "is dequantized to " : "is multiplied in ",
                      part->a.dtype);
  }
  Replacer replacer(graph, node, whole, widened);
  const Gemm bare{.a = {}, .b = {}, .result = ComputeDType(whole.a.dtype)};
  const ValueId product = part ? replacer.CallLibrary(*part) : replacer.SumOfProducts(bare.result);
  const ValueId result = replacer.Finish(product, part.value_or(bare));
  GO_RETURN_IF_ERROR(replacer.status());

  std::vector<std::string> notes;
  if (fallbacks.contains(node) && !empty) notes.push_back(fallbacks[node]);
  if (!how.empty())
    notes.push_back(Cat(whole.a.dtype, " x ", whole.b.dtype, " ", how, ": ", refusal));
  if (unforeseen) refused.push_back(notes.back());
  if (!notes.empty()) fallbacks[graph.producer(product)] = Join(notes, "; ");
  graph.SetName(result, std::string(graph.name(graph.result(node))));
  graph.ReplaceUses(graph.result(node), result);
  graph.Erase(node);
  return absl::OkStatus();
}

}  // namespace

absl::Status LegalizeGemms(Graph& graph, Target& target, Fallbacks& fallbacks,
                           std::vector<std::string>& refused) {
  NoteDequantizedProducts(graph, fallbacks);
  WidenedValues widened;
  for (const NodeId node : graph.nodes()) {
    if (OpOf(graph, node) == Op::kGemm)
      GO_RETURN_IF_ERROR(Legalize(graph, node, target, fallbacks, refused, widened));
  }
  // The views that were taken again, over wider operands.
  for (const std::vector<NodeId> nodes = graph.nodes();
       const NodeId node : std::views::reverse(nodes)) {
    if (graph.op_def(node).pure && graph.num_results(node) == 1 &&
        graph.num_uses(graph.result(node)) == 0)
      graph.Erase(node);
  }
  return absl::OkStatus();
}

}  // namespace graphopt
