#include "patterns/src/functions/written_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/contraction.h"
#include "ir/internal/ops/draws.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"
#include "patterns/src/functions/functions.h"
#include "patterns/src/functions/masks.h"

namespace graphopt {
namespace {

// Of nodes between the first product and the softmax. A Thunder trace has two casts for each.
constexpr int kMostScoreNodes = 24;
// -1e9, with room for its rounding to bf16.
constexpr double kHidingNumber = -0x1p29;

// Whether a score with this number added, or in its place, counts for nothing beside any other.
bool Hides(double number, DType dtype) {
  return number <= kHidingNumber || number <= -Info(dtype).max_finite;
}

Ints LastPlaces(int count, int rank) {
  Ints places(count);
  std::iota(places.begin(), places.end(), rank - count);
  return places;
}

// Where each label stands in `order`, if all do and none twice.
std::optional<Ints> PlacesIn(const Ints& labels, const Ints& order) {
  Ints places;
  for (const int64_t label : labels) {
    if (std::ranges::count(order, label) != 1 || std::ranges::count(labels, label) != 1)
      return std::nullopt;
    places.push_back(std::ranges::find(order, label) - order.begin());
  }
  return places;
}

class AttentionReader {
 public:
  explicit AttentionReader(const Match& match) : match_(match) {}

  std::optional<WrittenAttention> Read(ValueId result) {
    if (ReadWeights(result) && HasOneBatch() && KeepsPrecision() && ReadZeroing() && ReadMasks())
      return std::move(found_);
    if (match_.explaining()) match_.Explain(reason_);
    return std::nullopt;
  }

 private:
  using Kind = ScoreStep::Kind;

  const Ints& ShapeOf(ValueId value) const { return graph_.type(value).shape; }
  std::string_view NameOf(NodeId node) const { return graph_.op_def(node).short_name; }

  // Keeps the reason that lies furthest from the softmax.
  template <typename... Parts>
  bool Refuse(int depth, const Parts&... parts) {
    if (match_.explaining() && depth > reason_depth_) {
      reason_depth_ = depth;
      reason_ = Cat(parts...);
    }
    return false;
  }

  // The scores decide the order of dims by their result, and the mixing by its left operand.
  std::optional<BatchedProduct> Contracted(NodeId node, bool is_mixing) const {
    std::vector<ValueId> tensors = graph_.arg(node, 1).values();
    if (tensors.size() != 2) return std::nullopt;
    absl::StatusOr<Contraction> parsed =
        ParseEinsum(graph_.arg(node, 0).text(), {ShapeOf(tensors[0]), ShapeOf(tensors[1])});
    if (!parsed.ok() || parsed->result.size() < 2) return std::nullopt;
    std::vector<Ints>& labels = parsed->operands;
    const auto has = [](const Ints& list, int64_t label) {
      return std::ranges::count(list, label) > 0;
    };
    if (is_mixing ? !SoftmaxBehind(tensors[0]) : has(labels[0], parsed->result.back())) {
      std::swap(tensors[0], tensors[1]);
      std::swap(labels[0], labels[1]);
    }
    const Ints& leading = is_mixing ? labels[0] : parsed->result;
    const auto* const extra =
        std::ranges::find_if(labels[1], [&](int64_t label) { return !has(leading, label); });
    if (leading.size() < 2 || extra == labels[1].end()) return std::nullopt;
    const int64_t rows = leading[leading.size() - 2];
    const int64_t inner = is_mixing ? leading.back() : *extra;
    const int64_t columns = is_mixing ? *extra : leading.back();
    const auto ending = [&](int64_t a, int64_t b) {
      Ints order(leading.begin(), leading.end() - 2);
      order.insert(order.end(), {a, b});
      return order;
    };
    const std::optional<Ints> left = PlacesIn(labels[0], ending(rows, inner));
    const std::optional<Ints> right = PlacesIn(labels[1], ending(inner, columns));
    const std::optional<Ints> result = PlacesIn(parsed->result, ending(rows, columns));
    if (!left || !right || !result || result->size() != leading.size() || !has(labels[0], inner) ||
        !has(labels[1], inner) || !has(labels[0], rows) || !has(labels[1], columns))
      return std::nullopt;
    const auto inner_size = [&](int side) {
      return ShapeOf(tensors[side])[std::ranges::find(labels[side], inner) - labels[side].begin()];
    };
    if (inner_size(0) != inner_size(1)) return std::nullopt;
    BatchedProduct product{
        {tensors[0], *left}, {tensors[1], *right}, {graph_.result(node), *result}, *result};
    for (size_t i = 0; i < result->size(); ++i)
      product.shape[(*result)[i]] = ShapeOf(graph_.result(node))[i];
    return product;
  }

