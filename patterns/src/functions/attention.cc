// Builds scaled_dot_product_attention in the place of attention that is written out.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/attend.h"
#include "patterns/src/functions/building.h"
#include "patterns/src/functions/definition.h"
#include "patterns/src/functions/functions.h"
#include "patterns/src/functions/written_attention.h"

namespace graphopt {
namespace {

class AttentionBuilder {
 public:
  AttentionBuilder(Match& match, const WrittenAttention& written)
      : match_(match), written_(written) {}

  absl::StatusOr<Arg> Build() {
    const BatchedProduct& mixing = written_.mixing;
    const DType given = graph_.type(mixing.result.value).dtype;
    Arg query = Plain(written_.scores.left.value);
    Arg key = Plain(written_.scores.right.value);
    GO_RETURN_IF_ERROR(add_.status());
    // Both are as narrow as the values, or else all is computed wide.
    const bool is_narrow = TypeOf(query).dtype == given && TypeOf(key).dtype == given;
    dtype_ = is_narrow ? given : ComputeDType(given);
    query = InFrame(add_.Cast(query, dtype_), written_.scores.left.places, written_.scores.shape);
    key = Keys(add_.Cast(key, dtype_));
    const Arg value =
        InFrame(add_.Cast(mixing.right.value, dtype_), mixing.right.places, mixing.shape);
    query = Replay(query);

    Arg out = add_(Named("scaled_dot_product_attention"),
                   {query, key, value, mask_.is_none() ? open_ : mask_, written_.dropout,
                    written_.is_causal, scale_});
    // The fused op gives zeros for a row of nothing but -inf.
    if (!written_.is_safe &&
        (written_.extremes == Extremes::kInfinity || written_.extremes == Extremes::kAny))
      out = add_(Op::kWhere,
                 {AnyKey(mask_.is_none() ? open_ : add_(Op::kNe, {mask_, -HUGE_VAL})), out, NAN});
    out = Reshape(add_.Cast(out, given), mixing.shape);
    if (!std::ranges::is_sorted(mixing.result.places))
      out = add_(Op::kPermute, {out, mixing.result.places});
    GO_RETURN_IF_ERROR(add_.status());
    return out;
  }

 private:
  using Kind = ScoreStep::Kind;

  static OpId Named(std::string_view name) { return OpTable::Builtin()->Find(name); }
  // After an error there is no tensor, and any type will do.
  TensorType TypeOf(const Arg& tensor) const {
    return tensor.is_value() ? graph_.type(tensor.value()) : TensorType{dtype_, written_.frame};
  }
  Arg Reshape(const Arg& tensor, const Ints& shape) {
    return TypeOf(tensor).shape == shape ? tensor : add_(Op::kReshape, {tensor, shape});
  }
  Arg Expand(const Arg& tensor, const Ints& shape) {
    return TypeOf(tensor).shape == shape ? tensor : add_(Op::kExpand, {tensor, shape});
  }
  Arg AnyKey(const Arg& flags) { return add_(Named("any.dims"), {flags, Ints{3}, true}); }

  bool Widens(NodeId node) const {
    const DType from = graph_.type(graph_.operand(node, 0)).dtype;
    return OpOf(graph_, node) == Op::kCast && IsFloat(from) && SizeBytes(from) > 1 &&
           HoldsEveryValue(graph_.type(graph_.result(node)).dtype, from);
  }

  // The query or the key without its widening casts, and without the factors that go into the
  // scale.
  Arg Plain(ValueId value) {
    constexpr size_t kMostViews = 8;
    std::vector<NodeId> views;
    size_t needed = 0;
    ValueId source = value;
    bool is_only_use = true;
    for (NodeId node = graph_.producer(value);
         node && graph_.num_operands(node) > 0 && views.size() < kMostViews;
         node = graph_.producer(value)) {
      const Op op = OpOf(graph_, node);
      is_only_use = is_only_use && graph_.num_uses(value) == 1;
      const bool is_view = op == Op::kReshape || op == Op::kPermute || op == Op::kExpand;
      if (!is_view && !Widens(node) && !(is_only_use && TakeFactor(node))) break;
      value = graph_.operand(node, 0);
      if (is_view) {
        views.push_back(node);
      } else {
        source = value;
        needed = views.size();
      }
    }
    Arg plain = source;
    for (const NodeId view : std::views::reverse(std::span(views).first(needed)))
      plain = add_(graph_.op(view), {plain, graph_.arg(view, 1)});
    return plain;
  }

