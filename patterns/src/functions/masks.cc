#include "patterns/src/functions/masks.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/sizes/size_expr.h"
#include "patterns/src/engine/folder.h"
#include "patterns/src/functions/functions.h"

namespace graphopt {
namespace {

// Twice the longest way from a mask to its aranges in the models of transformers.
constexpr int kMostMaskDepth = 48;
// Ramps with smaller numbers cannot overflow 64 bits.
constexpr double kLargestOfRamp = 0x1p24;

// a + factor * b
Ramp Combined(Ramp a, const Ramp& b, int64_t factor) {
  a.base = Combine(SizeOp::kAdd, a.base, Combine(SizeOp::kMul, b.base, factor));
  for (size_t i = 0; i < a.steps.size(); ++i) a.steps[i] += factor * b.steps[i];
  return a;
}

Ramp Level(int64_t base, size_t rank) { return {base, Ints(rank, 0)}; }
bool IsLevel(const Ramp& ramp) { return ramp.steps == Ints(ramp.steps.size(), 0); }
bool IsSmall(int64_t number) { return std::fabs(static_cast<double>(number)) < kLargestOfRamp; }
bool IsSmall(const Ramp& ramp) {
  return ramp.base != kBadSize && (IsSymbolic(ramp.base) || IsSmall(ramp.base)) &&
         std::ranges::all_of(ramp.steps, [](int64_t step) { return IsSmall(step); });
}

// The least or the greatest element.
int64_t EndOf(const Ramp& ramp, const Ints& shape, bool greatest) {
  int64_t end = ramp.base;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (ramp.steps[i] != 0 && (ramp.steps[i] > 0) == greatest)
      end = Combine(SizeOp::kAdd, end,
                    Combine(SizeOp::kMul, SubtractSizes(shape[i], 1), ramp.steps[i]));
  }
  return end;
}

// For the few ops that masks are made with. `x` has the arguments in order.
std::optional<double> ElementOf(Op op, const std::vector<double>& x, bool gives_bool) {
  switch (op) {
    case Op::kCast: return x[0];
    case Op::kNeg: return -x[0];
    case Op::kAdd: return x[0] + x[2] * x[1];
    case Op::kSub: return x[0] - x[2] * x[1];
    case Op::kRsub: return x[1] - x[2] * x[0];
    case Op::kMul: return x[0] * x[1];
    case Op::kWhere: return x[0] != 0 ? x[1] : x[2];
    default: break;
  }
  if (!gives_bool) return std::nullopt;
  switch (op) {
    case Op::kEq: return x[0] == x[1];
    case Op::kNe: return x[0] != x[1];
    case Op::kLt: return x[0] < x[1];
    case Op::kLe: return x[0] <= x[1];
    case Op::kGt: return x[0] > x[1];
    case Op::kGe: return x[0] >= x[1];
    case Op::kLogicalNot:
    case Op::kBitwiseNot: return x[0] == 0;
    case Op::kLogicalAnd:
    case Op::kBitwiseAnd: return x[0] != 0 && x[1] != 0;
    case Op::kLogicalOr:
    case Op::kBitwiseOr: return x[0] != 0 || x[1] != 0;
    default: return std::nullopt;
  }
}

double DataAt(const Tensor& data, int64_t index) {
  return IsFloat(data.dtype()) ? data.GetFloat(index) : static_cast<double>(data.GetInt(index));
}

}  // namespace

Halves Halves::Flipped() const {
  return {Combined(Level(-1, test.steps.size()), test, -1), outside, inside};
}

bool Halves::IsCausal() const {
  if (test.steps.size() < 2) return false;
  Ramp causal = Level(0, test.steps.size() - 2);
  causal.steps.insert(causal.steps.end(), {1, -1});
  return test == causal;
}

std::optional<Ramp> MaskAnalysis::AsRamp(const Maybe& known) {
  if (!known) return std::nullopt;
  if (!known->sides) return known->ramp;
  const auto [inside, outside] = *known->sides;
  if (inside != outside || inside != std::trunc(inside) || std::fabs(inside) >= kLargestOfRamp)
    return std::nullopt;
  return Level(static_cast<int64_t>(inside), known->ramp.steps.size());
}