  std::optional<BatchedProduct> ProductAt(NodeId node, bool is_mixing) const {
    if (NameOf(node) == "einsum") return Contracted(node, is_mixing);
    const Op op = OpOf(graph_, node);
    const int first = NameOf(node) == "baddbmm" && !is_mixing ? 1 : 0;
    if (op != Op::kMm && op != Op::kBmm && op != Op::kMatmul && first == 0) return std::nullopt;
    const ValueId result = graph_.result(node);
    const auto side = [&](ValueId value) {
      return BatchedProduct::Side{
          value, LastPlaces(graph_.type(value).rank(), graph_.type(result).rank())};
    };
    BatchedProduct product{side(graph_.operand(node, first)), side(graph_.operand(node, first + 1)),
                           side(result), ShapeOf(result)};
    if (product.left.places.size() < 2 || product.right.places.size() < 2) return std::nullopt;
    return product;
  }

  bool IsDropout(NodeId node) const {
    return DrawsRandomNumbers(graph_, node) &&
           (graph_.op_def(node).name == "aten.dropout.default" ||
            graph_.op_def(node).name == "aten.native_dropout.default");
  }

  // The operand that a node after the softmax passes on: through a reshape, a cast, a dropout, or a
  // mask that makes weights zero.
  ValueId WeightsOf(NodeId node) const {
    const Op op = OpOf(graph_, node);
    if (op == Op::kReshape || op == Op::kCast || IsDropout(node)) return graph_.operand(node, 0);
    for (int side = 1; op == Op::kWhere && side <= 2; ++side) {
      const Arg other = Splat(match_, graph_.arg(node, 3 - side));
      if (other.is_number() && other.number() == 0) return graph_.value_arg(node, side);
    }
    return {};
  }

  NodeId SoftmaxBehind(ValueId value) const {
    for (int depth = 0; value && graph_.producer(value) && depth < kMostScoreNodes; ++depth) {
      const NodeId node = graph_.producer(value);
      if (OpOf(graph_, node) == Op::kSoftmax || NameOf(node) == "_safe_softmax") return node;
      value = WeightsOf(node);
    }
    return {};
  }

  bool ReadWeights(ValueId result) {
    const std::optional<BatchedProduct> mixing = ProductAt(graph_.producer(result), true);
    const NodeId softmax = mixing ? SoftmaxBehind(mixing->left.value) : NodeId{};
    if (!softmax) return Refuse(0, "the product does not mix values by the rows of a softmax");
    found_.mixing = *mixing;
    found_.is_safe = OpOf(graph_, softmax) != Op::kSoftmax;
    weights_ = ShapeOf(mixing->left.value);
    const TensorType& type = graph_.type(graph_.result(softmax));
    if (type.rank() == 0 || type.shape.back() != weights_.back() ||
        *WrapDim(graph_.arg(softmax, 1).integer(), type.rank()) != type.rank() - 1)
      return Refuse(0, "the softmax is not over the keys");
    for (NodeId node = graph_.producer(mixing->left.value);;
         node = graph_.producer(WeightsOf(node))) {
      if (graph_.num_uses(graph_.result(node)) > 1)
        return Refuse(0, "the weights have another user");
      if (IsDropout(node)) found_.dropout = graph_.arg(node, 1).number();
      if (OpOf(graph_, node) == Op::kWhere) zeroing_.push_back(node);
      dtypes_.insert(graph_.type(graph_.result(node)).dtype);
      if (node == softmax) break;
    }
    frames_.push_back(type.shape);
    const ValueId scores = graph_.operand(softmax, 0);
    const ValueId unshifted = found_.is_safe ? ValueId{} : BeforeShift(scores);
    return unshifted ? ReadScores(unshifted, 1, 2) : ReadScores(scores, 1);
  }

  // The x of x - amax(x) over the keys. A softmax takes that maximum off itself.
  ValueId BeforeShift(ValueId value) const {
    const auto own_maker = [&](ValueId made, Op op) {
      const NodeId node = made ? graph_.producer(made) : NodeId{};
      return node && OpOf(graph_, node) == op && graph_.num_uses(made) == 1 ? node : NodeId{};
    };
    const NodeId shift = own_maker(value, Op::kSub);
    if (!shift || !SameValue(graph_.arg(shift, 2), 1)) return {};
    const ValueId scores = graph_.value_arg(shift, 0);
    const ValueId top = graph_.value_arg(shift, 1);
    const NodeId view = own_maker(top, Op::kReshape);
    const NodeId peak = own_maker(view ? graph_.operand(view, 0) : top, Op::kAmax);
    if (!peak || graph_.operand(peak, 0) != scores) return {};
    const Ints dims = graph_.arg(peak, 1).ints();
    Ints kept = ShapeOf(value);
    kept.back() = 1;
    const bool is_over_keys = dims == Ints{-1} || dims == Ints{std::ssize(kept) - 1};
    return is_over_keys && ShapeOf(top) == kept ? scores : ValueId{};
  }

