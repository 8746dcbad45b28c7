#include "runtime/src/prove/solving/bits.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ir/internal/core/dtypes.h"
#include "runtime/src/prove/solving/enumeration.h"
#include "runtime/src/prove/terms/dtypes.h"
#include "runtime/src/prove/terms/elements.h"
#include "runtime/src/prove/terms/machine.h"
#include "runtime/src/prove/terms/reductions.h"

namespace graphopt::prove {
namespace {

constexpr int kQuickBits = 16;
constexpr int kMostBits = 32;
// Each takes from ten seconds to a few minutes.
constexpr int kMostLongEnumerations = 3;

bool SameHead(Term a, Term b) {
  return a->kind == b->kind && a->sort == b->sort && a->tag == b->tag && a->number == b->number &&
         a->args.size() == b->args.size();
}

// The two parts in which alone the terms differ, as deep as there are such.
std::pair<Term, Term> Innermost(Term a, Term b) {
  if (!SameHead(a, b)) return {a, b};
  Terms left;
  Terms right;
  if (a->is(Kind::kMachine) && a->args.size() == 2 &&
      (static_cast<Op>(a->tag) == Op::kAdd || static_cast<Op>(a->tag) == Op::kMul)) {
    std::ranges::set_difference(a->args, b->args, std::back_inserter(left));
    std::ranges::set_difference(b->args, a->args, std::back_inserter(right));
  } else {
    for (size_t i = 0; i < a->args.size(); ++i) {
      if (a->args[i] == b->args[i]) continue;
      left.push_back(a->args[i]);
      right.push_back(b->args[i]);
    }
  }
  const bool descends =
      left.size() == 1 && left[0]->sort >= Sort::kFloat && left[0]->sort == right[0]->sort;
  return descends ? Innermost(left[0], right[0]) : std::pair(a, b);
}

// One on which the terms' difference may turn.
Term UnsettledDifference(Term a, Term b) {
  if (a == b) return {};
  for (size_t i = 0; SameHead(a, b) && !a->is(Kind::kRead) && i < a->args.size(); ++i) {
    if (const Term found =
            a->args[i]->sort >= Sort::kFloat ? UnsettledDifference(a->args[i], b->args[i]) : Term())
      return found;
  }
  const Term found = FirstUnsettled(a);
  return found ? found : FirstUnsettled(b);
}

// `seen` collects all terms outside reductions and reads.
void CollectParts(Term term, absl::flat_hash_set<Term>& seen, Terms& order) {
  if (!seen.insert(term).second) return;
  if (!term->is(Kind::kReduce) && !term->is(Kind::kRead)) {
    for (const Term arg : term->args) CollectParts(arg, seen, order);
  }
  order.push_back(term);
}

// An extreme is one of its elements, and is at least as extreme as those that the others are.
void PickExtremes(Terms& facts, Term& a, Term& b) {
  absl::flat_hash_set<Term> seen;
  Terms parts;
  for (const Term side : {a, b}) CollectParts(side, seen, parts);
  Terms extremes;
  std::ranges::copy_if(parts, std::back_inserter(extremes), [](Term part) {
    return part->is(Kind::kReduce) && static_cast<Op>(part->tag) != Op::kAdd;
  });
  const auto extent = [](Term bound) { return bound->args[0]; };
  const auto bounds = [&](Term extreme) {
    Terms sorted(extreme->args.begin() + 1, extreme->args.end());
    std::ranges::stable_sort(sorted, {}, extent);
    return sorted;
  };
  const auto element = [&](Term extreme, Term chosen) {
    TermMap coordinates;
    for (const Term bound : bounds(extreme)) {
      const int place =
          Current().Place(0, chosen.operator->(), static_cast<int>(coordinates.size()));
      coordinates[bound] = Variable(Sort::kInt, place);
    }
    return Substitute(extreme->args[0], coordinates);
  };
  TermMap picks;
  for (const Term extreme : extremes) {
    const Term pick = picks[extreme] = element(extreme, extreme);
    for (const Term other : extremes) {
      if (other != extreme &&
          std::ranges::equal(bounds(extreme), bounds(other), {}, extent, extent))
        facts.push_back(
            Compare(Comparison::kIdentical, pick,
                    Machine(static_cast<Op>(extreme->tag), {pick, element(extreme, other)})));
    }
  }
  a = Substitute(a, picks);
  b = Substitute(b, picks);
}

// A variable that a fact fixes, and its value.
std::pair<Term, Term> FixedValue(Term fact, const Terms& facts) {
  if (fact->is(Kind::kNot) && fact->args[0]->is(Kind::kCompare)) {
    const Terms& sides = fact->args[0]->args;
    if (sides[0] == sides[1] && sides[0]->is(Kind::kVariable)) return {sides[0], NAN};
  }
  if (!fact->is(Kind::kCompare) || static_cast<Comparison>(fact->tag) == Comparison::kLess)
    return {};
  for (const int side : {0, 1}) {
    const Term value = fact->args[1 - side];
    const Term variable = fact->args[side];
    if (!variable->is(Kind::kVariable) ||
        std::ranges::binary_search(VariablesOf(value), variable) ||
        (!value->is_constant() && !Fits(value, DTypeOf(variable->args[0]))))
      continue;
    // The two zeros are equal, and not the same.
    const auto is_not_zero = [&](Term one) {
      return Equal(one, 0) == Bool(false) || std::ranges::count(facts, Not(Equal(one, 0))) > 0;
    };
    if (value->sort == Sort::kBits ||
        static_cast<Comparison>(fact->tag) == Comparison::kIdentical || is_not_zero(value) ||
        is_not_zero(variable))
      return {variable, value};
  }
  return {};
}

// A float variable that a fact confines to a narrower dtype, and a variable of that dtype.
std::pair<Term, Term> NarrowerVariable(Term fact) {
  if (!fact->is(Kind::kCompare) || static_cast<Comparison>(fact->tag) == Comparison::kLess)
    return {};
  const Term variable = fact->args[0];
  const Term rounded = fact->args[1]->is(Kind::kRound) ? fact->args[1] : variable;
  const auto dtype = static_cast<DType>(rounded->tag);
  if (!variable->is(Kind::kVariable) || rounded == variable || !Info(dtype).has_negative_zero ||
      Conversion(Kind::kRound, dtype, variable) != rounded ||
      SizeBytes(dtype) >= SizeBytes(DTypeOf(variable->args[0])))
    return {};
  return {variable, Element(static_cast<int>(variable->number), TypeTerm(dtype))};
}

// For each variable of an integer dtype or an open one, an f64 variable to stand for its cast.
TermMap AsFloats(const Terms& roots) {
  absl::flat_hash_set<Term> seen;
  Terms parts;
  for (const Term root : roots) CollectParts(root, seen, parts);
  TermMap floats;
  for (const Term part : parts) {
    const bool widens = part->is(Kind::kCast) ? part->args[1] == TypeTerm(DType::kF64)
                                              : part->is(Kind::kToFloat) &&
                                                    static_cast<DType>(part->tag) == DType::kF64;
    if (widens && part->args.back()->is(Kind::kVariable))
      floats[part] =
          Element(Current().Place(static_cast<int>(part->args.back()->number), nullptr, -3),
                  TypeTerm(DType::kF64));
  }
  return floats;
}

Terms Substituted(const Terms& facts, const TermMap& replacements) {
  Terms changed;
  for (const Term fact : facts) changed.push_back(Substitute(fact, replacements));
  return Conjuncts(And(changed));
}

bool IsConstantGoal(Term a, Term b) { return a->is_constant() && b->is_constant(); }

}  // namespace

std::optional<Doubt> BitProver::ProveSame(const Terms& facts, Term a, Term b, bool thorough) {
  const Scoped knowing_nothing(Current().known, nullptr);
  if (const TermMap floats = AsFloats({And(facts), a, b}); !floats.empty()) {
    const Scoped hurrying(in_a_hurry_, true);
    if (!ForAllDTypes(Substituted(facts, floats), Substitute(a, floats), Substitute(b, floats)))
      return std::nullopt;
  }
  const Scoped hurrying(in_a_hurry_, !thorough);
  return ForAllDTypes(facts, a, b);
}

bool BitProver::Contradict(const Terms& facts) {
  return !ProveSame(facts, BitsConstant(0), BitsConstant(1), true);
}

std::optional<Doubt> BitProver::ForAllDTypes(Terms facts, Term a, Term b) {
  if (a == b) return std::nullopt;
  Terms about_values;
  std::ranges::copy_if(facts, std::back_inserter(about_values),
                       [](Term fact) { return (fact->has & kValues) != 0; });
  // Where the goal is plainly false, only the facts can help.
  facts =
      Related(facts, IsConstantGoal(a, b) ? about_values : Terms{a, b}, kDTypes | kValues | kSizes);
  const std::tuple goal = {And(facts), a, b};
  if (proved_.contains(goal)) return std::nullopt;
  Term unsettled = UnsettledDifference(a, b);
  std::optional<Doubt> doubt;
  if (!unsettled) {
    Terms settled;
    for (const Term fact :
         Related(facts, IsConstantGoal(a, b) ? about_values : Terms{a, b}, kValues)) {
      const Term open = FirstUnsettled(fact);
      if (!open) settled.push_back(fact);
      if (!unsettled) unsettled = open;
    }
    doubt = ForAllValues(settled, a, b, !unsettled && !in_a_hurry_);
    if (!doubt) unsettled = {};
  }
  if (unsettled) doubt = ForEach(unsettled, facts, a, b);
  if (!doubt) proved_.insert(goal);
  return doubt;
}

std::optional<Doubt> BitProver::ForEach(Term unsettled, const Terms& facts, Term a, Term b) {
  for (const Term value : ValuesOf(unsettled)) {
    const TermMap choice = {{unsettled, value}};
    const Terms narrowed = Substituted(facts, choice);
    Terms without_values;
    std::ranges::copy_if(narrowed, std::back_inserter(without_values),
                         [](Term fact) { return (fact->has & kValues) == 0; });
    if (!Satisfiable(And(without_values))) continue;
    std::optional<Doubt> doubt =
        ForAllDTypes(narrowed, Substitute(a, choice), Substitute(b, choice));
    if (!doubt) continue;
    doubt->choices.push_back(Equal(unsettled, value));
    return doubt;
  }
  return std::nullopt;
}

std::optional<Doubt> BitProver::ForAllValues(const Terms& facts, Term a, Term b, bool thorough) {
  if (a == b || And(facts) == Bool(false)) return std::nullopt;
  // What holds for every float holds for those that are integers.
  if (const TermMap floats = AsFloats({And(facts), a, b});
      !floats.empty() && !ForAllValues(Substituted(facts, floats), Substitute(a, floats),
                                       Substitute(b, floats), false))
    return std::nullopt;
  for (const Term fact : facts) {
    const auto [variable, value] =
        FixedValue(fact, facts).first ? FixedValue(fact, facts) : NarrowerVariable(fact);
    if (!variable) continue;
    if (value->is_constant() && !Fits(value, DTypeOf(variable->args[0]))) return std::nullopt;
    const TermMap fixed = {{variable, value}};
    std::optional<Doubt> doubt = ForAllValues(Substituted(facts, fixed), Substitute(a, fixed),
                                              Substitute(b, fixed), thorough);
    if (doubt && value->is_constant()) doubt->values[variable] = value;
    return doubt;
  }
  if (const auto [left, right] = Innermost(a, b);
      left != a && Difference(facts, left, right, thorough).is_none())
    return std::nullopt;
  Terms all = facts;
  PickExtremes(all, a, b);
  const Solution solution = Difference(all, a, b, thorough);
  if (solution.is_none()) return std::nullopt;
  return Doubt{solution.kind == Answer::Kind::kSome ? "the two sides may differ in a value"
                                                    : "Z3 gave up on the values",
               {},
               solution.values};
}

Solution BitProver::Difference(Terms facts, Term a, Term b, bool thorough) {
  const Term differ = Not(Compare(Comparison::kIdentical, a, b));
  if (differ == Bool(false)) return {Answer::Kind::kNone};
  if (!differ->is_constant()) facts = Related(facts, {differ}, kValues);
  facts.push_back(differ);
  const Term all = And(facts);
  const auto enumerate = [&](Term condition) {
    if (!enumerated_.contains(condition)) enumerated_[condition] = Enumerate(condition);
    if (enumerated_[condition].is_none()) methods_.insert("every value");
    return enumerated_[condition];
  };
  const int bits = BitsOfInputs(all);
  if (bits <= kQuickBits) return enumerate(all);
  if (BitsOfInputs(differ) <= kQuickBits && enumerate(differ).is_none())
    return {Answer::Kind::kNone};

  Solution solution = Solve(z3_, Theory::kOrder, facts);
  if (!solution.is_none() && thorough) {
    // What both sides compute alike seldom matters, and a product is slow to reason about.
    std::array<absl::flat_hash_set<Term>, 2> parts;
    Terms order;
    CollectParts(a, parts[0], order);
    CollectParts(b, parts[1], order);
    absl::erase_if(parts[0], [&](Term part) {
      const Term inner = part->is(Kind::kRound) ? part->args[0] : part;
      return !parts[1].contains(part) || !inner->is(Kind::kMachine) || inner->args.size() < 2;
    });
    if (!parts[0].empty()) solution = Solve(z3_, Theory::kMachine, facts, false, parts[0]);
    if (!solution.is_none()) solution = Solve(z3_, Theory::kMachine, facts, true);
  }
  if (solution.is_none()) methods_.insert("Z3 on floats and bits");
  if (solution.is_none() || !thorough || bits > kMostBits) return solution;
  // Z3 knows nothing of functions such as exp, so its values may be no counterexample.
  if (solution.kind == Answer::Kind::kSome && Substitute(all, solution.values) == Bool(true))
    return solution;
  return bits < kMostBits || ++long_enumerations_ <= kMostLongEnumerations ? enumerate(all)
                                                                           : solution;
}

}  // namespace graphopt::prove
