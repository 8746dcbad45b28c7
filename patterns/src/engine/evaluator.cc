#include "patterns/src/engine/evaluator.h"

#include <algorithm>
#include <compare>
#include <iterator>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "ir/internal/core/limits.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/ops/signature.h"
#include "ir/internal/sizes/size_expr.h"

namespace graphopt {
namespace {

using ExprKind = Expr::Kind;

bool IsInteger(const Arg& arg) { return arg.is_number() && arg.kind() != Arg::Kind::kFloat; }
bool IsInts(const Arg& arg) { return arg.kind() == Arg::Kind::kInts; }
bool IsList(const Arg& arg) { return IsInts(arg) || arg.kind() == Arg::Kind::kValues; }

Args Items(const Arg& list) {
  return IsInts(list) ? Args(list.ints().begin(), list.ints().end())
                      : Args(list.values().begin(), list.values().end());
}

int64_t Length(const Arg& arg) {
  return IsInts(arg) ? std::ssize(arg.ints()) : IsList(arg) ? std::ssize(arg.values()) : 0;
}

absl::StatusOr<Arg> MakeList(std::span<const Arg> items) {
  Ints ints;
  std::vector<ValueId> values;
  for (const Arg& item : items) {
    if (item.is_value()) values.push_back(item.value());
    if (IsInteger(item)) ints.push_back(item.integer());
  }
  if (ints.size() == items.size()) return Arg(std::move(ints));
  if (values.size() == items.size()) return Arg(std::move(values));
  return Invalid("a list holds either integers or tensors");
}

absl::Status Unproved(const Arg& a, const Arg& b) {
  return absl::OutOfRangeError(
      Cat("the answer for ", a, " and ", b, " depends on a symbolic size"));
}

absl::StatusOr<Arg> Index(const Arg& list, const Arg& index) {
  if (!IsList(list) || !IsInteger(index)) return Invalid("cannot index ", list, " by ", index);
  const int64_t position = index.integer() + (index.integer() < 0 ? Length(list) : 0);
  if (position < 0 || position >= Length(list)) return Invalid("no item ", index, " in ", list);
  return IsInts(list) ? Arg(list.ints()[position]) : Arg(list.values()[position]);
}

absl::StatusOr<Arg> Slice(const Arg& list, const Arg& start, const Arg& end) {
  const auto is_bound = [](const Arg& bound) { return bound.is_none() || IsInteger(bound); };
  if (!IsList(list) || !is_bound(start) || !is_bound(end)) return Invalid("cannot slice ", list);
  if (IsSymbolicArg(start) || IsSymbolicArg(end)) return Unproved(start, end);
  const Args items = Items(list);
  const int64_t size = std::ssize(items);
  const auto resolve = [&](const Arg& bound, int64_t otherwise) {
    if (bound.is_none()) return otherwise;
    return std::clamp<int64_t>(bound.integer() + (bound.integer() < 0 ? size : 0), 0, size);
  };
  const int64_t first = resolve(start, 0);
  return MakeList(std::span(items).subspan(first, std::max(resolve(end, size), first) - first));
}

// Of two integers, or for equality of two lists of them. It must hold, or fail, at every size.
absl::StatusOr<bool> CompareSizes(ExprKind kind, const Arg& a, const Arg& b) {
  std::optional<bool> holds;
  if (IsInts(a)) {
    holds = SameSizes(a.ints(), b.ints());
  } else if (IsInteger(a) && IsInteger(b)) {
    const bool swap = kind == ExprKind::kGreater || kind == ExprKind::kLessEqual;
    holds = Decide(
        kind == ExprKind::kEqual || kind == ExprKind::kNotEqual ? SizeOp::kEqual : SizeOp::kLess,
        (swap ? b : a).integer(), (swap ? a : b).integer());
  }
  if (!holds) return Unproved(a, b);
  return *holds ==
         (kind == ExprKind::kEqual || kind == ExprKind::kLess || kind == ExprKind::kGreater);
}

absl::StatusOr<bool> Compare(ExprKind kind, const Arg& a, const Arg& b, bool symbolic) {
  const bool numbers = a.is_number() && b.is_number();
  const bool lists =
      IsInts(a) && IsInts(b) && (kind == ExprKind::kEqual || kind == ExprKind::kNotEqual);
  if (symbolic && (numbers || lists) && (IsSymbolicArg(a) || IsSymbolicArg(b)))
    return CompareSizes(kind, a, b);
  if (!numbers) {
    if (kind == ExprKind::kEqual || kind == ExprKind::kNotEqual)
      return (a == b) == (kind == ExprKind::kEqual);
    return Invalid("cannot order ", a, " and ", b);
  }
  const std::partial_ordering order =
      IsInteger(a) && IsInteger(b) ? a.integer() <=> b.integer() : a.number() <=> b.number();
  switch (kind) {
    case ExprKind::kEqual: return std::is_eq(order);
    case ExprKind::kNotEqual: return std::is_neq(order);
    case ExprKind::kLess: return std::is_lt(order);
    case ExprKind::kLessEqual: return std::is_lteq(order);
    case ExprKind::kGreater: return std::is_gt(order);
    default: return std::is_gteq(order);
  }
}

absl::StatusOr<Arg> IntegerArithmetic(ExprKind kind, int64_t a, int64_t b) {
  const int64_t result =
      kind == ExprKind::kAdd ? Combine(SizeOp::kAdd, a, b)
      : kind == ExprKind::kSubtract
          ? SubtractSizes(a, b)
          : Combine(kind == ExprKind::kMultiply ? SizeOp::kMul : SizeOp::kFloorDiv, a, b);
  if (result != kBadSize) return Arg(result);
  if (IsSymbolic(a) || IsSymbolic(b)) return WhyBadSize(a, b);
  return Invalid("integer overflow or division by zero");
}

// Lists join with + and repeat with *.
absl::StatusOr<Arg> ListArithmetic(ExprKind kind, const Arg& a, const Arg& b) {
  constexpr int64_t kMaxItems = 1 << 20;
  const bool joins = kind == ExprKind::kAdd && IsList(b);
  if (!joins && (kind != ExprKind::kMultiply || !IsInteger(b)))
    return Invalid("cannot combine ", a, " and ", b);
  if (!joins && IsSymbolicArg(b)) return Unproved(a, b);
  if (joins ? Length(a) + Length(b) > kMaxItems
            : Length(a) > 0 && b.integer() > kMaxItems / Length(a))
    return AboveLimit("a list", kMaxItems, "items");
  const Args left = Items(a);
  Args items = joins ? Items(b) : Args{};
  for (int64_t i = 0; !left.empty() && i < (joins ? 1 : b.integer()); ++i)
    items.insert(joins ? items.begin() : items.end(), left.begin(), left.end());
  return MakeList(items);
}

absl::StatusOr<Arg> ConstantArithmetic(ExprKind kind, const Arg& a, const Arg& b) {
  if (IsList(a)) return ListArithmetic(kind, a, b);
  if (IsInteger(a) && IsInteger(b) && kind != ExprKind::kDivide)
    return IntegerArithmetic(kind, a.integer(), b.integer());
  if (!a.is_number() || !b.is_number() || kind == ExprKind::kFloorDivide)
    return Invalid("cannot combine ", a, " and ", b);
  if (IsSymbolicArg(a) || IsSymbolicArg(b)) return Unproved(a, b);
  switch (kind) {
    case ExprKind::kAdd: return Arg(a.number() + b.number());
    case ExprKind::kSubtract: return Arg(a.number() - b.number());
    case ExprKind::kMultiply: return Arg(a.number() * b.number());
    default: return Arg(a.number() / b.number());
  }
}

// Whether Test() computes the expression itself.
bool IsCondition(ExprKind kind) {
  return kind == ExprKind::kNot || kind == ExprKind::kAnd || kind == ExprKind::kOr ||
         kind >= ExprKind::kEqual;
}

// The value of a name or a literal, without a copy. Null for any other expression.
const Arg* Stored(const Expr& expr, std::span<Arg> frame) {
  if (expr.kind == ExprKind::kName) return &frame[expr.slot];
  return expr.kind == ExprKind::kLiteral ? &expr.literal : nullptr;
}

}  // namespace

absl::StatusOr<Arg> Evaluator::Evaluate(const Expr& expr, std::span<Arg> frame) {
  absl::StatusOr<Arg> value = Compute(expr, frame);
  if (value.ok()) steps += 1 + Length(*value);
  if (steps > kMaxRuleSteps) value = AboveLimit("the rule", kMaxRuleSteps, "steps");
  return value;
}

[[gnu::always_inline]] inline absl::StatusOr<Arg> Evaluator::Compute(const Expr& expr,
                                                                     std::span<Arg> frame) {
  // Most calls ask one thing of one name.
  if (expr.kind == ExprKind::kFunction && expr.children.size() == 1) {
    if (const Arg* only = Stored(expr.children[0], frame)) return CallFunction(expr, {only, 1});
  }
  if (const Arg* stored = Stored(expr, frame)) return *stored;
  if (IsCondition(expr.kind)) return Test(expr, frame);
  if (expr.kind == ExprKind::kIf) {
    GO_ASSIGN_OR_RETURN(const bool condition, Test(expr.children[0], frame));
    return Evaluate(expr.children[condition ? 1 : 2], frame);
  }
  return expr.kind == ExprKind::kFor ? ComputeItems(expr, frame) : ComputeFromChildren(expr, frame);
}

absl::StatusOr<Arg> Evaluator::ComputeItems(const Expr& loop, std::span<Arg> frame) {
  GO_ASSIGN_OR_RETURN(const Arg list, Evaluate(loop.children[0], frame));
  if (!IsList(list)) return Invalid("expected a list after 'in', found ", list);
  Args items = Items(list);
  for (Arg& item : items) {
    frame[loop.slot] = item;
    GO_ASSIGN_OR_RETURN(item, Evaluate(loop.children[1], frame));
  }
  return MakeList(items);
}

absl::StatusOr<Arg> Evaluator::ComputeFromChildren(const Expr& expr, std::span<Arg> frame) {
  const size_t size =
      expr.kind == ExprKind::kDefinition ? expr.definition->num_slots : expr.children.size();
  if (depth_ == operands_.size()) operands_.emplace_back();
  if (operands_[depth_].size() < size) operands_[depth_].resize(size);
  const std::span<Arg> operands(operands_[depth_++].data(), size);
  const absl::Cleanup leave = [this] { --depth_; };
  auto operand = operands.begin();
  for (const Expr& child : expr.children) {
    if (const Arg* stored = Stored(child, frame)) {
      // A plain copy, and so far cheaper than making the items.
      steps += Length(*stored) / 64;
      *operand++ = *stored;
    } else {
      absl::StatusOr<Arg> value = Evaluate(child, frame);
      if (!value.ok()) return value;
      *operand++ = *std::move(value);
    }
  }
  return expr.kind == ExprKind::kFunction ? CallFunction(expr, operands) : Apply(expr, operands);
}

absl::StatusOr<bool> Evaluator::Test(const Expr& expr, std::span<Arg> frame) {
  if (expr.kind >= ExprKind::kEqual) {
    return With(expr.children[0], frame, [&](const Arg& a) {
      return With(expr.children[1], frame,
                  [&](const Arg& b) { return Compare(expr.kind, a, b, symbolic); });
    });
  }
  if (IsCondition(expr.kind)) {
    GO_ASSIGN_OR_RETURN(const bool first, Test(expr.children[0], frame));
    if (expr.kind == ExprKind::kNot) return !first;
    return first == (expr.kind == ExprKind::kOr) ? first : Test(expr.children[1], frame);
  }
  return With(expr, frame, [](const Arg& value) -> absl::StatusOr<bool> {
    if (value.kind() == Arg::Kind::kBool) return value.flag();
    return Invalid("expected True or False, found ", value);
  });
}

template <typename F>
absl::StatusOr<bool> Evaluator::With(const Expr& expr, std::span<Arg> frame, const F& test) {
  if (const Arg* stored = Stored(expr, frame)) return test(*stored);
  const absl::StatusOr<Arg> value = Evaluate(expr, frame);
  if (!value.ok()) return value.status();
  return test(*value);
}

absl::StatusOr<Arg> Evaluator::CallFunction(const Expr& call, std::span<const Arg> operands) {
  asked_far = asked_far || !call.function->local;
  if (symbolic && !call.function->takes_symbols &&
      !SymbolicSizesIn(match_.graph(), {operands.begin(), operands.end()}).empty())
    return absl::OutOfRangeError(Cat(call.text, " cannot take symbolic sizes"));
  absl::StatusOr<Arg> result = call.function->call(match_, operands);
  if (!result.ok()) result = At(result.status(), call.text);
  return result;
}

absl::Status Evaluator::Let(const Statement& statement, std::span<Arg> frame) {
  GO_ASSIGN_OR_RETURN(Arg value, Evaluate(statement.expr, frame));
  if (statement.slots.size() == 1) {
    frame[statement.slots[0]] = std::move(value);
    return absl::OkStatus();
  }
  const Args items = IsList(value) ? Items(value) : Args{};
  if (items.size() != statement.slots.size()) {
    return Invalid("expected ", statement.slots.size(), " values in 'let ", statement.text, "'");
  }
  for (size_t i = 0; i < items.size(); ++i) frame[statement.slots[i]] = items[i];
  return absl::OkStatus();
}

absl::StatusOr<Arg> Evaluator::Apply(const Expr& expr, std::span<Arg> operands) {
  switch (expr.kind) {
    case ExprKind::kList: return MakeList(operands);
    case ExprKind::kOp:
      // So that a loop which adds nodes stops before they fill memory.
      steps += 8;
      return AddNode(expr.op, operands);
    case ExprKind::kDefinition:
      for (const Statement& let : expr.definition->lets) GO_RETURN_IF_ERROR(Let(let, operands));
      return Evaluate(expr.definition->result, operands);
    case ExprKind::kIndex: return Index(operands[0], operands[1]);
    case ExprKind::kSlice: return Slice(operands[0], operands[1], operands[2]);
    default: break;
  }
  if (std::ranges::any_of(operands, &Arg::is_value)) return TensorArithmetic(expr.kind, operands);
  if (expr.kind == ExprKind::kNegate)
    return ConstantArithmetic(ExprKind::kMultiply, operands[0], -1);
  return ConstantArithmetic(expr.kind, operands[0], operands[1]);
}

absl::StatusOr<Arg> Evaluator::TensorArithmetic(ExprKind kind, std::span<Arg> operands) {
  if (!building) return Invalid("arithmetic on tensors adds a node, which a check cannot do");
  // PyTorch, and so every pattern, has the number second.
  if ((kind == ExprKind::kAdd || kind == ExprKind::kMultiply) && !operands[0].is_value()) {
    std::swap(operands[0], operands[1]);
  }
  switch (kind) {
    case ExprKind::kNegate: return AddNode(IdOf(Op::kNeg), operands);
    case ExprKind::kAdd: return AddNode(IdOf(Op::kAdd), operands);
    case ExprKind::kSubtract: return AddNode(IdOf(Op::kSub), operands);
    case ExprKind::kMultiply: return AddNode(IdOf(Op::kMul), operands);
    case ExprKind::kDivide: return AddNode(IdOf(Op::kDiv), operands);
    default: return Invalid("'//' takes integers, not tensors");
  }
}

absl::StatusOr<Arg> Evaluator::AddNode(OpId op, std::span<Arg> operands) {
  return match_.Add(op, Args(std::make_move_iterator(operands.data()),
                             std::make_move_iterator(operands.data() + operands.size())));
}

std::string Evaluator::WhyFalse(const Expr& expr, std::span<Arg> frame) {
  if (expr.kind == ExprKind::kAnd) {
    return WhyFalse(expr.children[Test(expr.children[0], frame).value_or(false) ? 1 : 0], frame);
  }
  const bool negated = expr.kind == ExprKind::kNot;
  const Expr& part = negated ? expr.children[0] : expr;
  std::vector<std::string> facts;
  for (const Expr& child : part.children) {
    if (child.kind == ExprKind::kLiteral || child.text.empty()) continue;
    const absl::StatusOr<Arg> value = Evaluate(child, frame);
    if (value.ok() && !value->is_value() && value->kind() != Arg::Kind::kValues) {
      facts.push_back(Cat(child.text, " is ", *value));
    }
  }
  return Cat(part.text.empty() ? "the check" : part.text, negated ? " is true" : " is false",
             facts.empty() ? "" : Cat(" (", Join(facts), ")"));
}

}  // namespace graphopt