  // Leaves everything as it was unless it finds the first product.
  bool ReadScores(const Arg& arg, int depth, int uses = 1) {
    if (!arg.is_value() || depth > kMostScoreNodes) return false;
    const TensorType& type = graph_.type(arg.value());
    if (type.rank() == 0 || type.shape.back() != weights_.back() ||
        type.numel() != Product(weights_))
      return false;
    const NodeId node = graph_.producer(arg.value());
    if (!node) return Refuse(depth, "the scores are an input");
    const size_t steps = found_.steps.size();
    if (!ReadStep(node, depth)) return false;
    if (graph_.num_uses(arg.value()) > uses) {
      found_.steps.resize(steps, {Kind::kScale, {}});
      return Refuse(kMostScoreNodes, "the scores have another user, after ", NameOf(node));
    }
    for (ScoreStep& step : found_.steps) step.is_rounded |= SizeBytes(type.dtype) == 2;
    dtypes_.insert(type.dtype);
    frames_.push_back(type.shape);
    return true;
  }

  bool ReadStep(NodeId node, int depth) {
    const Args args = graph_.args(node);
    const Ints& frame = ShapeOf(graph_.result(node));
    if (const std::optional<BatchedProduct> product = ProductAt(node, false)) {
      found_.scores = *product;
      if (NameOf(node) != "baddbmm") return true;
      found_.steps.push_back({Kind::kScale, frame, {}, args[4].number()});
      if (args[3].number() != 0)
        found_.steps.push_back({Kind::kAdd, frame, args[0].value(), args[3].number()});
      return true;
    }
    const Op op = OpOf(graph_, node);
    if (const Ints& before = op == Op::kReshape ? ShapeOf(args[0].value()) : frame;
        !before.empty() && before.back() != frame.back())
      return Refuse(depth, "the scores pass through a shape whose last dim is not the keys");
    if (op == Op::kReshape || op == Op::kCast) return ReadScores(args[0], depth + 1);
    if (op != Op::kMul && op != Op::kDiv && op != Op::kAdd && op != Op::kSub && op != Op::kWhere)
      return Refuse(depth, "the scores pass through ", NameOf(node),
                    ", which fused attention cannot do");
    const int first = op == Op::kWhere ? 1 : 0;
    for (int side = 0; side < (op == Op::kDiv || op == Op::kSub ? 1 : 2); ++side) {
      const std::optional<ScoreStep> step = StepWith(op, args, args[first + 1 - side], side, frame);
      if (!step || !ReadScores(args[first + side], depth + 1)) continue;
      if (op == Op::kWhere && !Hides(step->number, graph_.type(graph_.result(node)).dtype))
        weak_fill_ = step->number;
      found_.steps.push_back(*step);
      return true;
    }
    return Refuse(depth, "the scores pass through a ", NameOf(node),
                  " that is no scale, bias or mask");
  }

  // What the node does to its operand on that side, given the `other` one.
  std::optional<ScoreStep> StepWith(Op op, const Args& args, const Arg& other, int side,
                                    const Ints& frame) const {
    const Arg number = Splat(match_, other);
    if (op == Op::kWhere) {
      if (!number.is_number()) return std::nullopt;
      return ScoreStep{Kind::kFill, frame, args[0].value(), number.number(), side == 0};
    }
    if (op == Op::kMul || op == Op::kDiv) {
      if (number.is_number())
        return ScoreStep{
            Kind::kScale, frame, {}, op == Op::kMul ? number.number() : 1 / number.number()};
      if (!other.is_value()) return std::nullopt;
      const Ints& shape = ShapeOf(other.value());
      if (!shape.empty() && shape.back() != 1) return std::nullopt;
      return ScoreStep{Kind::kRowScale, frame, other.value(), 1, op == Op::kDiv};
    }
    const Arg alpha = Splat(match_, args[2]);
    if (!alpha.is_number() || (side == 1 && alpha.number() != 1)) return std::nullopt;
    // A softmax cancels a constant.
    if (number.is_number() && std::fabs(number.number() * alpha.number()) < -kFarFromZero)
      return ScoreStep{Kind::kScale, frame};
    if (!other.is_value()) return std::nullopt;
    return ScoreStep{Kind::kAdd, frame, other.value(),
                     op == Op::kSub ? -alpha.number() : alpha.number()};
  }

