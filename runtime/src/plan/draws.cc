#include "runtime/src/plan/draws.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numbers>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/core/node_writer.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/draws.h"
#include "runtime/internal/interface.h"
#include "runtime/src/backends/reference/threefry.h"

namespace graphopt {
namespace {

// A stream has two halves, for ops that need more than 64 bits an element.
constexpr int64_t kStreamLength = int64_t{1} << 40;
constexpr int64_t kMaxStreams = int64_t{1} << 22;

// Writes the nodes that take the place of one random op, just before it.
class Draw {
 public:
  Draw(Graph& graph, NodeId node, ValueId key, int64_t stream)
      : graph_(graph),
        node_(node),
        args_(graph.args(node)),
        type_(graph.type(graph.result(node))),
        compute_(ComputeDType(type_.dtype)),
        key_(key),
        first_counter_(stream * kStreamLength),
        add_(graph, node) {}

  absl::Status Replace() {
    // Each gives the first result, in any dtype.
    using Definition = ValueId (Draw::*)();
    static const auto* const kDefinitions = new std::map<std::string_view, Definition>{
        {"aten.dropout.default", &Draw::Dropout},
        {"aten.native_dropout.default", &Draw::Dropout},
        {"aten.feature_dropout.default", &Draw::Dropout},
        {"aten.alpha_dropout.default", &Draw::AlphaDropout},
        {"aten.feature_alpha_dropout.default", &Draw::AlphaDropout},
        {"aten.scaled_dot_product_attention.default", &Draw::Attention},
        {"aten.bernoulli.default", &Draw::Bernoulli},
        {"aten.bernoulli.p", &Draw::Bernoulli},
        {"aten.bernoulli.Tensor", &Draw::Bernoulli},
        {"aten.rand.default", &Draw::Rand},
        {"aten.rand_like.default", &Draw::Rand},
        {"aten.uniform.default", &Draw::Uniform},
        {"aten.randn.default", &Draw::StandardNormal},
        {"aten.randn_like.default", &Draw::StandardNormal},
        {"aten.normal.Tensor_Tensor", &Draw::Normal},
        {"aten.normal.float_float", &Draw::Normal},
        {"aten.normal_functional.default", &Draw::Normal},
        {"aten.exponential.default", &Draw::Exponential},
        {"aten.randint.low", &Draw::Integers},
        {"aten.randint_like.low_dtype", &Draw::Integers},
        {"aten.randperm.default", &Draw::Permutation},
    };
    const NodeId before = graph_.previous(node_);
    const ValueId value = Cast((this->*kDefinitions->at(graph_.op_def(node_).name))(), type_.dtype);
    GO_RETURN_IF_ERROR(status_);
    GO_RETURN_IF_ERROR(add_.status());
    for (NodeId added = graph_.previous(node_); added != before; added = graph_.previous(added))
      graph_.SetOrigin(added, graph_.origin(node_));
    for (int i = 0; i < graph_.num_results(node_); ++i) {
      const ValueId old = graph_.result(node_, i);
      graph_.SetName(i == 0 ? value : kept_, graph_.name(old));
      graph_.ReplaceUses(old, i == 0 ? value : kept_);
    }
    graph_.Erase(node_);
    return absl::OkStatus();
  }

 private:
  const Arg& Named(std::string_view param) const {
    return args_[graph_.op_def(node_).FindParam(param)];
  }

  ValueId Cast(ValueId value, DType dtype) {
    return value && graph_.type(value).dtype == dtype ? value : add_(Op::kCast, {value, dtype});
  }
  // A number stays one.
  Arg Wide(const Arg& operand) {
    return operand.is_value() ? Arg(Cast(operand.value(), compute_)) : operand;
  }
  ValueId Library(std::string_view op, Args args) {
    return add_(OpOf(OpTable::Builtin()->Find(op)), std::move(args));
  }

  void CheckCount(int64_t count) {
    if (count > kStreamLength / 2) status_ = Unimplemented("cannot draw ", count, " numbers");
  }

