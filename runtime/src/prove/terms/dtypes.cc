#include "runtime/src/prove/terms/dtypes.h"

#include <algorithm>

#include "graphopt/ir/graph.h"
#include "ir/internal/core/dtypes.h"
#include "ir/internal/ops/ops.h"
#include "ir/internal/support/status.h"

namespace graphopt::prove {
namespace {

constexpr int kNoDType = -1;
constexpr int kInvalidDType = -2;

Term Numbered(int number) {
  std::vector<Term>& constants = Current().dtypes;
  while (std::ssize(constants) <= number - kInvalidDType)
    constants.push_back(
        Make({Kind::kConstant, Sort::kDType, static_cast<int>(constants.size()) + kInvalidDType}));
  return constants[number - kInvalidDType];
}

// As type inference has it.
Term Promoted(DType a, DType b) {
  static const auto* const kTable = [] {
    auto* table = new std::vector<int>;
    Graph graph;
    for (const DTypeInfo& info : AllDTypes())
      GO_CHECK(graph.AddInput(Cat(info.name), {info.dtype, {1}}).ok());
    for (const Input& left : graph.inputs()) {
      for (const Input& right : graph.inputs()) {
        const absl::StatusOr<NodeId> joined =
            graph.AddNode(IdOf(Op::kCat), {std::vector{left.value, right.value}});
        table->push_back(joined.ok() ? static_cast<int>(graph.type(graph.result(*joined)).dtype)
                                     : kInvalidDType);
      }
    }
    return table;
  }();
  return Numbered((*kTable)[static_cast<size_t>(a) * AllDTypes().size() + static_cast<size_t>(b)]);
}

Term Answer(Trait trait, DType a, DType b) {
  switch (trait) {
    case Trait::kSame: return Bool(a == b);
    case Trait::kIsFloat: return Bool(graphopt::IsFloat(a));
    case Trait::kIsFp8: return Bool(IsFp8(a));
    case Trait::kIsReal: return Bool(graphopt::IsFloat(a) && SizeBytes(a) > 1);
    case Trait::kBytes: return SizeBytes(a);
    case Trait::kComputeType: return TypeTerm(ComputeDType(a));
    case Trait::kHolds: return Bool(HoldsEveryValue(a, b));
    case Trait::kPromoted: return Promoted(a, b);
    case Trait::kOutranked: break;
  }
  return TypeTerm(Info(b).category > Info(a).category ? b : a);
}

}  // namespace

Term TypeTerm(DType dtype) { return Numbered(static_cast<int>(dtype)); }
Term NoDType() { return Numbered(kNoDType); }
Term InvalidDType() { return Numbered(kInvalidDType); }

// A case that has an invalid dtype is impossible, so what its terms mean does not matter.
DType DTypeOf(Term term) { return term->tag < 0 ? DType::kF64 : static_cast<DType>(term->tag); }

Term Ask(Trait trait, const Terms& dtypes) {
  const Term a = dtypes[0];
  const Term b = dtypes.back();
  const bool constant = a->is_constant() && b->is_constant();
  if (trait == Trait::kSame && (constant || a == b)) return Bool(a == b);
  if (trait == Trait::kSame && std::ranges::count(dtypes, InvalidDType()) > 0 &&
      (a->is(Kind::kVariable) || b->is(Kind::kVariable)))
    return Bool(false);
  if (trait == Trait::kHolds && a == b) return Bool(true);
  if (trait >= Trait::kPromoted) {
    if (a == InvalidDType() || b == InvalidDType()) return InvalidDType();
    if (a == b || a == NoDType() || b == NoDType()) return a == NoDType() ? b : a;
  }
  if (constant) return Answer(trait, DTypeOf(a), DTypeOf(b));
  if (trait == Trait::kOutranked && a->is_constant() && graphopt::IsFloat(DTypeOf(a))) return a;
  const Sort sort = trait == Trait::kBytes                                      ? Sort::kInt
                    : trait == Trait::kComputeType || trait >= Trait::kPromoted ? Sort::kDType
                                                                                : Sort::kBool;
  return Make({Kind::kTrait, sort, static_cast<int>(trait), dtypes});
}

Term FirstUnsettled(Term term) {
  if ((term->has & (kDTypes | kSizes)) == 0) return {};
  if (term->is(Kind::kVariable) && term->sort == Sort::kDType) return term;
  if (term->only_sizes() && !term->is(Kind::kAnd) && !term->is(Kind::kNot) &&
      term->sort != Sort::kDType && term->sort < Sort::kFloat)
    return term->sort == Sort::kBool && (term->has & kBounds) == 0 ? term : Term();
  for (const Term arg : term->args) {
    if (const Term found = FirstUnsettled(arg)) return found;
  }
  return {};
}

Terms ValuesOf(Term unsettled) {
  if (unsettled->sort == Sort::kBool) return {Bool(false), Bool(true)};
  // The most usual one first, so that a counterexample has it.
  Terms values = {TypeTerm(DType::kF32)};
  for (const DTypeInfo& info : AllDTypes()) {
    if (info.dtype != DType::kF32) values.push_back(TypeTerm(info.dtype));
  }
  return values;
}

bool Satisfiable(Term condition) {
  if (condition->is_constant()) return condition->number != 0;
  Context& context = Current();
  if (const auto found = context.satisfiable.find(condition); found != context.satisfiable.end())
    return found->second;
  const Scoped knowing_nothing(context.known, nullptr);
  const Terms parts = Conjuncts(condition);
  // From the inside of the largest, so that promotions fold one by one and their results repeat.
  const Term largest = std::ranges::max(parts, {}, [](Term part) { return part->size; });
  const Terms related = Related(parts, {largest}, kDTypes | kSizes);
  bool satisfiable = true;
  if (related.size() < parts.size()) {
    Terms others;
    for (const Term part : parts) {
      if (std::ranges::count(related, part) == 0) others.push_back(part);
    }
    satisfiable = Satisfiable(And(related)) && Satisfiable(And(others));
  } else if (const Term unsettled = FirstUnsettled(largest)) {
    satisfiable = std::ranges::any_of(ValuesOf(unsettled), [&](Term value) {
      return Satisfiable(Substitute(condition, {{unsettled, value}}));
    });
  }
  return context.satisfiable[condition] = satisfiable;
}

}  // namespace graphopt::prove