  bool IsWeight(ValueId value) const {
    for (int depth = 0; depth < kMostScoreNodes && graph_.producer(value) &&
                        IsView(OpOf(graph_, graph_.producer(value)));
         ++depth)
      value = graph_.operand(graph_.producer(value), 0);
    return !graph_.producer(value) && graph_.input(value)->kind == Input::Kind::kParameter;
  }

  bool HasOneBatch() {
    const Ints& scores = found_.scores.shape;
    const Ints& mixed = found_.mixing.shape;
    const Ints batch(scores.begin(), scores.end() - 2);
    const int64_t queries = scores[batch.size()];
    if (Product(batch) != Product(Ints(mixed.begin(), mixed.end() - 2)) ||
        queries != mixed[mixed.size() - 2])
      return Refuse(INT32_MAX, "the two products have different batches");
    if (Product(scores) == 0 || graph_.type(found_.scores.left.value).numel() == 0 ||
        Product(mixed) == 0)
      return Refuse(INT32_MAX, "it has no elements");
    if (IsWeight(found_.scores.right.value) && IsWeight(found_.mixing.right.value))
      return Refuse(INT32_MAX, "both products are by weights");
    const int64_t outer = batch.empty() ? 1 : batch[0];
    found_.frame = {outer, batch.empty() ? 1 : Product(Ints(batch.begin() + 1, batch.end())),
                    queries, scores.back()};
    for (const Ints& frame : frames_) {
      if (frame.size() == 4 && frame[2] == queries) found_.frame = frame;
    }
    return true;
  }

  // The fused op computes in the values' compute type, and rounds to nothing below their dtype.
  bool KeepsPrecision() {
    const DType values = graph_.type(found_.mixing.right.value).dtype;
    if (!IsFloat(values) || SizeBytes(values) == 1)
      return Refuse(INT32_MAX, "the values are ", values);
    for (const DType dtype : dtypes_) {
      if (!HoldsEveryValue(dtype, values) || !HoldsEveryValue(ComputeDType(values), dtype))
        return Refuse(INT32_MAX, "it computes in ", dtype, " between products of ", values);
    }
    return true;
  }

  // Where the step hides keys, as numbers that it adds: nothing if that is not known.
  std::optional<Halves> EffectOf(const ScoreStep& step, double later_scale) {
    std::optional<Halves> halves = masks_.HalvesOf(step.tensor);
    if (!halves) return halves;
    for (double* side : {&halves->inside, &halves->outside}) {
      const double amount = step.kind == Kind::kAdd ? *side : (*side != 0) != step.inverted ? 1 : 0;
      *side = amount == 0 ? 0 : amount * step.number * later_scale;
    }
    return halves->inside < halves->outside ? halves->Flipped() : halves;
  }

  // Two comparisons with constant tensors are not merged.
  bool IsSameTest(ValueId a, ValueId b) const {
    const NodeId first = graph_.producer(a);
    const NodeId second = graph_.producer(b);
    if (a == b || !first || !second) return a == b;
    return OpOf(graph_, first) == Op::kEq && OpOf(graph_, second) == Op::kEq &&
           graph_.type(a) == graph_.type(b) && graph_.arg(first, 0) == graph_.arg(second, 0) &&
           Splat(match_, graph_.arg(first, 1)).is_number() &&
           Splat(match_, graph_.arg(first, 1)) == Splat(match_, graph_.arg(second, 1));
  }

  // Keys that a mask hides before the softmax and again after it are as if at -inf, and a row of
  // them gives zeros.
  bool ReadZeroing() {
    for (const NodeId node : zeroing_) {
      const auto hides_the_same = [&](const ScoreStep& step) {
        return step.kind == Kind::kFill && IsSameTest(step.tensor, graph_.operand(node, 0)) &&
               step.inverted == (graph_.value_arg(node, 1) == WeightsOf(node)) &&
               step.frame == ShapeOf(graph_.result(node)) && step.frame == ShapeOf(WeightsOf(node));
      };
      const auto fill = std::ranges::find_if(found_.steps, hides_the_same);
      if (fill == found_.steps.end())
        return Refuse(INT32_MAX, "a mask makes weights zero that it did not hide from the softmax");
      fill->number = -HUGE_VAL;
      found_.is_safe = true;
    }
    return true;
  }