  // 64 bits for each element.
  ValueId Bits(const Ints& shape, int half = 0) {
    const int64_t count = Product(shape);
    CheckCount(count);
    const ValueId position = add_(Op::kReshape, {add_(Op::kArange, {0, count}), shape});
    const ValueId counter = add_(Op::kAdd, {position, first_counter_ + half * kStreamLength / 2});
    return add_(Op::kRandomBits, {counter, key_});
  }
  ValueId Lowest(ValueId bits, int count) {
    return add_(Op::kBitwiseAnd, {bits, static_cast<int64_t>((uint64_t{1} << count) - 1)});
  }
  // A multiple of 2^-digits in [0, 1), which `dtype` must hold.
  ValueId Fraction(ValueId bits, int digits, DType dtype) {
    return add_(Op::kMul, {Cast(Lowest(bits, digits), dtype), std::ldexp(1.0, -digits)});
  }
  ValueId Fraction(ValueId bits) { return Fraction(bits, Info(compute_).digits, compute_); }

  // True with probability p.
  ValueId Chance(const Ints& shape, double p) {
    return add_(Op::kLt, {Lowest(Bits(shape), kChanceBits), ChanceBound(p)});
  }

  // The feature kinds keep or drop whole channels.
  Ints MaskShape() const {
    Ints shape = type_.shape;
    if (graph_.op_def(node_).short_name.starts_with("feature"))
      std::fill(shape.begin() + 2, shape.end(), 1);
    return shape;
  }

  // As in PyTorch, this multiplies, so a dropped NaN or infinity gives NaN.
  ValueId Dropped(ValueId x, const Ints& mask_shape, double p) {
    kept_ = Chance(mask_shape, 1 - p);
    const ValueId masked = add_(Op::kMul, {Cast(x, compute_), kept_});
    return add_(Op::kMul, {masked, KeptScale(p)});
  }

  ValueId Dropout() { return Dropped(args_[0].value(), MaskShape(), args_[1].number()); }

  // Klambauer et al., "Self-Normalizing Neural Networks" (2017): a dropped element takes SELU's
  // lowest value, and an affine map restores the mean and variance.
  ValueId AlphaDropout() {
    constexpr double kSaturation = 1.7580993408473766;
    const double p = args_[1].number();
    const double a = p == 1 ? 0 : 1 / std::sqrt((kSaturation * kSaturation * p + 1) * (1 - p));
    const ValueId kept = Cast(Chance(MaskShape(), 1 - p), compute_);
    const ValueId shift = add_(Op::kMul, {add_(Op::kAdd, {kept, p - 1}), kSaturation * a});
    return add_(Op::kAdd, {add_(Op::kMul, {Wide(args_[0]), add_(Op::kMul, {kept, a})}), shift});
  }

  // It draws for each weight as Dropout() would, but within its own step.
  ValueId Attention() {
    const Ints& key = graph_.type(args_[1].value()).shape;
    Ints weights = type_.shape;
    weights.back() = key[key.size() - 2];
    CheckCount(Product(weights));
    Args args = args_;
    args.insert(args.end(), {key_, first_counter_});
    return Library("graphopt.seeded_attention", std::move(args));
  }

  ValueId Bernoulli() {
    const Arg& p = args_.back();
    if (!p.is_value()) return Chance(type_.shape, p.number());
    const DType dtype = ComputeDType(graph_.type(p.value()).dtype);
    const ValueId drawn = add_(
        Op::kLt, {Fraction(Bits(type_.shape), Info(dtype).digits, dtype), Cast(p.value(), dtype)});
    const ValueId valid = add_(Op::kBitwiseAnd, {add_(Op::kGe, {p, 0}), add_(Op::kLe, {p, 1})});
    return add_(Op::kCheck, {drawn, valid, "bernoulli: a probability is outside 0 to 1"});
  }

  ValueId Rand() { return Fraction(Bits(type_.shape), Info(type_.dtype).digits, compute_); }

  // Rounding may reach the end of the range, which is left out.
  ValueId Uniform() {
    const double from = args_[1].number();
    const double to = args_[2].number();
    const ValueId scaled = add_(Op::kMul, {Fraction(Bits(type_.shape)), to - from});
    const ValueId rounded = Cast(add_(Op::kAdd, {scaled, from}), type_.dtype);
    return add_(Op::kWhere, {add_(Op::kGe, {rounded, to}), from, rounded});
  }

