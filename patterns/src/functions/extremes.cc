#include "patterns/src/functions/extremes.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <string_view>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/attend.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

// Twice the longest way from a bias to its weights in the models of transformers.
constexpr int kMostDepth = 48;
// What a symbolic size counts as.
constexpr double kLongest = 0x1p16;
// Up to here, f32 keeps five bits of a score's fraction.
constexpr double kLargestModerate = 0x1p18;
// Of any positive f64.
constexpr double kLeastLogarithm = -1075;

// Each element of their results is one of their operands', or zero.
constexpr std::string_view kPicking =
    "cat stack roll flip repeat repeat_interleave tile copy slice_scatter select_scatter split "
    "split_with_sizes chunk unbind index index_select gather take_along_dim embedding tril triu "
    "diag_embed constant_pad_nd pad where masked_fill maximum minimum amax amin";
constexpr std::string_view kProducts =
    "mm bmm matmul linear addmm baddbmm einsum tensordot outer convolution conv1d conv2d";
constexpr std::string_view kNorms = "native_layer_norm rms_norm group_norm native_group_norm";
// Their results are hardly larger than their first operands.
constexpr std::string_view kShrinking = "relu gelu silu log_sigmoid mean dropout native_dropout";
constexpr std::string_view kWithinOne = "tanh sigmoid sin cos erf sign softmax _safe_softmax";

bool IsAmong(std::string_view name, std::string_view names) {
  return std::ranges::any_of(std::views::split(names, ' '),
                             [&](const auto& word) { return std::ranges::equal(word, name); });
}

bool IsPoint(const Numbers& x) { return !x.apart && x.least == x.most; }

// A NaN among them says that nothing is known.
Numbers Between(std::initializer_list<double> ends) {
  if (std::ranges::any_of(ends, [](double end) { return std::isnan(end); })) return {};
  return {std::min(ends), std::max(ends)};
}

// Without a number apart.
Numbers Hull(const Numbers& x) {
  return x.apart ? Between({x.least, x.most, *x.apart - x.spread, *x.apart + x.spread}) : x;
}

double Magnitude(const Numbers& x) { return std::max(-Hull(x).least, Hull(x).most); }
Numbers Within(double magnitude) { return Between({-magnitude, magnitude}); }

// The lower of two numbers, if that is what a mask would use.
Numbers SetApart(const Numbers& x) {
  if (x.apart || !x.only_ends || x.least > kFarFromZero) return x;
  const double rest = IsPoint(x) ? 0 : x.most;
  return {rest, rest, false, x.least};
}

// Leaves `a` the lowest number apart, and `b` none.
void KeepOneApart(Numbers& a, Numbers& b) {
  if (b.apart && (!a.apart || *b.apart < *a.apart)) std::swap(a, b);
  b = Hull(b);
}

Numbers Either(Numbers a, Numbers b) {
  a = SetApart(a);
  b = SetApart(b);
  if (a.apart == b.apart) b.apart.reset();
  a.spread = b.spread = std::max(a.spread, b.spread);
  KeepOneApart(a, b);
  return {std::min(a.least, b.least), std::max(a.most, b.most), IsPoint(a) && IsPoint(b), a.apart,
          a.spread};
}

Numbers Logarithm(const Numbers& x, double (*log)(double)) {
  if (x.least != 0) return Between({log(x.least), log(x.most)});
  const double top = log(x.most);
  return {x.only_ends ? top : kLeastLogarithm, top, false, -HUGE_VAL};
}

Numbers Reciprocal(const Numbers& x) {
  if (IsPoint(x)) return Only(1 / x.least);
  return x.least > 0 || x.most < 0 ? Between({1 / x.least, 1 / x.most}) : Numbers{};
}

Numbers Absolute(const Numbers& x) { return {std::max({0.0, x.least, -x.most}), Magnitude(x)}; }

Numbers Power(Numbers base, const Numbers& exponent) {
  if (IsPoint(exponent) && std::fmod(exponent.least, 2) == 0) base = Absolute(base);
  if (base.least < 0) return {};
  return Between({std::pow(base.least, exponent.least), std::pow(base.least, exponent.most),
                  std::pow(base.most, exponent.least), std::pow(base.most, exponent.most)});
}