  bool ReadMasks() {
    if (weak_fill_)
      return Refuse(INT32_MAX, "a mask puts ", Arg(*weak_fill_),
                    " in the place of scores, which may not hide them");
    const DType dtype = graph_.type(found_.mixing.right.value).dtype;
    std::vector<ScoreStep> kept;
    double later_scale = 1;
    bool later_row_scale = false;
    bool only_causal = true;  // among all masks and biases
    bool sees_a_key = true;   // in every row
    Numbers sum = Only(0);    // of what is added
    DType sum_dtype = ComputeDType(dtype);
    NumberAnalysis numbers(match_);
    numbers.TakeAsModerate(found_.scores.left.value);
    numbers.TakeAsModerate(found_.scores.right.value);
    for (const ScoreStep& step : std::views::reverse(found_.steps)) {
      later_row_scale = later_row_scale || step.kind == Kind::kRowScale;
      if (step.kind == Kind::kScale) later_scale *= step.number;
      if (step.kind == Kind::kScale &&
          (step.number <= 0 || !std::isnormal(static_cast<float>(later_scale))))
        return Refuse(INT32_MAX, "the scale is ", Arg(step.number));
      if (step.kind == Kind::kScale || step.kind == Kind::kRowScale) {
        if (step.tensor || step.number != 1) kept.push_back(step);
        continue;
      }
      const std::optional<Halves> effect = EffectOf(step, later_scale);
      if (effect && effect->is_constant() && effect->inside == 0) continue;
      kept.push_back(step);
      const bool fills = step.kind == Kind::kFill;
      const double factor = step.number * later_scale;
      if (step.is_rounded) sum_dtype = dtype;
      const Numbers term = fills ? Only(factor) : Times(numbers.Of(step.tensor), Only(factor));
      const Extremes own = ExtremesOf(term, fills ? DType::kF64 : sum_dtype);
      if ((own != Extremes::kNone && later_row_scale) || (fills && !Hides(factor, dtype)))
        return Refuse(INT32_MAX, "the scores are scaled after they are masked");
      const bool causal = effect && effect->IsCausal() && effect->inside == 0 &&
                          Hides(effect->outside, dtype) && step.frame.size() > 1 &&
                          step.frame[step.frame.size() - 2] == found_.frame[2];
      found_.is_causal = found_.is_causal || causal;
      only_causal = only_causal && causal;
      sees_a_key = sees_a_key && (causal || own == Extremes::kNone);
      found_.has_finite_fill = found_.has_finite_fill || (fills && own != Extremes::kInfinity);
      if (fills) found_.extremes = Together(found_.extremes, own);
      if (!fills) sum = Plus(sum, term);
    }
    const Extremes added = ExtremesOf(sum, sum_dtype);
    found_.extremes = Together(found_.extremes, added);
    if (const std::optional<double> number = BlurringNumber(sum, sum_dtype); number && !sees_a_key)
      return Refuse(INT32_MAX, "a mask may add ", Arg(*number), " to a whole row, which in ",
                    sum_dtype,
                    " neither keeps its scores nor absorbs them; add the dtype's least value");
    // In a row that both hide, some keys would have a gradient and others none.
    if (!sees_a_key && found_.has_finite_fill && added != Extremes::kNone)
      return Refuse(INT32_MAX,
                    "a mask replaces scores by a finite number, and a mask or bias that is added "
                    "may be as low; fill with -inf");
    if (!zeroing_.empty() && !sees_a_key && found_.extremes != Extremes::kInfinity)
      return Refuse(INT32_MAX, "one mask makes weights zero, and another may hide a whole row");
    if (sees_a_key) {
      found_.extremes = Extremes::kNone;
      found_.has_finite_fill = false;
    }
    found_.is_causal = found_.is_causal && only_causal;
    if (found_.is_causal)
      std::erase_if(kept, [](const ScoreStep& step) {
        return step.kind == Kind::kAdd || step.kind == Kind::kFill;
      });
    found_.steps.assign(kept.rbegin(), kept.rend());
    return true;
  }

  const Match& match_;
  const Graph& graph_ = match_.graph();
  MaskAnalysis masks_{match_};
  WrittenAttention found_;
  Ints weights_;  // their shape in the second product
  std::vector<Ints> frames_;
  std::vector<NodeId> zeroing_;
  std::set<DType> dtypes_;
  std::optional<double> weak_fill_;
  std::string reason_ = "the softmax is not of a matrix product";
  int reason_depth_ = -1;
};

}  // namespace

std::optional<WrittenAttention> ReadAttention(const Match& match, ValueId result) {
  return match.graph().producer(result) ? AttentionReader(match).Read(result) : std::nullopt;
}

}  // namespace graphopt