  bool TakeFactor(NodeId node) {
    const Op op = OpOf(graph_, node);
    if ((op != Op::kMul && op != Op::kDiv) || !graph_.value_arg(node, 0) ||
        graph_.type(graph_.operand(node, 0)) != graph_.type(graph_.result(node)))
      return false;
    const Arg number = Splat(match_, graph_.arg(node, 1));
    const double factor = !number.is_number() ? 0
                          : op == Op::kMul    ? number.number()
                                              : 1 / number.number();
    const bool is_ordinary = factor > 1e-4 && factor < 1e4;
    if (is_ordinary) scale_ *= factor;
    return is_ordinary;
  }

  // An operand of a product with that result, as [batch, heads, rows, columns].
  Arg InFrame(Arg tensor, const Ints& places, Ints shape) {
    if (!add_.status().ok()) return {};
    Ints own(shape.size(), 1);
    for (size_t i = 0; i < places.size(); ++i) own[places[i]] = TypeOf(tensor).shape[i];
    Ints order(places.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t dim) { return places[dim]; });
    if (!std::ranges::is_sorted(order)) tensor = add_(Op::kPermute, {tensor, order});
    std::copy(own.end() - 2, own.end(), shape.end() - 2);
    return Reshape(Expand(Reshape(tensor, own), shape),
                   {written_.frame[0], written_.frame[1], shape[shape.size() - 2], shape.back()});
  }

  // Transposes them next to the model's own transpose, so that the two cancel.
  Arg Keys(const Arg& transposed) {
    const BatchedProduct& scores = written_.scores;
    const NodeId node = transposed.is_value() ? graph_.producer(transposed.value()) : NodeId{};
    if (node && OpOf(graph_, node) == Op::kReshape && std::ranges::is_sorted(scores.right.places))
      return add_(Op::kPermute,
                  {InFrame(transposed, scores.right.places, scores.shape), Ints{0, 1, 3, 2}});
    Ints places = scores.right.places;
    const auto last = std::ssize(scores.shape) - 1;
    for (int64_t& place : places) place = place < last - 1 ? place : 2 * last - 1 - place;
    return InFrame(transposed, places, scores.shape);
  }

  // A step's tensor without what only makes it larger.
  ValueId Compact(ValueId value) const {
    for (NodeId node = graph_.producer(value); node && graph_.num_operands(node) > 0 &&
                                               (OpOf(graph_, node) == Op::kExpand || Widens(node));
         node = graph_.producer(value))
      value = graph_.operand(node, 0);
    return value;
  }

  // In four dims that broadcast to the scores'.
  Arg TensorOf(const ScoreStep& step) {
    const Ints& wanted = written_.frame;
    const ValueId value = Compact(step.tensor);
    Ints own = graph_.type(value).shape;
    Ints frame = step.frame;
    for (Ints* shape : {&own, &frame})
      shape->insert(shape->begin(), std::max<size_t>(frame.size(), 3) - shape->size(), 1);
    if (frame == wanted) return Reshape(value, own);
    const int64_t rows = own[own.size() - 2];
    const bool keeps_rows = frame[frame.size() - 2] == wanted[2];
    const int64_t batch = Product(Ints(own.begin(), own.end() - 2));
    if (keeps_rows && (batch == 1 || (batch == own[0] && batch == wanted[0])))
      return Reshape(value, {batch, 1, rows, own.back()});
    frame.back() = own.back();
    if (keeps_rows) frame[frame.size() - 2] = rows;
    return Reshape(Expand(Reshape(value, own), frame),
                   {wanted[0], wanted[1], keeps_rows ? rows : wanted[2], own.back()});
  }