// As a tensor of that dtype holds them.
Numbers Stored(Numbers x, DType dtype) {
  if (!IsFloat(dtype)) {
    x = Hull(x);
    // What is too large wraps around.
    if (!(Magnitude(x) < std::ldexp(1.0, 8 * SizeBytes(dtype) - 1))) return {};
    if (x.least < 0 && dtype == DType::kU8) return {0, UINT8_MAX};
    return {std::trunc(x.least), std::trunc(x.most), x.only_ends};
  }
  x.least = CastNumber(x.least, dtype).number();
  x.most = CastNumber(x.most, dtype).number();
  if (x.apart) x.apart = CastNumber(*x.apart, dtype).number();
  return std::isnan(x.least) || std::isnan(x.most) || std::isnan(x.apart.value_or(0)) ? Numbers{}
                                                                                      : x;
}

double LargestModerate(DType dtype) { return std::min(kLargestModerate, -AbsorbingNumber(dtype)); }
// Between the numbers of that dtype around this one.
double StepAt(double number, DType dtype) {
  return std::ldexp(2.0, std::ilogb(number) - Info(dtype).digits);
}

}  // namespace

Numbers Plus(Numbers a, Numbers b) {
  if (!IsPoint(a) && !IsPoint(b)) {
    a = SetApart(a);
    b = SetApart(b);
  }
  if (a.apart == -HUGE_VAL && b.apart == -HUGE_VAL) b.apart.reset();
  KeepOneApart(a, b);
  Numbers sum = Between({a.least + b.least, a.most + b.most});
  sum.only_ends = a.only_ends && b.only_ends && (IsPoint(a) || IsPoint(b));
  sum.apart = a.apart;
  sum.spread = a.spread + Magnitude(b);
  if (!sum.apart) sum.spread = 0;
  return sum;
}

Numbers Times(Numbers a, Numbers b) {
  if (IsPoint(a)) std::swap(a, b);
  b = Hull(b);
  if (!IsPoint(b) || b.least <= 0) a = Hull(a);
  Numbers product =
      Between({a.least * b.least, a.least * b.most, a.most * b.least, a.most * b.most});
  product.only_ends = a.only_ends && IsPoint(b) && product.most < HUGE_VAL;
  if (a.apart) {
    product.apart = *a.apart * b.least;
    product.spread = a.spread * b.least;
  }
  return product;
}

Extremes ExtremesOf(const Numbers& numbers, DType dtype) {
  const Numbers x = SetApart(Stored(numbers, dtype));
  if (std::max(-x.least, x.most) >= LargestModerate(dtype)) return Extremes::kAny;
  if (!x.apart) return Extremes::kNone;
  if (std::isinf(*x.apart)) return Extremes::kInfinity;
  const bool is_alike =
      2 * x.spread < StepAt(*x.apart, dtype) || *x.apart - x.spread > AbsorbingNumber(dtype);
  return is_alike ? Extremes::kOneNumber : Extremes::kAny;
}

std::optional<double> BlurringNumber(const Numbers& numbers, DType dtype) {
  // As at the least value of f16.
  constexpr double kAbsorbingStep = 32;
  const Numbers x = Stored(numbers, dtype);
  const double lowest = std::min(x.least, x.apart.value_or(0));
  if (std::isinf(lowest) || -lowest < LargestModerate(dtype)) return std::nullopt;
  const double step = StepAt(lowest, dtype);
  return step > 1.0 / kAbsorbingStep && step < kAbsorbingStep ? std::optional(lowest)
                                                              : std::nullopt;
}

Extremes Together(Extremes a, Extremes b) {
  if (a == Extremes::kNone || b == Extremes::kNone) return std::max(a, b);
  return a == Extremes::kInfinity && a == b ? a : Extremes::kAny;
}

ValueId NumberAnalysis::BeforeViewsAndCasts(ValueId value) const {
  for (int depth = 0; depth < kMostDepth && graph_.producer(value); ++depth) {
    const Op op = OpOf(graph_, graph_.producer(value));
    if (op != Op::kCast && !IsView(op)) break;
    value = graph_.operand(graph_.producer(value), 0);
  }
  return value;
}

bool NumberAnalysis::IsScaled(NodeId node) {
  const Op op = node ? OpOf(graph_, node) : Op::kCustom;
  if ((op != Op::kMul && op != Op::kDiv) || !graph_.value_arg(node, 0)) return false;
  const Numbers factor = Of(graph_.arg(node, 1));
  return IsPoint(factor) && Magnitude(op == Op::kMul ? Reciprocal(factor) : factor) < -kFarFromZero;
}