  // -log(u) for u in (0, 1].
  ValueId StandardExponential(ValueId bits) {
    return add_(Op::kNeg, {add_(Op::kLog1p, {add_(Op::kNeg, {Fraction(bits)})})});
  }

  // Box and Muller, "A note on the generation of random normal deviates" (1958).
  ValueId StandardNormal() {
    const ValueId bits = Bits(type_.shape);
    const ValueId more =
        compute_ == DType::kF64 ? Bits(type_.shape, 1) : add_(Op::kShiftRight, {bits, 32});
    const ValueId radius = add_(Op::kSqrt, {add_(Op::kMul, {StandardExponential(bits), 2.0})});
    const ValueId angle = add_(Op::kMul, {Fraction(more), 2 * std::numbers::pi});
    return add_(Op::kMul, {radius, add_(Op::kCos, {angle})});
  }

  ValueId Normal() {
    const Arg& deviation = Named("std");
    const ValueId scaled = add_(Op::kMul, {StandardNormal(), Wide(deviation)});
    const ValueId value = add_(Op::kAdd, {scaled, Wide(Named("mean"))});
    if (!deviation.is_value()) return value;
    return add_(Op::kCheck,
                {value, add_(Op::kGe, {deviation, 0}), "normal: a deviation is negative"});
  }

  // Never 0, since its log is often taken.
  ValueId Exponential() {
    const DTypeInfo& info = Info(type_.dtype);
    const double least = std::ldexp(1.0, 1 - info.bias);
    const ValueId standard = add_(Op::kMaximum, {StandardExponential(Bits(type_.shape)),
                                                 std::ldexp(0.5, -Info(compute_).digits)});
    return add_(Op::kMaximum, {add_(Op::kDiv, {standard, args_[1]}), least});
  }

  ValueId Integers() {
    const int64_t low = Named("low").integer();
    const ValueId bits = Lowest(Bits(type_.shape), 63);
    return add_(Op::kAdd, {add_(Op::kFmod, {bits, Named("high").integer() - low}), low});
  }

  ValueId Permutation() { return add_(Op::kArgsort, {Bits(type_.shape)}); }

  Graph& graph_;
  const NodeId node_;
  const Args args_;
  const TensorType type_;
  const DType compute_;
  const ValueId key_;
  const int64_t first_counter_;
  NodeWriter add_;
  ValueId kept_;  // the mask of a dropout
  absl::Status status_;
};

}  // namespace

absl::Status AddGenerator(Graph& graph, std::optional<uint64_t> seed) {
  if (std::ranges::none_of(graph.nodes(), std::bind_front(DrawsRandomNumbers, std::cref(graph))))
    return absl::OkStatus();
  const TensorType type{DType::kI64, {}};
  Input input{.name = std::string(kGenerator)};
  if (!seed) return graph.AddInput(std::move(input), type).status();

  // Hashed, or else one seed's second step would be the next seed's first.
  input.kind = Input::Kind::kBuffer;
  input.data = Tensor(type);
  input.data.SetInt(0, static_cast<int64_t>(reference::Threefry(0, *seed)));
  const auto position = static_cast<int>(graph.inputs().size());
  GO_ASSIGN_OR_RETURN(const ValueId key, graph.AddInput(std::move(input), type));
  GO_ASSIGN_OR_RETURN(const NodeId next, graph.AddNode(IdOf(Op::kAdd), {key, 1}));
  graph.SetName(graph.result(next), "generator");
  return graph.AddWriteBack({position, graph.result(next)});
}

absl::Status DefineDraws(Graph& graph) {
  std::vector<NodeId> nodes = graph.nodes();
  std::erase_if(nodes, [&](NodeId node) { return !DrawsRandomNumbers(graph, node); });
  if (std::ssize(nodes) > kMaxStreams) return Unimplemented("there are too many random ops");
  for (int64_t stream = 0; stream < std::ssize(nodes); ++stream) {
    const std::string& name = graph.op_def(nodes[stream]).name;
    const ValueId key = graph.inputs().back().value;
    GO_RETURN_IF_ERROR(At(Draw(graph, nodes[stream], key, stream).Replace(), name));
  }
  return absl::OkStatus();
}

}  // namespace graphopt