std::optional<Halves> MaskAnalysis::AsHalves(const Maybe& known) {
  if (!known) return std::nullopt;
  if (known->sides) return Halves{known->ramp, known->sides->first, known->sides->second};
  if (!IsLevel(known->ramp) || IsSymbolic(known->ramp.base)) return std::nullopt;
  const auto number = static_cast<double>(known->ramp.base);
  return Halves{known->ramp, number, number};
}

// Gives a dim of size 1 no step, and a constant no test.
MaskAnalysis::Known MaskAnalysis::Settled(Known known, const Ints& shape) {
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 1) known.ramp.steps[i] = 0;
  }
  if (!known.sides) return known;
  auto& [inside, outside] = *known.sides;
  if (Decide(SizeOp::kLess, EndOf(known.ramp, shape, false), 0) == false) outside = inside;
  if (Decide(SizeOp::kLess, EndOf(known.ramp, shape, true), 0) == true) inside = outside;
  if (inside == outside) known.ramp = Level(0, shape.size());
  return known;
}

std::optional<Halves> MaskAnalysis::HalvesOf(const Arg& arg) {
  return AsHalves(Of(arg, arg.is_value() ? graph_.type(arg.value()).rank() : 0));
}

// As it broadcasts to that rank.
MaskAnalysis::Maybe MaskAnalysis::Of(const Arg& arg, int rank) {
  if (const Arg number = Splat(match_, arg); number.is_number())
    return Known{Level(0, rank), std::pair(number.number(), number.number())};
  if (arg.kind() == Arg::Kind::kInt) return Known{Level(arg.integer(), rank)};
  if (!arg.is_value() || depth_ > kMostMaskDepth) return std::nullopt;
  const ValueId value = arg.value();
  if (!known_.contains(value)) {
    const NodeId node = graph_.producer(value);
    ++depth_;
    const Maybe found = !node                           ? OfData(value)
                        : graph_.num_results(node) == 1 ? OfNode(node)
                                                        : std::nullopt;
    --depth_;
    const TensorType& type = graph_.type(value);
    const bool holds = found && IsSmall(found->ramp) &&
                       (found->sides || type.dtype == DType::kI64 || type.dtype == DType::kI32);
    known_[value] = holds ? Maybe(Settled(*found, type.shape)) : std::nullopt;
  }
  Maybe known = known_[value];
  if (!known || std::ssize(known->ramp.steps) > rank) return std::nullopt;
  known->ramp.steps.insert(known->ramp.steps.begin(), rank - known->ramp.steps.size(), 0);
  return known;
}

// A stored triangle.
MaskAnalysis::Maybe MaskAnalysis::OfData(ValueId value) const {
  const TensorType& type = graph_.type(value);
  if (type.rank() < 2 || !FolderOf(match_).IsConstant(value) || type.numel() < 2)
    return std::nullopt;
  const Tensor& data = graph_.input(value)->data;
  const int64_t columns = type.shape.back();
  const int64_t rows = type.shape[type.rank() - 2];
  Known known{Level(0, type.rank() - 2), std::pair(DataAt(data, 0), DataAt(data, 1))};
  known.ramp.steps.insert(known.ramp.steps.end(), {1, -1});
  for (int64_t i = 0, count = type.numel(); i < count; ++i) {
    const bool inside = i % columns <= i / columns % rows;
    if (DataAt(data, i) != (inside ? known.sides->first : known.sides->second)) return std::nullopt;
  }
  return known;
}

MaskAnalysis::Maybe MaskAnalysis::OfNode(NodeId node) {
  const Op op = OpOf(graph_, node);
  if (IsLibraryOp(op)) return OfLibraryNode(node);
  if (op == Op::kCustom) return std::nullopt;
  if (IsView(op)) return OfView(node);
  if (op == Op::kCat) return Joined(graph_.arg(node, 0).values(), graph_.arg(node, 1).integer());
  if (op == Op::kArange) {
    const Arg start = graph_.arg(node, 0);
    const Arg step = graph_.arg(node, 2);
    if (start.kind() != Arg::Kind::kInt || step.kind() != Arg::Kind::kInt) return std::nullopt;
    return Known{{start.integer(), {step.integer()}}};
  }
  if (!graph_.op_def(node).pointwise) return std::nullopt;
  const Maybe of_halves = OfHalves(node);
  return of_halves ? of_halves : OfRamps(node);
}