void NumberAnalysis::TakeAsModerate(ValueId value) {
  for (int depth = 0; depth < kMostDepth; ++depth) {
    known_[value] = Within(1);
    const NodeId node = graph_.producer(value);
    const Op op = node ? OpOf(graph_, node) : Op::kCustom;
    const bool is_same =
        op == Op::kReshape || op == Op::kPermute || op == Op::kExpand || op == Op::kCast;
    if (!is_same && !IsScaled(node)) return;
    value = graph_.operand(node, 0);
  }
}

Numbers NumberAnalysis::Of(const Arg& arg) {
  if (const Arg number = Splat(match_, arg); number.is_number())
    return std::isnan(number.number()) ? Numbers{} : Only(number.number());
  if (!arg.is_value()) return IsSymbolicArg(arg) ? Within(kLongest) : Numbers{};
  const ValueId value = arg.value();
  const DType dtype = graph_.type(value).dtype;
  if (dtype == DType::kBool) return {0, 1, true};
  if (!known_.contains(value)) {
    if (depth_ > kMostDepth) return {};
    const NodeId node = graph_.producer(value);
    ++depth_;
    // A norm's statistics are not bounded as its result is.
    const bool is_plain = node && (graph_.result(node) == value || GivesList(OpOf(graph_, node)));
    const Numbers found = !node ? OfInput(value) : is_plain ? OfNode(node) : Numbers{};
    --depth_;
    known_[value] = Stored(found, dtype);
  }
  return known_[value];
}

// A weight is taken to keep its order of magnitude. A buffer of zeros may wait for a mask.
Numbers NumberAnalysis::OfInput(ValueId value) const {
  const Input& input = *graph_.input(value);
  const bool is_learned = input.kind == Input::Kind::kParameter;
  if (!input.data || (graph_.IsWritten(value) && !is_learned))
    return is_learned ? Within(kFarFromZero) : Numbers{};
  Numbers found = is_learned ? Within(1) : Numbers{HUGE_VAL, -HUGE_VAL};
  for (int64_t i = 0, count = input.data.numel(); i < count; ++i) {
    const double number = IsFloat(input.data.dtype()) ? input.data.GetFloat(i)
                                                      : static_cast<double>(input.data.GetInt(i));
    found = {std::min(found.least, number), std::max(found.most, number)};
  }
  const bool is_blank = input.kind == Input::Kind::kBuffer && Magnitude(found) == 0;
  return is_blank || found.least > found.most ? Numbers{} : found;
}

// Integers that a caller gives are flags or positions if they are counted or subtracted.
Numbers NumberAnalysis::OfFlags(const Arg& arg) {
  if (!arg.is_value()) return Of(arg);
  const ValueId source = BeforeViewsAndCasts(arg.value());
  const DType dtype = graph_.type(source).dtype;
  const bool is_given = !graph_.producer(source) && !graph_.input(source)->data;
  return is_given && !IsFloat(dtype) && dtype != DType::kBool ? Numbers{0, 1} : Of(arg);
}

Numbers NumberAnalysis::OfNode(NodeId node) {
  const Op op = OpOf(graph_, node);
  if (op == Op::kCustom) return {};
  const std::string& name = graph_.op_def(node).short_name;
  const std::string_view family = std::string_view(name).substr(0, name.find('.'));
  if (op == Op::kCast || IsView(op)) return Of(graph_.arg(node, 0));
  if (IsAmong(family, kWithinOne)) return Within(1);
  if (IsAmong(family, kPicking)) return OfAnyOperand(node);
  if (IsAmong(family, kProducts)) return OfProduct(node, 0);
  if (IsAmong(family, kNorms)) return OfProduct(node, 1);
  if (IsAmong(family, kShrinking) || family.starts_with("upsample_"))
    return Within(std::max(Magnitude(Of(graph_.arg(node, 0))), 1.0));
  if (family == "cumsum" || op == Op::kSum) {
    const Ints& shape = graph_.type(graph_.operand(node, 0)).shape;
    const auto longest = std::ranges::any_of(shape, [](int64_t size) { return IsSymbolic(size); })
                             ? kLongest
                             : static_cast<double>(shape.empty() ? 1 : std::ranges::max(shape));
    return Times(OfFlags(graph_.arg(node, 0)), {0, longest});
  }
  if (op == Op::kArange) {
    const Numbers start = Of(graph_.arg(node, 0));
    const Numbers end = Of(graph_.arg(node, 1));
    const bool rises = Of(graph_.arg(node, 2)).least > 0;
    return Between({start.least, start.most, rises ? start.least : end.least, end.most});
  }
  return graph_.op_def(node).pointwise ? OfArithmetic(node) : Numbers{};
}

