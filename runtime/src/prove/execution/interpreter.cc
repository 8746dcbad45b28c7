// The rule language's expressions, on terms. It follows patterns/src/engine/evaluator.cc.
#include <algorithm>

#include "ir/internal/support/status.h"
#include "runtime/src/check/mentions.h"
#include "runtime/src/prove/execution/execution.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/polynomials.h"

namespace graphopt::prove {
namespace {

using ExprKind = Expr::Kind;

bool IsInteger(const Object& object) {
  return object.is(Object::Kind::kInt) || object.is(Object::Kind::kBool);
}
bool IsList(const Object& object) {
  return object.is(Object::Kind::kInts) || object.is(Object::Kind::kArrays);
}
Term IntegerOf(const Object& object) {
  return object.is(Object::Kind::kBool) ? If(object.term, 1, 0) : object.integer();
}

// Two numbers as integers if both are, and else as floats.
std::pair<Term, Term> Comparable(const Object& a, const Object& b) {
  if (IsInteger(a) && IsInteger(b)) return {IntegerOf(a), IntegerOf(b)};
  return {a.AsNumber().term, b.AsNumber().term};
}

Objects ItemsOf(const Object& list) {
  Objects items;
  if (list.is(Object::Kind::kArrays)) {
    for (const Array& item : list.arrays) items.push_back(Object::Of(item));
  } else {
    for (const Term item : list.items()) items.push_back(Object::Of(item));
  }
  return items;
}

Object ListOf(const Objects& items) {
  Terms integers;
  Arrays arrays;
  for (const Object& item : items) {
    item.is_array() ? arrays.push_back(item.array()) : integers.push_back(IntegerOf(item));
  }
  if (!arrays.empty() && !integers.empty()) throw Impossible{};
  return arrays.empty() ? Object::Of(Shape::Of(integers)) : Object::Of(std::move(arrays));
}

Object Indexed(const Object& list, Term index) {
  if (list.is(Object::Kind::kInts) && index->is_constant() && index->number < 0) {
    Require(AtMost(-index, list.ints.rank));
    return Object::Of(list.ints.FromEnd(static_cast<size_t>(-(index->number + 1))));
  }
  const Objects items = ItemsOf(list);
  if (items.empty()) throw Impossible{};
  return items[DimOf(index, items.size())];
}

Object Sliced(const Object& list, const Object& start, const Object& end) {
  const Objects items = ItemsOf(list);
  const int size = static_cast<int>(items.size());
  const auto resolve = [&](const Object& bound, int otherwise) {
    if (bound.is_none()) return otherwise;
    const int position = Fixed(IntegerOf(bound));
    return std::clamp(position + (position < 0 ? size : 0), 0, size);
  };
  const int first = resolve(start, 0);
  return ListOf({items.begin() + first, items.begin() + std::max(resolve(end, size), first)});
}

Object ListArithmetic(ExprKind kind, const Object& a, const Object& b) {
  if (kind != ExprKind::kAdd && kind != ExprKind::kMultiply) throw Impossible{};
  const Objects left = ItemsOf(a);
  Objects items = kind == ExprKind::kAdd ? ItemsOf(b) : Objects{};
  for (int count = kind == ExprKind::kAdd ? 1 : Fixed(IntegerOf(b)); count > 0; --count)
    items.insert(items.begin(), left.begin(), left.end());
  return ListOf(items);
}

Term Combined(ExprKind kind, Term a, Term b) {
  return kind == ExprKind::kAdd        ? a + b
         : kind == ExprKind::kSubtract ? a - b
         : kind == ExprKind::kMultiply ? a * b
                                       : a / b;
}

Object ConstantArithmetic(ExprKind kind, const Object& a, const Object& b) {
  if (IsList(a)) return ListArithmetic(kind, a, b);
  if (kind == ExprKind::kFloorDivide) {
    const Term divisor = IntegerOf(b);
    Require(Not(Equal(divisor, 0)));
    if (!Decide(Positive(divisor))) throw OutOfReach{"it divides by a negative integer"};
    return Object::Of(Quotient(IntegerOf(a), divisor));
  }
  if (IsInteger(a) && IsInteger(b) && kind != ExprKind::kDivide)
    return Object::Of(Combined(kind, IntegerOf(a), IntegerOf(b)));
  const Object left = a.AsNumber();
  const Object right = b.AsNumber();
  const Scoped domain(Current().domain, left.domain);
  Current().domain.insert(Current().domain.end(), right.domain.begin(), right.domain.end());
  const Term value = Combined(kind, left.term, right.term);
  const Term is_float =
      Or({Bool(kind == ExprKind::kDivide), IsFloat(left.number_kind), IsFloat(right.number_kind)});
  // Integers have one zero.
  return {Object::Kind::kNumber, If(is_float, value, value + 0.0),
          If(is_float, TypeTerm(DType::kF32), TypeTerm(DType::kI64)), Current().domain};
}

Object Coerced(const Param& param, const Object& arg) {
  using enum Param::Kind;
  if (param.optional && arg.is_none()) return arg;
  switch (param.kind) {
    case kTensor: return arg.As(Object::Kind::kArray);
    case kTensors:
      return arg.is(Object::Kind::kInts) && arg.items().empty() ? Object::Of(Arrays{})
                                                                : arg.As(Object::Kind::kArrays);
    case kOperand: return arg.is_array() ? arg : arg.AsNumber();
    case kScalar:
    case kFloat: return arg.AsNumber();
    case kInt: return arg.As(Object::Kind::kInt);
    case kBool: return arg.As(Object::Kind::kBool);
    case kInts:
    case kBools:
      return arg.is_number() ? Object::Of(Shape::Of({arg.integer()})) : arg.As(Object::Kind::kInts);
    case kDType: return arg.As(Object::Kind::kDType);
    case kString: break;
  }
  return arg.As(Object::Kind::kString);
}

// x if known_equal(shape(x), dims) else reshape(x, dims)
bool IsReshapeIfNeeded(const Registry& registry, const Expr& expr) {
  if (expr.kind != ExprKind::kIf || expr.children[2].op != IdOf(Op::kReshape)) return false;
  const Expr& test = expr.children[0];
  const std::vector<Expr>& args = expr.children[2].children;
  const auto same = [](const Expr& a, const Expr& b) {
    return a.kind == ExprKind::kName && b.kind == a.kind && a.slot == b.slot;
  };
  return BuiltinFunctionOf(registry, test) == "known_equal" &&
         BuiltinFunctionOf(registry, test.children[0]) == "shape" &&
         same(test.children[0].children[0], args[0]) && same(test.children[1], args[1]) &&
         same(expr.children[1], args[0]);
}

Object OneOrList(Arrays results) {
  return results.size() == 1 ? Object::Of(results[0]) : Object::Of(std::move(results));
}

}  // namespace

Term Equals(const Object& a, const Object& b, int place) {
  for (const Object* one : {&a, &b}) {
    if (one->is(Object::Kind::kUnknown)) throw OutOfReach{one->text};
  }
  if (a.is_number() && b.is_number()) return std::apply(Equal, Comparable(a, b));
  // Two tensors may be one, which then gives nothing to go on. Empty lists have two kinds.
  const auto maybe = [&] { return Variable(Sort::kBool, Current().Place(place, nullptr, -2)); };
  if (a.kind != b.kind)
    return IsList(a) && IsList(b) && ItemsOf(a).empty() && ItemsOf(b).empty() ? maybe()
                                                                              : Bool(false);
  switch (a.kind) {
    case Object::Kind::kDType: return Equal(a.term, b.term);
    case Object::Kind::kInts: return SameShape(a.ints, b.ints);
    case Object::Kind::kArray:
    case Object::Kind::kArrays:
      return a.arrays == b.arrays                 ? Bool(true)
             : a.arrays.size() == b.arrays.size() ? maybe()
                                                  : Bool(false);
    default: return Bool(a.text == b.text);
  }
}

Arrays ResultsOf(Arrays results, const std::shared_ptr<const Application>& call) {
  for (int i = 0; i < std::ssize(results); ++i) {
    const Array inner = results[i];
    results[i] = MakeArray({inner->dtype, inner->shape, inner->element, inner->shuffled, call, i});
  }
  return results;
}

Arrays Execution::Call(OpId op, Objects args, int place) {
  const OpDef& def = (*registry_.ops())[op];
  if (args.size() != def.params.size()) throw Impossible{};
  for (size_t i = 0; i < args.size(); ++i) args[i] = Coerced(def.params[i], args[i]);
  const auto call = std::make_shared<const Application>(Application{op, std::move(args), place});
  std::optional<Arrays> results = Meaning(def, OpOf(op), call->args);
  // The reference device runs such an op by its lowering rules too.
  std::vector<const Rule*> rules;
  for (const auto& rule : RegistryContents::Of(registry_).rules) {
    if (results || IsPrimaryOp(OpOf(op)) || def.evaluate) break;
    bool lowers = false;
    ForEachTopCall(rule->roots[0].pattern,
                   [&](const Pattern& top) { lowers = lowers || top.op == op; });
    if (lowers && rule->InPhase(Phase::kLower)) rules.push_back(rule.get());
  }
  std::ranges::stable_sort(rules, std::greater(),
                           [](const Rule* rule) { return rule->info.priority; });
  for (const Rule* rule : rules) {
    if (results) break;
    if (rule == &rule_) throw OutOfReach{Cat("it is the only definition of ", def.short_name)};
    const Scoped in_pattern(Current().in_pattern, false);
    results = Execution(registry_, *rule, Current().Place(place, rule)).Lower(call);
  }
  if (!results) throw OutOfReach{Cat("the prover does not know ", def.short_name)};
  return ResultsOf(*std::move(results), call);
}

std::optional<Arrays> Execution::Lower(const std::shared_ptr<const Application>& call) {
  if (rule_.roots.size() > 1 || rule_.roots[0].result >= 0 || rule_.extra_check)
    throw OutOfReach{
        Cat("it needs ", rule_.info.name, ", which lowers more or less than one call")};
  // The result has the type that the replacement gives it. Its shape cannot be asked before.
  const Term dtype = Variable(Sort::kDType, place_);
  const Array root = MakeArray({.dtype = dtype, .shape = {}, .element = nullptr, .source = call});
  if (!Fits(rule_.roots[0].pattern, Object::Of(root), false, place_)) return std::nullopt;
  for (std::optional<Object>& bound : frame_) {
    if (bound && bound->is_array() && bound->array() == root)
      bound = Object{.kind = Object::Kind::kUnknown,
                     .text = Cat("the prover cannot follow ", rule_.info.name,
                                 ", which asks for the type of its result")};
  }
  // A check that cannot be evaluated leaves the call to another rule, so none may end the case.
  for (const Statement& check : rule_.checks) {
    Term passes = Bool(true);
    try {
      const Scoped only_asking(CurrentCase().only_asking, true);
      if (check.slots.empty()) passes = Test(check.expr, frame_, place_);
      if (!check.slots.empty()) Let(check, frame_, place_);
    } catch (const Impossible&) {
      return std::nullopt;
    }
    if (!Decide(passes)) return std::nullopt;
  }
  Arrays results;
  for (const Object& result : Replacements()) {
    if (result.is_none()) break;
    results.push_back(result.array());
  }
  if (results.empty()) throw Impossible{};
  Require(Equal(dtype, results[0]->dtype));
  return results;
}

Objects Execution::Replacements() {
  for (const Statement& let : rule_.lets) Let(let, frame_, place_);
  Objects values;
  for (const Expr& expr : rule_.replacements) {
    const Object value = Evaluate(expr, frame_, place_);
    const Objects more = value.is(Object::Kind::kArrays) ? ItemsOf(value) : Objects{value};
    values.insert(values.end(), more.begin(), more.end());
  }
  return values;
}

Arrays Execution::Replace(const Arrays& roots) {
  for (const Statement& check : rule_.checks)
    check.slots.empty() ? Demand(check.expr, frame_, place_) : Let(check, frame_, place_);
  const Objects values = Replacements();
  if (values.size() < roots.size()) throw Impossible{};
  Arrays replacements;
  for (size_t i = 0; i < roots.size(); ++i) {
    const Array to = replacements.emplace_back(values[i].is_none() ? nullptr : values[i].array());
    // The engine refuses a replacement of another type.
    if (to)
      Require(And({Equal(to->dtype, roots[i]->dtype), SameShape(to->shape, roots[i]->shape)}));
  }
  return replacements;
}

// A check that cannot be followed is taken to pass.
void Execution::Demand(const Expr& expr, Frame& frame, int place) {
  try {
    if (expr.kind == ExprKind::kAnd) {
      for (const Expr& part : expr.children) Demand(part, frame, place);
    } else if (expr.kind == ExprKind::kDefinition) {
      Frame inner = Enter(expr, frame, place);
      Demand(expr.definition->result, inner, Current().Place(place, &expr));
    } else {
      Require(Test(expr, frame, place));
    }
  } catch (const OutOfReach&) {
    return;
  }
}

void Execution::Let(const Statement& let, Frame& frame, int place) {
  Objects values;
  try {
    const Object value = Evaluate(let.expr, frame, place);
    values = let.slots.size() == 1 ? Objects{value} : ItemsOf(value);
  } catch (const OutOfReach& why) {
    values.assign(let.slots.size(), {.kind = Object::Kind::kUnknown, .text = why.reason});
  }
  if (values.size() != let.slots.size()) throw Impossible{};
  for (size_t i = 0; i < values.size(); ++i) frame[let.slots[i]] = std::move(values[i]);
}

Execution::Frame Execution::Enter(const Expr& call, Frame& frame, int place) {
  Frame inner(call.definition->num_slots);
  for (size_t i = 0; i < call.children.size(); ++i)
    inner[i] = Evaluate(call.children[i], frame, place);
  for (const Statement& let : call.definition->lets) Let(let, inner, Current().Place(place, &call));
  return inner;
}

Term Execution::Test(const Expr& expr, Frame& frame, int place) {
  const auto test = [&](int child) { return Test(expr.children[child], frame, place); };
  if (expr.kind == ExprKind::kNot) return Not(test(0));
  if (expr.kind == ExprKind::kAnd || expr.kind == ExprKind::kOr) {
    const bool is_or = expr.kind == ExprKind::kOr;
    const Term first = test(0);
    if (first->is_constant()) return first == Bool(is_or) ? first : test(1);
    // One case will do, if the second part can always be evaluated.
    const auto both = [&]() -> Term {
      try {
        const Scoped only_asking(CurrentCase().only_asking, true);
        return is_or ? Or({first, test(1)}) : And({first, test(1)});
      } catch (const Stop&) {
        return {};
      }
    }();
    return both ? both : Decide(first) == is_or ? Bool(is_or) : test(1);
  }
  if (expr.kind < ExprKind::kEqual)
    return Evaluate(expr, frame, place).As(Object::Kind::kBool).term;
  const Object a = Evaluate(expr.children[0], frame, place);
  const Object b = Evaluate(expr.children[1], frame, place);
  if (expr.kind == ExprKind::kEqual) return Equals(a, b, Current().Place(place, &expr));
  if (expr.kind == ExprKind::kNotEqual) return Not(Equals(a, b, Current().Place(place, &expr)));
  auto [left, right] = Comparable(a, b);
  if (expr.kind >= ExprKind::kGreater) std::swap(left, right);
  return expr.kind == ExprKind::kLess || expr.kind == ExprKind::kGreater ? Less(left, right)
                                                                         : AtMost(left, right);
}

Object Execution::Evaluate(const Expr& expr, Frame& frame, int place) {
  if (expr.kind == ExprKind::kLiteral) return Object::Of(expr.literal);
  if (expr.kind == ExprKind::kName) return frame[expr.slot].value_or(Object());
  if (expr.kind == ExprKind::kNot || expr.kind == ExprKind::kAnd || expr.kind == ExprKind::kOr ||
      expr.kind >= ExprKind::kEqual)
    return Object::Of(Test(expr, frame, place));
  // Either branch is the reshape, which saves a case. Nothing may then ask which op gave it.
  if (IsReshapeIfNeeded(registry_, expr)) {
    const Array reshaped = Evaluate(expr.children[2], frame, place).array();
    return Object::Of(
        MakeArray({reshaped->dtype, reshaped->shape, reshaped->element, reshaped->shuffled}));
  }
  if (expr.kind == ExprKind::kIf)
    return Evaluate(expr.children[Decide(Test(expr.children[0], frame, place)) ? 1 : 2], frame,
                    place);
  const int own = Current().Place(place, &expr);
  if (expr.kind == ExprKind::kDefinition) {
    Frame inner = Enter(expr, frame, place);
    return Evaluate(expr.definition->result, inner, own);
  }
  Objects operands;
  if (expr.kind == ExprKind::kFor) {
    for (const Object& item : ItemsOf(Evaluate(expr.children[0], frame, place))) {
      frame[expr.slot] = item;
      operands.push_back(Evaluate(expr.children[1], frame,
                                  Current().Place(own, &expr, static_cast<int>(operands.size()))));
    }
    return ListOf(operands);
  }
  for (const Expr& child : expr.children) operands.push_back(Evaluate(child, frame, place));
  switch (expr.kind) {
    case ExprKind::kList: return ListOf(operands);
    case ExprKind::kOp: return OneOrList(Call(expr.op, std::move(operands), own));
    case ExprKind::kFunction: return CallFunction(expr, operands, own);
    case ExprKind::kIndex: return Indexed(operands[0], IntegerOf(operands[1]));
    case ExprKind::kSlice: return Sliced(operands[0], operands[1], operands[2]);
    default: return Arithmetic(expr.kind, std::move(operands), own);
  }
}

Object Execution::Arithmetic(ExprKind kind, Objects operands, int place) {
  for (const Object& operand : operands) {
    if (operand.is(Object::Kind::kUnknown)) throw OutOfReach{operand.text};
  }
  if (std::ranges::none_of(operands, &Object::is_array)) {
    return kind == ExprKind::kNegate
               ? ConstantArithmetic(ExprKind::kMultiply, operands[0], Object::Of(Term(-1)))
               : ConstantArithmetic(kind, operands[0], operands[1]);
  }
  if (kind == ExprKind::kFloorDivide) throw Impossible{};
  if ((kind == ExprKind::kAdd || kind == ExprKind::kMultiply) && !operands[0].is_array())
    std::swap(operands[0], operands[1]);
  if (kind == ExprKind::kAdd || kind == ExprKind::kSubtract)
    operands.push_back(Object::Of(Term(1)));
  const Op op = kind == ExprKind::kNegate     ? Op::kNeg
                : kind == ExprKind::kAdd      ? Op::kAdd
                : kind == ExprKind::kSubtract ? Op::kSub
                : kind == ExprKind::kMultiply ? Op::kMul
                                              : Op::kDiv;
  return OneOrList(Call(IdOf(op), std::move(operands), place));
}

}  // namespace graphopt::prove