  // A mask of 16 bits absorbs scores, so it is for those that the model rounded with it.
  DType MaskType() const {
    const auto fits = [&](const ScoreStep& step) {
      if (step.kind == Kind::kFill)
        return std::isinf(step.number) || -step.number <= Info(dtype_).max_finite;
      return step.kind != Kind::kAdd || step.is_rounded;
    };
    return std::ranges::all_of(written_.steps, fits) ? dtype_ : ComputeDType(dtype_);
  }

  // Kernels skip only the keys at -inf. In a row that sees any key, the hidden ones may have that.
  void HideForGood(DType dtype) {
    const Arg hidden = add_(Op::kLt, {mask_, dtype == DType::kF16 ? -65000.0 : -0x1p29});
    const Arg skipped = add_(Op::kLogicalAnd, {hidden, AnyKey(add_(Op::kLogicalNot, {hidden}))});
    mask_ = add_(Op::kWhere, {skipped, -HUGE_VAL, mask_});
  }

  // Does to a mask of zeros what was done to the scores, and gives the query that goes with it.
  Arg Replay(Arg query) {
    const DType dtype = MaskType();
    const Arg no_dims = Ints(0, 0);
    const auto number = [&](double fill) { return add_(Op::kFull, {no_dims, fill, dtype}); };
    const bool needs_numbers = std::ranges::any_of(written_.steps, [](const ScoreStep& step) {
      return step.kind == Kind::kAdd || (step.kind == Kind::kFill && !std::isinf(step.number));
    });
    for (const ScoreStep& step : written_.steps) {
      const Arg tensor = step.tensor ? TensorOf(step) : Arg();
      switch (step.kind) {
        case Kind::kScale:
          scale_ *= step.number;
          if (!mask_.is_none()) mask_ = add_(Op::kMul, {mask_, step.number});
          break;
        case Kind::kRowScale: {
          const Op op = step.inverted ? Op::kDiv : Op::kMul;
          query = add_.Cast(add_(op, {query, tensor}), dtype_);
          if (!mask_.is_none()) mask_ = add_.Cast(add_(op, {mask_, tensor}), dtype);
          break;
        }
        case Kind::kAdd: {
          Arg term = add_.Cast(tensor, dtype);
          if (step.number != 1) term = add_(Op::kMul, {term, step.number});
          mask_ = mask_.is_none() ? term : add_(Op::kAdd, {mask_, term});
          break;
        }
        case Kind::kFill: {
          const Arg open = step.inverted ? tensor : add_(Op::kLogicalNot, {tensor});
          open_ = open_.is_none() ? open : add_(Op::kLogicalAnd, {open_, open});
          if (needs_numbers)
            mask_ =
                add_(Op::kWhere, {open, mask_.is_none() ? number(0) : mask_, number(step.number)});
          break;
        }
      }
    }
    if (written_.has_finite_fill || written_.extremes == Extremes::kOneNumber) HideForGood(dtype);
    if (written_.has_finite_fill) {
      // In a row that was filled all over, no score counts.
      query = add_(Op::kMul, {query, add_.Cast(AnyKey(open_), dtype_)});
      return add_(AbsorbedOp(), {query, mask_, "unscored"});
    }
    const Extremes extremes = written_.extremes;
    if (extremes >= Extremes::kOneNumber)
      return add_(AbsorbedOp(), {query, mask_, extremes == Extremes::kAny ? "any" : "alike"});
    return query;
  }

  Match& match_;
  const WrittenAttention& written_;
  const Graph& graph_ = match_.graph();
  MatchWriter add_{match_};
  DType dtype_ = DType::kF32;
  double scale_ = 1;
  Arg mask_;  // what is added to the scores
  Arg open_;  // whether no mask has replaced a score
};

Arg IsWrittenAttention(const Match& match, ValueId result) {
  return ReadAttention(match, result).has_value();
}

absl::StatusOr<Arg> FusedAttention(Match& match, ValueId result) {
  const std::optional<WrittenAttention> written = ReadAttention(match, result);
  if (!written) return Invalid("expected the result of attention that is written out");
  return AttentionBuilder(match, *written).Build();
}

}  // namespace

void AddAttentionFunctions(RegistryContents& contents) {
  DefineFunction(contents, "is_attention", IsWrittenAttention, kLooksFar);
  DefineFunction(contents, "fused_attention", FusedAttention, kLooksFar);
}

}  // namespace graphopt