MaskAnalysis::Maybe MaskAnalysis::OfLibraryNode(NodeId node) {
  const std::string& name = graph_.op_def(node).name;
  const ValueId self = graph_.num_operands(node) > 0 ? graph_.value_arg(node, 0) : ValueId{};
  if (!self) return std::nullopt;
  const Ints& shape = graph_.type(graph_.result(node)).shape;
  const Ints& own = graph_.type(self).shape;
  const int rank = static_cast<int>(shape.size());
  if (name == "aten.diff.default") {
    if (graph_.arg(node, 1) != 1 || !graph_.arg(node, 4).is_none()) return std::nullopt;
    const int dim = *WrapDim(graph_.arg(node, 2).integer(), rank);
    const ValueId before = graph_.value_arg(node, 3);
    const std::optional<Ramp> ramp = AsRamp(before ? Joined({before, self}, dim) : Of(self, rank));
    return ramp ? Maybe(Known{Level(ramp->steps[dim], rank)}) : std::nullopt;
  }
  if (name == "aten.repeat.default") {
    Maybe known = Of(self, rank);
    for (int i = 1; known && i <= std::ssize(own); ++i) {
      if (known->ramp.steps[rank - i] != 0 && shape[rank - i] != own[own.size() - i])
        return std::nullopt;
    }
    return known;
  }
  const bool picks = name == "aten.index.Tensor" || name == "aten.gather.default";
  const bool adds = name == "aten.cumsum.default";
  const bool lower = name == "aten.tril.default";
  if (!picks && !adds && !lower && name != "aten.triu.default") return std::nullopt;
  const std::optional<Halves> halves = HalvesOf(self);
  if (!halves || !halves->is_constant() || (adds && halves->inside != 0)) return std::nullopt;
  if (picks || adds) return Known{Level(0, rank), std::pair(halves->inside, halves->inside)};
  Ramp below = Level(graph_.arg(node, 1).integer(), rank - 2);
  below.steps.insert(below.steps.end(), {1, -1});
  return Known{lower ? below : Combined(Level(0, rank), below, -1), std::pair(halves->inside, 0.0)};
}

MaskAnalysis::Maybe MaskAnalysis::OfView(NodeId node) {
  const Op op = OpOf(graph_, node);
  const Ints& shape = graph_.type(graph_.result(node)).shape;
  const Ints& own = graph_.type(graph_.operand(node, 0)).shape;
  const int rank = static_cast<int>(own.size());
  if (op == Op::kExpand) return Of(graph_.operand(node, 0), static_cast<int>(shape.size()));
  Maybe known = Of(graph_.operand(node, 0), rank);
  if (!known) return known;
  const Ints steps = std::exchange(known->ramp.steps, Ints(shape.size(), 0));
  if (steps == Ints(rank, 0)) return known;
  if (op == Op::kPermute) {
    const Ints dims = *WrapDims(graph_.arg(node, 1).ints(), rank);
    for (int i = 0; i < rank; ++i) known->ramp.steps[i] = steps[dims[i]];
    return known;
  }
  if (op == Op::kReshape) {
    // Only dims of size 1 may come and go.
    size_t from = 0;
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1) continue;
      while (from < own.size() && own[from] == 1) ++from;
      if (from == own.size() || own[from] != shape[i]) return std::nullopt;
      known->ramp.steps[i] = steps[from++];
    }
    return known;
  }
  if (op != Op::kSlice && op != Op::kSelect && op != Op::kNarrow) return std::nullopt;
  const int dim = *WrapDim(graph_.arg(node, 1).integer(), rank);
  int64_t start = graph_.arg(node, 2).is_none() ? 0 : graph_.arg(node, 2).integer();
  const std::optional<bool> from_end = Decide(SizeOp::kLess, start, 0);
  if (!from_end || (op == Op::kSlice && graph_.arg(node, 4) != 1)) return std::nullopt;
  if (*from_end) start = Combine(SizeOp::kMax, Combine(SizeOp::kAdd, start, own[dim]), 0);
  known->ramp = {Combine(SizeOp::kAdd, known->ramp.base, Combine(SizeOp::kMul, start, steps[dim])),
                 steps};
  if (op == Op::kSelect) known->ramp.steps.erase(known->ramp.steps.begin() + dim);
  return known;
}