Numbers NumberAnalysis::OfArithmetic(NodeId node) {
  const Args args = graph_.args(node);
  const Op op = OpOf(graph_, node);
  const auto is_float = [&](const Arg& arg) {
    return arg.is_value() && Splat(match_, arg).is_none() &&
           IsFloat(graph_.type(BeforeViewsAndCasts(arg.value())).dtype);
  };
  const bool counts = std::ranges::none_of(args, is_float) &&
                      (op == Op::kSub || op == Op::kRsub ||
                       (op == Op::kMul && args[0].is_value() && args[1].is_value() &&
                        Splat(match_, args[0]).is_none() && Splat(match_, args[1]).is_none()));
  const auto at = [&](int i) { return counts ? OfFlags(args[i]) : Of(args[i]); };
  const Numbers x = Hull(at(0));
  const auto rising = [&](double (*of)(double)) { return Between({of(x.least), of(x.most)}); };
  switch (op) {
    case Op::kAdd: return Plus(at(0), Times(at(1), at(2)));
    case Op::kSub: return Plus(at(0), Times(at(1), Times(at(2), Only(-1))));
    case Op::kRsub: return Plus(at(1), Times(at(0), Times(at(2), Only(-1))));
    case Op::kNeg: return Times(x, Only(-1));
    case Op::kMul: return Times(at(0), at(1));
    case Op::kDiv: return Times(at(0), Reciprocal(Hull(at(1))));
    case Op::kReciprocal: return Reciprocal(x);
    case Op::kAbs: return Absolute(x);
    case Op::kSquare: return Power(x, Only(2));
    case Op::kSqrt: return Power({std::max(x.least, 0.0), x.most}, Only(0.5));
    case Op::kRsqrt: return Power(x, Only(-0.5));
    case Op::kPow: return Power(x, Hull(at(1)));
    case Op::kExp: return rising(std::exp);
    case Op::kExp2: return rising(std::exp2);
    case Op::kFloor: return rising(std::floor);
    case Op::kCeil: return rising(std::ceil);
    case Op::kLog: return Logarithm(x, std::log);
    case Op::kLog2: return Logarithm(x, std::log2);
    case Op::kLog1p: return Logarithm(Plus(x, Only(1)), std::log);
    case Op::kClamp: {
      const Numbers low = args[1].is_none() ? Only(-HUGE_VAL) : Hull(at(1));
      const Numbers high = args[2].is_none() ? Only(HUGE_VAL) : Hull(at(2));
      return {std::min(std::max(x.least, low.least), high.least),
              std::min(std::max(x.most, low.most), high.most)};
    }
    default: return {};
  }
}

// Tensors of another kind than the result are indices or conditions.
Numbers NumberAnalysis::OfAnyOperand(NodeId node) {
  const bool picks_floats = IsFloat(graph_.type(graph_.result(node)).dtype);
  const Op op = OpOf(graph_, node);
  const bool promotes = graph_.op_def(node).pointwise || op == Op::kCat || op == Op::kStack ||
                        op == Op::kCopy || op == Op::kSliceScatter || op == Op::kSelectScatter;
  Numbers found = Only(0);
  const auto take = [&](const Arg& arg) {
    if (promotes || !arg.is_value() || IsFloat(graph_.type(arg.value()).dtype) == picks_floats)
      found = Either(found, Of(arg));
  };
  const Args args = graph_.args(node);
  for (size_t i = op == Op::kWhere ? 1 : 0; i < args.size(); ++i) {
    const Param::Kind kind = graph_.op_def(node).params[i].kind;
    if (kind == Param::Kind::kTensors) {
      for (const ValueId item : args[i].values()) {
        if (item) take(item);
      }
    } else if (!args[i].is_none() &&
               (kind <= Param::Kind::kScalar || kind == Param::Kind::kFloat)) {
      take(args[i]);
    }
  }
  return found;
}

// Of the operands from `first` on, and of factors such as `alpha`.
Numbers NumberAnalysis::OfProduct(NodeId node, int first) {
  double magnitude = 1;
  for (int i = first; i < graph_.num_operands(node); ++i)
    magnitude *= std::max(Magnitude(Of(graph_.operand(node, i))), 1.0);
  const Args args = graph_.args(node);
  for (size_t i = 0; i < args.size(); ++i) {
    if (graph_.op_def(node).params[i].kind == Param::Kind::kScalar)
      magnitude *= std::max(Magnitude(Of(args[i])), 1.0);
  }
  return Within(magnitude);
}

}  // namespace graphopt