// Two ramps, of which the second goes on where the first ends.
MaskAnalysis::Maybe MaskAnalysis::Joined(const std::vector<ValueId>& parts, int64_t dim) {
  if (parts.size() != 2) return std::nullopt;
  const int rank = graph_.type(parts[0]).rank();
  if (graph_.type(parts[1]).rank() != rank) return std::nullopt;
  const int along = *WrapDim(dim, rank);
  std::optional<Ramp> first = AsRamp(Of(parts[0], rank));
  std::optional<Ramp> second = AsRamp(Of(parts[1], rank));
  if (!first || !second) return std::nullopt;
  const int64_t length = graph_.type(parts[0]).shape[along];
  if (length == 1) first->steps[along] = SubtractSizes(second->base, first->base);
  if (!IsSmall(*first)) return std::nullopt;
  if (graph_.type(parts[1]).shape[along] == 1) second->steps[along] = first->steps[along];
  const int64_t end =
      Combine(SizeOp::kAdd, first->base, Combine(SizeOp::kMul, length, first->steps[along]));
  return *second == Ramp{end, first->steps} ? Maybe(Known{*first}) : std::nullopt;
}

MaskAnalysis::Maybe MaskAnalysis::OfRamps(NodeId node) {
  const Op op = OpOf(graph_, node);
  const int rank = graph_.type(graph_.result(node)).rank();
  const Args args = graph_.args(node);
  const auto is_float = [&](const Arg& arg) {
    return arg.is_value() ? IsFloat(graph_.type(arg.value()).dtype)
                          : arg.kind() == Arg::Kind::kFloat;
  };
  if (std::ranges::any_of(args, is_float)) return std::nullopt;
  const std::optional<Ramp> a = AsRamp(Of(args[0], rank));
  if (!a) return std::nullopt;
  if (op == Op::kCast) return Known{*a};
  if (op == Op::kNeg) return Known{Combined(Level(0, rank), *a, -1)};
  const std::optional<Ramp> b = args.size() < 2 ? std::nullopt : AsRamp(Of(args[1], rank));
  if (!b || (args.size() > 2 && args[2] != 1)) return std::nullopt;
  const Ramp difference = Combined(*a, *b, -1);
  switch (op) {
    case Op::kAdd: return Known{Combined(*a, *b, 1)};
    case Op::kSub: return Known{difference};
    case Op::kGe: return Known{difference, std::pair(1.0, 0.0)};
    case Op::kLt: return Known{difference, std::pair(0.0, 1.0)};
    case Op::kLe: return Known{Combined(*b, *a, -1), std::pair(1.0, 0.0)};
    case Op::kGt: return Known{Combined(*b, *a, -1), std::pair(0.0, 1.0)};
    default: return std::nullopt;
  }
}

// A pointwise op on tensors that are all cut by one test.
MaskAnalysis::Maybe MaskAnalysis::OfHalves(NodeId node) {
  const Op op = OpOf(graph_, node);
  const TensorType& type = graph_.type(graph_.result(node));
  const Args args = graph_.args(node);
  std::optional<Ramp> test;
  std::vector<double> insides;
  std::vector<double> outsides;
  for (size_t i = 0; i < (op == Op::kCast ? 1 : args.size()); ++i) {
    std::optional<Halves> halves = AsHalves(Of(args[i], type.rank()));
    if (!halves) return std::nullopt;
    if (!halves->is_constant()) {
      if (test && halves->test != *test) halves = halves->Flipped();
      if (test && halves->test != *test) return std::nullopt;
      test = halves->test;
    }
    insides.push_back(halves->inside);
    outsides.push_back(halves->outside);
  }
  // Every dtype holds 0 and 1, so that promoting them changes nothing.
  const auto is_bit = [](double number) { return number == 0 || number == 1; };
  const auto of = [&](const std::vector<double>& operands) -> std::optional<double> {
    const auto others = std::ranges::count_if(operands, std::not_fn(is_bit));
    const std::optional<double> element = ElementOf(op, operands, type.dtype == DType::kBool);
    if (!element || (others > 1 && op != Op::kWhere)) return std::nullopt;
    return CastNumber(*element, type.dtype).number();
  };
  const std::optional<double> inside = of(insides);
  const std::optional<double> outside = of(outsides);
  if (!inside || !outside) return std::nullopt;
  return Known{test.value_or(Level(0, type.rank())), std::pair(*inside, *outside)};
}

}  // namespace graphopt
